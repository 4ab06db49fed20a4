//! The daemon's answers to the rules' questions. They read the node and its state, and write neither.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_agent::cpu::{CpuRequest, CpuSet};
use cri_shim_agent::facts::{Finding, Verdict};
use cri_shim_agent::gc::Owner;
use cri_shim_agent::policy::Policy;
use cri_shim_agent::userns::id_range::{HostIdsRequest, IdRange};
use cri_shim_proto::cri::ImageSpec;
use tonic::async_trait;
use tracing::{debug, info};

use super::{Host, Node};
use crate::config::LiveConfig;
use crate::error::CallError;
use crate::node::mount_probe;
use crate::node::runtime::Runtime;
use crate::state::cpus::ExclusiveCpus;
use crate::state::fuse_mounts::FuseMountDirectory;
use crate::state::id_ranges::IdRanges;

pub struct ThisNode {
    pub(super) config: LiveConfig,
    pub(super) host: Host,
    pub(super) runtime: Arc<Runtime>,
    pub(super) id_ranges: Arc<IdRanges>,
    pub(super) cpus: Arc<ExclusiveCpus>,
}

#[async_trait]
impl Node for ThisNode {
    fn host(&self) -> &Host {
        &self.host
    }

    async fn mounts(&self, paths: Vec<PathBuf>) -> Vec<Finding> {
        let findings = mount_probe::ask(paths.clone()).await;
        let mut has_told = false;
        for (path, found) in paths.iter().zip(&findings) {
            let source = path.display().to_string();
            match &found.verdict {
                Verdict::Mappable => debug!(source, "can be id-mapped"),
                Verdict::Unknown(reason) if !has_told => {
                    info!(source, reason, "cannot tell whether it can be id-mapped");
                    has_told = true;
                }
                _ => {}
            }
        }
        findings
    }

    fn has_fuse(&self) -> bool {
        Path::new(cri_shim_fuse::DEVICE).exists()
    }

    async fn earlier_mounts(&self, sandbox_id: &str) -> Result<Vec<PathBuf>, CallError> {
        let fuse_mounts = FuseMountDirectory::new(&self.config.get());
        let mut paths = Vec::new();
        for container in self.runtime.containers().await? {
            if container.pod_sandbox_id == sandbox_id
                && let Some(status) = self.runtime.container(&container.id).await?
            {
                let mounts = status.mounts.iter();
                paths.extend(mounts.filter_map(|m| fuse_mounts.as_sent(m.host_path.as_ref())));
            }
        }
        Ok(paths)
    }

    async fn earlier_range(&self, pod: &str) -> Result<Option<IdRange>, CallError> {
        let policy = self.config.get().policy();
        self.id_ranges.range_of(pod, &policy).await
    }

    async fn image_volumes(&self, image: Option<ImageSpec>) -> Result<Vec<String>, CallError> {
        Ok(self.runtime.image_volumes(image).await?)
    }

    async fn exclusive_cpus(&self) -> Result<CpuSet, CallError> {
        Ok(self.cpus.assignments().await?.cpus())
    }

    async fn range_for(
        &self,
        request: &HostIdsRequest,
        policy: &Policy,
    ) -> Result<Option<IdRange>, CallError> {
        self.id_ranges.preview(request, policy).await
    }

    async fn cpus_for(&self, owner: &Owner, request: &CpuRequest) -> Result<CpuSet, CallError> {
        let topology = self.host.machine.topology()?;
        self.cpus.preview(owner, request, &topology).await
    }
}
