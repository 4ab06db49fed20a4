//! What the daemon would do to the pods that run today if they were made again, with all that is
//! audited enforced.

use std::sync::{Arc, OnceLock};

use cri_shim_agent::gc::Owner;
use cri_shim_agent::plan::TRIPWIRE;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::policy::{CpuPolicy, Mode, Policy};
use cri_shim_agent::runtime::Profile;
use cri_shim_agent::sandbox::{Sandbox, assigned_range, sent_mapping};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::edits::{Host, gather};
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::node::api_server::ApiServer;
use cri_shim_daemon::node::pod_watch::PodWatch;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::fuse_mounts::FuseMountDirectory;
use cri_shim_daemon::state::id_ranges::held_by_running_pods;
use cri_shim_proto::cri::{self, ContainerConfig, PodSandboxConfig, PodSandboxStatus};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tonic::Status;

use super::imagined_node::ImaginedNode;

#[derive(Serialize)]
pub(super) struct Stale {
    pub(super) pod: String,
    pub(super) reason: String,
}

/// `namespace/name`.
pub(super) fn name(sandbox: &PodSandboxStatus) -> String {
    let metadata = sandbox.metadata.clone().unwrap_or_default();
    format!("{}/{}", metadata.namespace, metadata.name)
}

pub(super) fn must_be_isolated(config: &Config, sandbox: &PodSandboxStatus) -> bool {
    let namespace = sandbox.metadata.as_ref().map_or("", |m| &m.namespace);
    config.mode_of(config.userns.mode) != Mode::Off
        && matches!(
            config
                .policy()
                .reason_to_isolate(namespace, &sandbox.annotations),
            Ok(Some(_))
        )
}

pub(super) fn is_unisolated(config: &Config, sandbox: &PodSandboxStatus) -> bool {
    must_be_isolated(config, sandbox)
        && assigned_range(&sandbox.labels).is_none()
        && sent_mapping(sandbox.namespace_options()).is_none()
}

pub(super) struct Forecast<'a> {
    config: &'a Config,
    policy: Policy,
    runtime: &'a Runtime,
    profile: &'a Arc<Profile>,
    node: ImaginedNode<'a>,
    pods: OnceLock<PodWatch>,
}

impl<'a> Forecast<'a> {
    pub(super) async fn new(
        config: &'a Config,
        host: &'a Host,
        runtime: &'a Arc<Runtime>,
        profile: &'a Arc<Profile>,
    ) -> Result<Self, CallError> {
        let mut policy = config.policy().as_enforced();
        // Nobody knows which exclusive CPUs will be free then.
        policy.cpu.policy = CpuPolicy::None;
        let ranges = held_by_running_pods(runtime, &policy).await?;
        Ok(Self {
            config,
            policy,
            runtime,
            profile,
            node: ImaginedNode::like_this(host, Arc::clone(runtime), ranges),
            pods: OnceLock::new(),
        })
    }

    /// The pod's manifest, as the daemon would have it.
    async fn manifest(&self, pod: &PodSandboxConfig) -> Option<Arc<PodFacts>> {
        if is_static(&pod.annotations) {
            return None;
        }
        let pods = self
            .pods
            .get_or_init(|| PodWatch::start(ApiServer::of(&self.config.pods)));
        pods.wait_for(pod.uid(), |_| true).await
    }

    /// Why the pod, or one of these containers of it, would be refused.
    pub(super) async fn refusal(
        &self,
        sandbox: &PodSandboxStatus,
        handler: &str,
        containers: &[&cri::Container],
    ) -> Result<Option<String>, Status> {
        let config = sandbox_config(sandbox);
        let mut pod = Pod::new(
            self.policy.clone(),
            Arc::clone(self.profile),
            Sandbox::requested(handler.into(), &config),
            config.clone(),
        );
        pod.has_wrapper = self.profile.wrapper_run_dir(handler) == Some(&self.config.run_dir);
        match gather::forecast_sandbox(&self.node, &pod).await {
            Ok(range) => pod.sandbox.assign(range),
            Err(refusal) => return Ok(Some(refusal.to_string())),
        }
        let layers = FuseMountDirectory::new(self.config);
        for listed in containers {
            let Some((status, info)) = self.runtime.inspect(&listed.id).await? else {
                continue;
            };
            let mut container = ContainerConfig::deserialize(&info["config"])
                .unwrap_or_else(|_| from_spec(status, &info));
            // As the kubelet sent them.
            container
                .mounts
                .retain(|mount| mount.container_path != TRIPWIRE);
            container.mounts.retain_mut(|mount| {
                let sent = layers.as_sent(mount.host_path.as_ref());
                sent.map(|sent| mount.host_path = sent.display().to_string())
                    .is_some()
            });
            container.metadata.clone_from(&listed.metadata);
            let context = container
                .linux
                .get_or_insert_default()
                .security_context
                .get_or_insert_default();
            context.namespace_options = config.namespace_options().cloned();
            let owner = Owner::new(&sandbox.id, container.name());
            let mut planned =
                gather::forecast_container(&self.node, &pod, &container, &owner).await;
            // Only the manifest can show that a host path is a claim's.
            if planned.is_err() && pod.manifest.is_none() {
                pod.manifest = self.manifest(&config).await;
                if pod.manifest.is_some() {
                    planned =
                        gather::forecast_container(&self.node, &pod, &container, &owner).await;
                }
            }
            if let Err(refusal) = planned {
                return Ok(Some(refusal.to_string()));
            }
        }
        Ok(None)
    }
}

/// As the kubelet would send it, and so without a range of the shim's.
fn sandbox_config(sandbox: &PodSandboxStatus) -> PodSandboxConfig {
    let mut options = sandbox.namespace_options().cloned().unwrap_or_default();
    options
        .userns_options
        .take_if(|_| assigned_range(&sandbox.labels).is_some());
    let mut config = PodSandboxConfig {
        metadata: sandbox.metadata.clone(),
        annotations: sandbox.annotations.clone(),
        ..PodSandboxConfig::default()
    };
    let context = config
        .linux
        .get_or_insert_default()
        .security_context
        .get_or_insert_default();
    context.namespace_options = Some(options);
    config
}

/// CRI-O does not keep a container's config.
fn from_spec(status: cri::ContainerStatus, info: &Value) -> ContainerConfig {
    let user = &info["runtimeSpec"]["process"]["user"];
    let id = |key: &str| user[key].as_i64().map(|value| cri::Int64Value { value });
    let held = &info["runtimeSpec"]["process"]["capabilities"]["bounding"];
    let context = cri::LinuxContainerSecurityContext {
        capabilities: Some(cri::Capability {
            add_capabilities: Vec::deserialize(held).unwrap_or_default(),
            drop_capabilities: Vec::new(),
        }),
        privileged: info["privileged"] == true,
        run_as_user: id("uid"),
        run_as_group: id("gid"),
        supplemental_groups: Vec::deserialize(&user["additionalGids"]).unwrap_or_default(),
        ..Default::default()
    };
    ContainerConfig {
        annotations: status.annotations,
        mounts: status.mounts,
        linux: Some(cri::LinuxContainerConfig {
            security_context: Some(context),
            resources: None,
        }),
        ..ContainerConfig::default()
    }
}
