//! Finds DRA drivers by their registration sockets, and calls them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cri_shim_agent::devices::Claim;
use cri_shim_proto::dra::{self, dra_plugin_client as v1, v1beta1::dra_plugin_client as v1beta1};
use cri_shim_proto::plugin_registration::registration_client::RegistrationClient;
use cri_shim_proto::plugin_registration::{InfoRequest, PluginInfo, RegistrationStatus};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::{info, warn};

use super::channel::{Call, Channel, origin};
use super::{PluginError, excerpt};

/// These are the kubelet's limits.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(1);
const CLAIM_LIMIT: Duration = Duration::from_secs(45);

const V1: &str = "v1.DRAPlugin";
const V1BETA1: &str = "v1beta1.DRAPlugin";

/// The drivers that have a socket in one directory.
pub(crate) struct Drivers {
    dir: PathBuf,
    /// A plugin that answered and was turned down has `None`.
    sockets: Mutex<BTreeMap<Socket, Option<Registered>>>,
}

/// A socket that is made anew is another socket. The newest sorts first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Socket {
    made: Reverse<(i64, i64)>,
    path: PathBuf,
}

#[derive(Clone)]
struct Registered {
    name: String,
    endpoint: PathBuf,
    is_beta: bool,
}

/// A connection to a driver.
pub(crate) struct Driver {
    who: String,
    channel: Channel,
    is_beta: bool,
}

/// A device of a prepared claim. Its JSON form is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PreparedDevice {
    /// The requests that it serves; none means all.
    pub(crate) requests: Vec<String>,
    pub(crate) cdi_devices: Vec<String>,
}

impl Drivers {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            sockets: Mutex::default(),
        }
    }

    /// Greets each new socket. One that does not answer is tried again at the next scan.
    pub(crate) async fn scan(&self) {
        let present = sockets_in(&self.dir);
        let mut known = self.sockets.lock().await;
        known.retain(|socket, _| present.contains(socket));
        // They are greeted all at once, so that a create waits no longer for many hung ones than for one.
        let new = present.iter().filter(|socket| !known.contains_key(socket));
        let greetings = new.map(|socket| async { (socket.clone(), greet(&socket.path).await) });
        for (socket, verdict) in join_all(greetings).await {
            if let Some(verdict) = verdict {
                known.insert(socket, verdict.ok());
            }
        }
    }

    /// During a rolling update a driver has two sockets; the newest that answers is used.
    pub(crate) async fn connect(&self, name: &str) -> Result<Driver, PluginError> {
        self.scan().await;
        let known = self.sockets.lock().await;
        let all: Vec<Registered> = known.values().flatten().cloned().collect();
        drop(known);

        let who = format!("the DRA driver {name}");
        let names: BTreeSet<&String> = all.iter().map(|driver| &driver.name).collect();
        let mut failure = PluginError::unknown("DRA driver", name, names.into_iter());
        for driver in all.iter().filter(|driver| driver.name == name) {
            match Channel::connect(&driver.endpoint).await {
                Ok(channel) => {
                    let is_beta = driver.is_beta;
                    return Ok(Driver {
                        who,
                        channel,
                        is_beta,
                    });
                }
                Err(error) => {
                    let endpoint = excerpt(&driver.endpoint.to_string_lossy());
                    failure = PluginError::Refused {
                        who: who.clone(),
                        call: "a connection",
                        reason: format!("{endpoint:?}: {error}"),
                    };
                }
            }
        }
        Err(failure)
    }
}

fn sockets_in(dir: &Path) -> BTreeSet<Socket> {
    let socket = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        (metadata.file_type().is_socket() && !is_hidden).then(|| Socket {
            made: Reverse((metadata.ctime(), metadata.ctime_nsec())),
            path: entry.path(),
        })
    };
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(socket).collect()
}

/// Asks a plugin what it is, and tells it the verdict. `None` if it does not answer.
async fn greet(socket: &Path) -> Option<Result<Registered, String>> {
    let mut client =
        RegistrationClient::with_origin(Channel::connect(socket).await.ok()?, origin());
    let call = Call {
        who: "a plugin",
        name: "its registration",
        limit: HANDSHAKE_LIMIT,
    };
    let info = call.answer(client.get_info(InfoRequest {})).await.ok()?;
    let verdict = negotiate(&info, socket);
    let status = RegistrationStatus {
        plugin_registered: verdict.is_ok(),
        error: verdict.as_ref().err().cloned().unwrap_or_default(),
    };
    let told = call.answer(client.notify_registration_status(status)).await;
    match &verdict {
        Ok(_) if told.is_err() => return None,
        Ok(driver) => info!(
            driver = excerpt(&info.name),
            beta = driver.is_beta,
            "a DRA driver registered"
        ),
        Err(reason) => warn!(?socket, reason, "refused a plugin"),
    }
    Some(verdict)
}

