//! The questions that the shim asks the runtime on its own behalf.

mod downloads;
#[cfg(test)]
pub(crate) mod fake;
mod handler;
mod listing;
mod oci_features;
mod rootfs;
mod sandbox;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use cri_shim_agent::Labels;
use cri_shim_agent::runtime::{Profile, RuntimeOverrides};
use cri_shim_oci::RuntimeId;
use cri_shim_proto::cri::image_service_client::ImageServiceClient;
use cri_shim_proto::cri::runtime_service_client::RuntimeServiceClient;
use cri_shim_proto::cri::{self, ContainerState};
use http::Uri;
use serde_json::Value;
use tonic::{Code, Status};
use tracing::info;

pub(crate) use self::downloads::Downloads;
pub use self::handler::kind_of;
pub use self::oci_features::maps_mounts;
pub(crate) use self::rootfs::Rootfs;
pub(crate) use self::sandbox::CRI_O_HANDLER;
use super::snapshot::{RuntimeSnapshot, Snapshots};
use crate::proxy::Upstream;
use crate::sync::lock;

pub struct Runtime {
    upstream: Upstream,
    overrides: RuntimeOverrides,
    /// With the generation of the connection that it was read from.
    profile: Mutex<Option<(u64, Arc<Profile>)>>,
    snapshots: Snapshots,
}

/// Where the runtime says that a running container is.
pub struct Running {
    pub pid: Option<u32>,
    pub cgroups_path: String,
    pub(crate) age: Duration,
}

/// `None` where the runtime has no such thing, or no such call. The caller's own request is then
/// forwarded, so that the runtime words the error.
fn if_known<T>(reply: Result<tonic::Response<T>, Status>) -> Result<Option<T>, Status> {
    match reply {
        Ok(reply) => Ok(Some(reply.into_inner())),
        Err(status) if matches!(status.code(), Code::NotFound | Code::Unimplemented) => Ok(None),
        Err(status) => Err(status),
    }
}

