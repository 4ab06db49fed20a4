//! Each container's plan beside what the kernel holds, and the pods that policy cannot reach.

use std::fs;
use std::sync::Arc;

use cri_shim_agent::Labels;
use cri_shim_agent::cpu::CpuSet;
use cri_shim_agent::drift::{Cause, Unverified};
use cri_shim_agent::plan::Plan;
use cri_shim_agent::policy::Mode;
use cri_shim_agent::userns::id_map;
use cri_shim_daemon::config::Config;
use cri_shim_daemon::edits::Host;
use cri_shim_daemon::machine::Machine;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::fuse_mounts::{FAULTY, FuseMountDirectory};
use cri_shim_daemon::state::plans::{Planned, Plans};
use cri_shim_oci::{Report, RunDir, RuntimeId};
use cri_shim_proto::cri::{ContainerState, PodSandboxState};
use serde::Serialize;
use tonic::Status;

use crate::commands::running_pods::{Forecast, Stale, is_unisolated, must_be_isolated};

#[derive(Default, Serialize)]
pub(super) struct Container {
    /// `namespace/name`.
    pub(super) pod: String,
    pub(super) name: String,
    pub(super) id: String,
    pub(super) sandbox_id: String,
    pub(super) plan: Option<Plan>,
    pub(super) kernel: Kernel,
    /// Where the two differ, and what could not be compared.
    pub(super) findings: Vec<String>,
}

/// Null where it cannot be read.
#[derive(Default, Serialize)]
pub(super) struct Kernel {
    /// Bytes, or `max`.
    pub(super) swap_max: Option<String>,
    pub(super) cpus: Option<CpuSet>,
    /// `FIRST:COUNT` of the first line of its `uid_map`.
    pub(super) host_ids: Option<String>,
}

#[derive(Default)]
pub(super) struct Found {
    /// The running ones.
    pub(super) containers: Vec<Container>,
    pub(super) to_recreate: Vec<Stale>,
    pub(super) would_be_refused: Vec<Stale>,
}

pub(super) struct Inspector<'a> {
    pub(super) config: &'a Config,
    pub(super) node: &'a Machine,
    pub(super) run_dir: &'a RunDir,
    pub(super) plans: &'a Plans,
}

