//! Reads from containerd how far its pulls have come. It only asks, and changes nothing.
//!
//! Each pull has a lease, which comes to hold its manifest and the snapshots of its unpacked
//! layers. The manifest gives the layers, and the content store how much there is of each.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cri_shim_agent::pull::progress::{self, Bytes, Seen};
use cri_shim_agent::runtime::Family;
use cri_shim_proto::containerd::content::v1::content_client::ContentClient;
use cri_shim_proto::containerd::content::v1::{self as content, Timestamp};
use cri_shim_proto::containerd::leases::v1 as leases;
use cri_shim_proto::containerd::leases::v1::leases_client::LeasesClient;
use http::Uri;
use serde::Deserialize;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};

use super::{Runtime, if_known};
use crate::proxy::Upstream;

const SOURCE_LABEL: &str = "containerd.io/distribution.source.";
/// A manifest has it once containerd has read it.
const CONFIG_LABEL: &str = "containerd.io/gc.ref.content.config";
/// A pull's lease expires; a sandbox's does not.
const EXPIRING: &str = r#"labels."containerd.io/gc.expire""#;
/// What registries accept at most.
const LARGEST_MANIFEST: i64 = 4 << 20;

#[derive(Clone, Deserialize)]
struct Layer {
    digest: String,
    size: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    config: Option<Layer>,
    layers: Vec<Layer>,
}

/// What is known of one lease.
#[derive(Default)]
struct Known {
    repositories: Vec<(String, String)>,
    layers: Option<Vec<Layer>>,
    /// The digest of the image's config, which is fetched before any layer.
    config: Option<String>,
    /// How many layers from the bottom have a snapshot. Their blobs may have been discarded.
    unpacked: usize,
    /// The layers that are whole, with when they came; the epoch if no blob tells.
    arrived: HashMap<String, SystemTime>,
}

/// Remembers between two looks what cannot change.
#[derive(Default)]
pub(crate) struct Downloads(HashMap<String, Known>);

struct Client {
    content: ContentClient<Upstream>,
    leases: LeasesClient<Upstream>,
}

pub(super) fn in_cri_namespace<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request
        .metadata_mut()
        .insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}

fn time(stamp: Option<Timestamp>) -> SystemTime {
    let Timestamp { seconds, nanos } = stamp.unwrap_or_default();
    let since = Duration::from_secs(seconds.unsigned_abs())
        .saturating_add(Duration::from_nanos(nanos.unsigned_abs().into()));
    UNIX_EPOCH.checked_add(since).unwrap_or(UNIX_EPOCH)
}