/// One of the JSON documents in a verbose reply; null if it is absent or unreadable.
fn info_document(info: &BTreeMap<String, String>, key: &str) -> Value {
    info.get(key)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

impl Runtime {
    pub fn new(upstream: Upstream, overrides: RuntimeOverrides) -> Self {
        Self {
            upstream,
            overrides,
            profile: Mutex::default(),
            snapshots: Snapshots::default(),
        }
    }

    fn client(&self) -> RuntimeServiceClient<Upstream> {
        let origin = Uri::from_static("http://localhost");
        let client = RuntimeServiceClient::with_origin(self.upstream.clone(), origin);
        client.max_decoding_message_size(usize::MAX)
    }

    /// What the runtime can do, asked again after each reconnect: it may have been upgraded.
    pub async fn profile(&self) -> Result<Arc<Profile>, Status> {
        let generation = self.upstream.generation().await?;
        if let Some((read_from, profile)) = &*lock(&self.profile)
            && *read_from == generation
        {
            return Ok(Arc::clone(profile));
        }
        let version = if_known(self.client().version(cri::VersionRequest {}).await)?;
        let status = if_known(
            self.client()
                .status(cri::StatusRequest { verbose: true })
                .await,
        )?;
        let status = status.unwrap_or_default();
        let profile = Arc::new(Profile::new(
            &version.unwrap_or_default(),
            &info_document(&status.info, "config"),
            status.features.unwrap_or_default(),
            self.overrides,
            handler::of_binary,
        ));
        oci_features::forget();
        info!(
            name = profile.name,
            cdi = profile.newest_cdi_spec.is_some(),
            user_namespaces = profile.user_namespaces,
            id_mapped_mounts = profile.id_mapped_mounts,
            "detected the runtime"
        );
        *lock(&self.profile) = Some((generation, Arc::clone(&profile)));
        Ok(profile)
    }

    /// What the runtime's version alone tells.
    pub(crate) async fn profile_by_version(&self) -> Arc<Profile> {
        let version = self
            .client()
            .version(cri::VersionRequest {})
            .await
            .map(tonic::Response::into_inner)
            .unwrap_or_default();
        Arc::new(Profile::of_version(&version, self.overrides))
    }

    /// `id` may be a prefix; the answer holds the whole one.
    pub async fn sandbox(&self, id: &str) -> Result<Option<cri::PodSandboxStatus>, Status> {
        let request = cri::PodSandboxStatusRequest {
            pod_sandbox_id: id.into(),
            verbose: false,
        };
        Ok(if_known(self.client().pod_sandbox_status(request).await)?
            .and_then(|reply| reply.status))
    }

    /// `id` may be a prefix; the answer holds the whole one.
    pub async fn container(&self, id: &str) -> Result<Option<cri::ContainerStatus>, Status> {
        let request = cri::ContainerStatusRequest {
            container_id: id.into(),
            verbose: false,
        };
        Ok(if_known(self.client().container_status(request).await)?.and_then(|reply| reply.status))
    }

    /// A container's status, and the verbose document that holds its OCI spec.
    pub async fn inspect(&self, id: &str) -> Result<Option<(cri::ContainerStatus, Value)>, Status> {
        let request = cri::ContainerStatusRequest {
            container_id: id.into(),
            verbose: true,
        };
        let reply = if_known(self.client().container_status(request).await)?.unwrap_or_default();
        Ok((reply.status).map(|status| (status, info_document(&reply.info, "info"))))
    }

    pub async fn running(&self, id: &RuntimeId) -> Result<Option<Running>, Status> {
        let found = self.inspect(id.as_str()).await?;
        let found = found.filter(|(status, _)| status.state() == ContainerState::ContainerRunning);
        Ok(found.map(|(status, info)| {
            let cgroups_path = info["runtimeSpec"]["linux"]["cgroupsPath"].as_str();
            let started_at = UNIX_EPOCH + Duration::from_nanos(status.started_at.unsigned_abs());
            Running {
                pid: info["pid"].as_u64().and_then(|pid| pid.try_into().ok()),
                cgroups_path: cgroups_path.unwrap_or_default().to_owned(),
                age: started_at.elapsed().unwrap_or_default(),
            }
        }))
    }

    async fn image_status(
        &self,
        image: Option<cri::ImageSpec>,
        verbose: bool,
    ) -> Result<cri::ImageStatusResponse, Status> {
        let origin = Uri::from_static("http://localhost");
        let mut client = ImageServiceClient::with_origin(self.upstream.clone(), origin);
        Ok(if_known(
            client
                .image_status(cri::ImageStatusRequest { image, verbose })
                .await,
        )?
        .unwrap_or_default())
    }

    pub(crate) async fn image_size(&self, image: cri::ImageSpec) -> Result<Option<u64>, Status> {
        Ok(self
            .image_status(Some(image), false)
            .await?
            .image
            .map(|image| image.size))
    }

    /// The paths that an image declares with `VOLUME`.
    pub async fn image_volumes(
        &self,
        image: Option<cri::ImageSpec>,
    ) -> Result<Vec<String>, Status> {
        let reply = self.image_status(image, true).await?;
        let info = info_document(&reply.info, "info");
        let volumes = info["imageSpec"]["config"]["Volumes"].as_object();
        Ok(volumes
            .into_iter()
            .flat_map(|paths| paths.keys().cloned())
            .collect())
    }

    /// What the runtime has, by lists that it is asked for after this call.
    pub(crate) async fn snapshot(self: &Arc<Self>) -> Result<Arc<RuntimeSnapshot>, Status> {
        self.snapshots.next(self).await
    }

    pub async fn sandboxes(&self) -> Result<Vec<cri::PodSandbox>, Status> {
        let list: cri::ListPodSandboxResponse =
            listing::ask(&self.upstream, "ListPodSandbox").await?;
        Ok(list.items)
    }

    pub async fn containers(&self) -> Result<Vec<cri::Container>, Status> {
        let list: cri::ListContainersResponse =
            listing::ask(&self.upstream, "ListContainers").await?;
        Ok(list.containers)
    }

    pub async fn update(
        &self,
        id: &RuntimeId,
        resources: cri::LinuxContainerResources,
    ) -> Result<(), Status> {
        let request = cri::UpdateContainerResourcesRequest {
            container_id: id.to_string(),
            linux: Some(resources),
            annotations: Labels::new(),
        };
        self.client()
            .update_container_resources(request)
            .await
            .map(drop)
    }

    /// Kills a container once it has had `grace_seconds` to end by itself.
    pub async fn stop(&self, id: &str, grace_seconds: i64) -> Result<(), Status> {
        let request = cri::StopContainerRequest {
            container_id: id.into(),
            timeout: grace_seconds,
        };
        if_known(self.client().stop_container(request).await).map(drop)
    }

    pub async fn remove(&self, id: &str) -> Result<(), Status> {
        let container_id = id.into();
        let request = cri::RemoveContainerRequest { container_id };
        if_known(self.client().remove_container(request).await).map(drop)
    }

    pub(crate) async fn stop_sandbox(&self, id: &str) -> Result<(), Status> {
        let pod_sandbox_id = id.into();
        let request = cri::StopPodSandboxRequest { pod_sandbox_id };
        if_known(self.client().stop_pod_sandbox(request).await).map(drop)
    }
}