impl Inspector<'_> {
    pub(super) async fn of_runtime(&self, runtime: &Arc<Runtime>) -> Result<Found, Status> {
        let profile = runtime.profile().await?;
        let listed = runtime.containers().await?;
        let host = Host::new(self.config, Arc::new(Machine::detect()));
        let forecast = Forecast::new(self.config, &host, runtime, &profile).await?;
        let mut found = Found::default();
        let faulty = FuseMountDirectory::new(self.config).faulty_sandboxes();
        let faulty = faulty.map_err(|error| Status::internal(error.to_string()))?;
        for sandbox in runtime.sandboxes().await? {
            let metadata = sandbox.metadata.clone().unwrap_or_default();
            let pod = format!("{}/{}", metadata.namespace, metadata.name);
            let members = Vec::from_iter(listed.iter().filter(|c| c.pod_sandbox_id == sandbox.id));
            let mut reasons = Vec::new();
            for member in members
                .iter()
                .filter(|c| c.state() == ContainerState::ContainerRunning)
            {
                let Ok(id) = member.id.parse() else { continue };
                let Some(running) = runtime.running(&id).await? else {
                    continue;
                };
                let planned = self.plans.find(&member.id, &member.labels);
                let mut container = self.read(planned.ok().flatten(), &id, &running.cgroups_path);
                container.kernel.host_ids = running.pid.and_then(host_ids);
                container.name = member.metadata.clone().unwrap_or_default().name;
                container.pod.clone_from(&pod);
                container.sandbox_id.clone_from(&sandbox.id);
                reasons.extend(self.on_reserved_cpus(&container));
                found.containers.push(container);
            }
            let mut refusal = None;
            if sandbox.state() == PodSandboxState::SandboxReady
                && let Some(status) = runtime.sandbox(&sandbox.id).await?
            {
                let handler = runtime.handler_of(&status, &profile).await?;
                if is_unisolated(self.config, &status) {
                    reasons.push("it runs without the user namespace that policy demands".into());
                }
                if profile.wrapper_run_dir(&handler) == Some(self.run_dir.path())
                    && !runtime
                        .has_wrapper(&sandbox.id, &handler, &profile, self.run_dir)
                        .await?
                {
                    reasons.push("it predates cri-shim-oci, and bypasses it".into());
                }
                if !reasons.is_empty() || must_be_isolated(self.config, &status) {
                    refusal = forecast.refusal(&status, &handler, &members).await?;
                }
            }
            let stale = |reason| Stale {
                pod: pod.clone(),
                reason,
            };
            if faulty.contains(&sandbox.id) {
                found.to_recreate.push(stale(FAULTY.into()));
            }
            match refusal {
                Some(reason) => found.would_be_refused.push(stale(reason)),
                None => found.to_recreate.extend(reasons.into_iter().map(stale)),
            }
        }
        (found.containers).sort_by(|a, b| (&a.pod, &a.name).cmp(&(&b.pod, &b.name)));
        Ok(found)
    }

    /// The containers that were started with a plan, running or not.
    pub(super) fn of_files(&self, bound: &[RuntimeId]) -> Vec<Container> {
        let read = |id: &RuntimeId| {
            let receipt = self.run_dir.receipt(id).ok().flatten().unwrap_or_default();
            self.read(
                self.plans.find(id.as_str(), &Labels::new()).ok().flatten(),
                id,
                &receipt.cgroups_path,
            )
        };
        bound.iter().map(read).collect()
    }

    fn read(&self, planned: Option<Planned>, id: &RuntimeId, cgroups_path: &str) -> Container {
        let cgroups = &self.node.cgroups;
        let text = |limit: Option<u64>| limit.map_or("max".to_owned(), |bytes| bytes.to_string());
        let mut container = Container {
            id: id.to_string(),
            kernel: Kernel {
                swap_max: cgroups.swap_limit(cgroups_path).ok().map(text),
                cpus: cgroups.cpus(cgroups_path).ok(),
                host_ids: None,
            },
            ..Container::default()
        };
        match planned.map(|planned| self.plans.read(&planned)) {
            None => {}
            Some(Err(error)) => container.findings.push(error.to_string()),
            Some(Ok(plan)) => {
                let now = Report::read_limits(&plan, cgroups_path, cgroups);
                let at_start = self
                    .run_dir
                    .receipt(id)
                    .ok()
                    .flatten()
                    .and_then(|r| r.report);
                let at_start = at_start.unwrap_or_else(|| {
                    Report::unverified(Unverified::new(
                        Cause::Unreadable,
                        "it has not been verified",
                    ))
                });
                let unverified = at_start.unverified.iter().chain(&now.unverified);
                let unverified = unverified
                    .map(|reason| format!("unverified: {reason}"))
                    .collect();
                container.findings = [
                    at_start.lacking,
                    now.unheld,
                    now.changed,
                    unverified,
                    plan.unenforced.clone(),
                ]
                .concat();
                container.pod.clone_from(&plan.pod);
                container.name.clone_from(&plan.container);
                container.plan = Some(plan);
            }
        }
        container
    }

    fn on_reserved_cpus(&self, container: &Container) -> Option<String> {
        let cpu = &self.config.cpu;
        let used = container.kernel.cpus.as_ref()?.shared_with(&cpu.reserved);
        (self.config.mode_of(cpu.mode) != Mode::Off && !used.is_empty()).then(|| {
            format!(
                "its container {} may run on reserved CPUs {used}",
                container.name
            )
        })
    }
}

fn host_ids(pid: u32) -> Option<String> {
    let map = fs::read_to_string(format!("/proc/{pid}/uid_map")).ok()?;
    Some(id_map::parse(&map).ok()?.first()?.to_string())
}
