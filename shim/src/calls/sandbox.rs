//! RunPodSandbox, and what later calls need to know of a sandbox.

use cri_shim_agent::id_range::IdRange;
use cri_shim_oci::plan::IdMapping;
use cri_shim_proto::cri::{PodSandboxConfig, RunPodSandboxRequest, RunPodSandboxResponse};
use tracing::info;

use super::{Shim, forward, hints, rewrite};
use crate::activity;
use crate::config::{Config, Mode};
use crate::features::{Pod, assigned_range, sent_mapping};
use crate::holds::lock;
use crate::metrics::{self, Event};
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;
use crate::runtime::{Family, Labels, Profile};

/// With this annotation a pod picks containerd's handler `untrusted` without naming it.
const UNTRUSTED: &str = "io.kubernetes.cri.untrusted-workload";

#[derive(Clone, Default)]
pub(super) struct Sandbox {
    /// Empty until the runtime has made it.
    id: String,
    pub(super) handler: String,
    range: Option<IdRange>,
    agents_mapping: Option<IdMapping>,
}

impl Sandbox {
    pub(super) fn new(handler: &str, annotations: &Labels, runtime: &Profile) -> Self {
        let untrusted = runtime.family == Family::Containerd
            && annotations
                .get(UNTRUSTED)
                .is_some_and(|value| value == "true");
        Self {
            handler: if untrusted { "untrusted" } else { handler }.to_owned(),
            ..Self::default()
        }
    }
}

impl Shim {
    pub(super) async fn run_sandbox(&self, mut call: UnaryCall) -> Result<Reply, Refusal> {
        let request: RunPodSandboxRequest = call.decode()?;
        let config = request.config.unwrap_or_default();
        let runtime = self.runtime.profile().await?;
        let sandbox = Sandbox::new(&request.runtime_handler, &config.annotations, &runtime);
        let policy = self.policy();
        let pod = self.pod(&policy, &sandbox, &config, &runtime);
        activity::is_about(&pod.name(), "");

        let plan = self.features.plan_sandbox(pod).await?;
        call.edit(|request| {
            request.nested(RunPodSandboxRequest::CONFIG, |config| {
                rewrite::sandbox(config, plan.range)
            })
        })?;
        if let Some(range) = plan.range {
            metrics::count(Event::Edit("userns", Mode::Enforce));
            info!(pod = pod.name(), %range, "assigned host ids");
        }
        // The wrapper never makes folders, and its receipt for the sandbox needs one. If this
        // fails, the pod merely runs as one without the wrapper.
        let _ = self.run_dir.prepare();

        let mut reply = forward(call).await?;
        plan.holds
            .into_iter()
            .for_each(|hold| hold.release(reply.outcome()));
        if let Some(RunPodSandboxResponse { pod_sandbox_id: id }) = reply.message() {
            self.holds.hold(id.clone()).release(reply.outcome());
            lock(&self.sandboxes).insert(
                id.clone(),
                Sandbox {
                    id,
                    range: plan.range,
                    agents_mapping: sent_mapping(config.namespace_options()),
                    ..sandbox
                },
            );
        }
        if plan.range.is_some() || sent_mapping(config.namespace_options()).is_some() {
            hints::half_copy(&mut reply)?;
        }
        self.redact(&mut reply)?;
        Ok(reply)
    }

    /// The sandbox with this id or prefix, from the runtime's record and never from the request.
    pub(super) async fn sandbox(&self, id: &str, runtime: &Profile) -> Result<Sandbox, Refusal> {
        if let Some(sandbox) = lock(&self.sandboxes).get(id) {
            return Ok(sandbox.clone());
        }
        let Some(status) = self.runtime.sandbox(id).await? else {
            return Ok(Sandbox::default());
        };
        let range = assigned_range(&status.labels);
        let sandbox = Sandbox {
            id: status.id.clone(),
            range,
            agents_mapping: sent_mapping(status.namespace_options()).filter(|_| range.is_none()),
            ..Sandbox::new(&status.runtime_handler, &status.annotations, runtime)
        };
        lock(&self.sandboxes).insert(status.id, sandbox.clone());
        Ok(sandbox)
    }

    pub(super) fn pod<'a>(
        &self,
        policy: &'a Config,
        sandbox: &'a Sandbox,
        config: &'a PodSandboxConfig,
        runtime: &'a Profile,
    ) -> Pod<'a> {
        let has_wrapper = match runtime.family {
            // CRI-O looks the handler up anew for each container, and may run no pause container.
            Family::CriO => runtime.wrapper_run_dir(&sandbox.handler) == Some(self.run_dir.path()),
            // Under containerd a pod keeps for life the binary that made its sandbox.
            _ => sandbox
                .id
                .parse()
                .is_ok_and(|id| matches!(self.run_dir.receipt(&id), Ok(Some(_)))),
        };
        Pod {
            policy,
            id: &sandbox.id,
            facts: None,
            config,
            runtime,
            handler: &sandbox.handler,
            range: sandbox.range,
            agents_mapping: sandbox.agents_mapping.as_ref(),
            has_wrapper,
            dry_run: false,
        }
    }
}