fn negotiate(info: &PluginInfo, socket: &Path) -> Result<Registered, String> {
    if info.r#type != "DRAPlugin" {
        return Err(format!(
            "cri-shim hosts a DRAPlugin here, not a {:?}",
            excerpt(&info.r#type)
        ));
    }
    let offered = &info.supported_versions;
    let version = offered.iter().find(|api| *api == V1 || *api == V1BETA1);
    let version = version.ok_or_else(|| {
        let offered = excerpt(&format!("{offered:?}"));
        format!("cri-shim speaks {V1} and {V1BETA1}, not {offered}")
    })?;
    Ok(Registered {
        name: info.name.clone(),
        endpoint: match info.endpoint.as_str() {
            "" => socket.to_owned(),
            endpoint => endpoint.into(),
        },
        is_beta: version == V1BETA1,
    })
}

impl Driver {
    pub(crate) async fn prepare(&self, claim: &Claim) -> Result<Vec<PreparedDevice>, PluginError> {
        let request = with_deadline(dra::NodePrepareResourcesRequest {
            claims: vec![on_the_wire(claim)],
        });
        let call = self.call("NodePrepareResources");
        let reply = call.answer(async {
            if self.is_beta {
                self.v1beta1().node_prepare_resources(request).await
            } else {
                self.v1().node_prepare_resources(request).await
            }
        });
        let result = result_for(claim, reply.await?.claims, |result| &result.error);
        let devices = result.map_err(|reason| call.refused(&reason))?.devices;
        let device = |device: dra::Device| PreparedDevice {
            requests: device.request_names,
            cdi_devices: device.cdi_device_ids,
        };
        Ok(devices.into_iter().map(device).collect())
    }

    pub(crate) async fn unprepare(&self, claim: &Claim) -> Result<(), PluginError> {
        let request = with_deadline(dra::NodeUnprepareResourcesRequest {
            claims: vec![on_the_wire(claim)],
        });
        let call = self.call("NodeUnprepareResources");
        let reply = call.answer(async {
            if self.is_beta {
                self.v1beta1().node_unprepare_resources(request).await
            } else {
                self.v1().node_unprepare_resources(request).await
            }
        });
        let result = result_for(claim, reply.await?.claims, |result| &result.error);
        result.map(drop).map_err(|reason| call.refused(&reason))
    }

    fn call(&self, name: &'static str) -> Call<'_> {
        Call {
            who: &self.who,
            name,
            limit: CLAIM_LIMIT,
        }
    }

    fn v1(&self) -> v1::DraPluginClient<Channel> {
        v1::DraPluginClient::with_origin(self.channel.clone(), origin())
    }

    fn v1beta1(&self) -> v1beta1::DraPluginClient<Channel> {
        v1beta1::DraPluginClient::with_origin(self.channel.clone(), origin())
    }
}

/// Tells the driver how long it has.
fn with_deadline<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(CLAIM_LIMIT);
    request
}

fn result_for<R>(
    claim: &Claim,
    mut results: BTreeMap<String, R>,
    error: impl Fn(&R) -> &String,
) -> Result<R, String> {
    let result = results.remove(&claim.uid);
    let result = result.ok_or("its answer leaves the claim out")?;
    match error(&result).as_str() {
        "" => Ok(result),
        error => Err(error.to_owned()),
    }
}

fn on_the_wire(claim: &Claim) -> dra::Claim {
    dra::Claim {
        namespace: claim.namespace.clone(),
        uid: claim.uid.clone(),
        name: claim.name.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_api_that_both_speak_is_used() {
        let is_beta = |kind: &str, versions: &[&str]| {
            let info = PluginInfo {
                r#type: kind.into(),
                supported_versions: versions.iter().map(|&api| api.into()).collect(),
                ..PluginInfo::default()
            };
            negotiate(&info, Path::new("/a.sock")).map(|driver| driver.is_beta)
        };
        assert_eq!(
            is_beta("DRAPlugin", &["v2.DRAPlugin", V1, V1BETA1]),
            Ok(false)
        );
        assert_eq!(is_beta("DRAPlugin", &[V1BETA1, V1]), Ok(true));
        assert!(
            is_beta("DRAPlugin", &["1.0.0"])
                .unwrap_err()
                .contains("1.0.0")
        );
        assert!(
            is_beta("CSIPlugin", &[V1])
                .unwrap_err()
                .contains("CSIPlugin")
        );
    }
}