impl Downloads {
    /// For each pull, given as its image and its start.
    pub(crate) async fn look(
        &mut self,
        runtime: &Runtime,
        pulls: &[(&str, SystemTime)],
    ) -> Result<Vec<Seen>, Status> {
        if runtime.profile().await?.family != Family::Containerd {
            return Ok(vec![Seen::Nothing; pulls.len()]);
        }
        let upstream = &runtime.upstream;
        let origin = Uri::from_static("http://localhost");
        let mut client = Client {
            content: ContentClient::with_origin(upstream.clone(), origin.clone()),
            leases: LeasesClient::with_origin(upstream.clone(), origin),
        };
        let listed = client
            .leases
            .list(in_cri_namespace(leases::ListRequest {
                filters: vec![EXPIRING.into()],
            }))
            .await?;
        let mut leases = Vec::from_iter(
            listed
                .into_inner()
                .leases
                .into_iter()
                .map(|lease| (time(lease.created_at), lease.id)),
        );
        leases.retain(|(created, _)| pulls.iter().any(|(_, began)| began <= created));
        leases.sort();
        self.0
            .retain(|id, _| leases.iter().any(|(_, listed)| listed == id));
        for (_, id) in &leases {
            client
                .learn(id, self.0.entry(id.clone()).or_default())
                .await?;
        }
        let described = leases.iter().map(|(created, id)| progress::Lease {
            created: *created,
            repositories: &self.0[id].repositories,
        });
        let owned = progress::attribute(pulls, &Vec::from_iter(described));

        // Of all pulls: a layer that two share is fetched by one.
        let statuses = client
            .content
            .list_statuses(in_cri_namespace(content::ListStatusesRequest {}))
            .await?;
        let digest = |name: &str| {
            name.rsplit(['-', '@'])
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        let offsets = statuses
            .into_inner()
            .statuses
            .into_iter()
            .map(|status| (digest(&status.r#ref), status.offset.unsigned_abs()));
        let offsets = BTreeMap::from_iter(offsets);
        let mut seen = Vec::new();
        for (lease, (_, began)) in owned.into_iter().zip(pulls) {
            seen.push(
                match lease.and_then(|lease| self.0.get_mut(&leases[lease].1)) {
                    Some(known) => client.count(known, &offsets, *began).await?,
                    None => Seen::Nothing,
                },
            );
        }
        Ok(seen)
    }
}

impl Client {
    async fn info(&mut self, digest: &str) -> Result<Option<content::Info>, Status> {
        let asked = self
            .content
            .info(in_cri_namespace(content::InfoRequest {
                digest: digest.into(),
            }))
            .await;
        Ok(if_known(asked)?.and_then(|reply| reply.info))
    }

    async fn learn(&mut self, id: &str, known: &mut Known) -> Result<(), Status> {
        let listed = self
            .leases
            .list_resources(in_cri_namespace(leases::ListResourcesRequest {
                id: id.into(),
            }))
            .await;
        let resources = if_known(listed)?.unwrap_or_default().resources;
        // One that is still being filled has another kind of name.
        known.unpacked = resources
            .iter()
            .filter(|held| held.r#type.starts_with("snapshots/") && held.id.starts_with("sha256:"))
            .count();
        for held in resources.iter().filter(|held| held.r#type == "content") {
            if known.layers.is_some() {
                break;
            }
            let Some(info) = self
                .info(&held.id)
                .await?
                .filter(|info| info.labels.contains_key(CONFIG_LABEL))
            else {
                continue;
            };
            let sources = info
                .labels
                .iter()
                .filter_map(|(key, paths)| Some((key.strip_prefix(SOURCE_LABEL)?, paths)));
            known.repositories = sources
                .flat_map(|(host, paths)| {
                    paths.split(',').map(move |path| (host.into(), path.into()))
                })
                .collect();
            if !known.repositories.is_empty() && info.size <= LARGEST_MANIFEST {
                let manifest = self.manifest(info.digest).await?;
                known.layers = Some(manifest.layers);
                known.config = manifest.config.map(|config| config.digest);
            }
        }
        Ok(())
    }

    async fn manifest(&mut self, digest: String) -> Result<Manifest, Status> {
        let mut pieces = self
            .content
            .read(in_cri_namespace(content::ReadContentRequest { digest }))
            .await?
            .into_inner();
        let mut bytes = Vec::new();
        while let Some(piece) = pieces.message().await? {
            bytes.extend(piece.data);
        }
        Ok(serde_json::from_slice(&bytes).unwrap_or_default())
    }

    async fn count(
        &mut self,
        known: &mut Known,
        offsets: &BTreeMap<String, u64>,
        began: SystemTime,
    ) -> Result<Seen, Status> {
        let Some(layers) = &known.layers else {
            return Ok(Seen::Resolving);
        };
        // containerd lists a blob as arriving before it asks the registry for it.
        let mut bytes = Bytes {
            is_fetching: (known.config.as_ref()).is_some_and(|config| offsets.contains_key(config)),
            ..Bytes::default()
        };
        for (index, Layer { digest, size }) in layers.iter().enumerate() {
            // An image may hold one layer twice, and it is fetched once.
            if layers[..index]
                .iter()
                .any(|earlier| earlier.digest == *digest)
            {
                continue;
            }
            if !known.arrived.contains_key(digest) {
                let stored = self.info(digest).await?.map(|info| time(info.created_at));
                let arrived = stored.or((index < known.unpacked).then_some(UNIX_EPOCH));
                known
                    .arrived
                    .extend(arrived.map(|time| (digest.clone(), time)));
            }
            let arrived = known.arrived.get(digest);
            let done = arrived.map_or_else(
                || offsets.get(digest).map_or(0, |offset| *offset.min(size)),
                |_| *size,
            );
            bytes.is_fetching |= arrived.is_none() && offsets.contains_key(digest);
            bytes.total = bytes.total.saturating_add(*size);
            bytes.done = bytes.done.saturating_add(done);
            bytes.reused =
                bytes
                    .reused
                    .saturating_add(if arrived.is_some_and(|&time| time < began) {
                        done
                    } else {
                        0
                    });
        }
        Ok(if layers.is_empty() {
            Seen::Nothing
        } else {
            Seen::Layers(bytes)
        })
    }
}
