//! The pods that would lose something if the shim went away.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use cri_shim_agent::devices::Injector;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::sandbox::assigned_range;
use cri_shim_agent::text::joined;
use cri_shim_daemon::config::Config;
use cri_shim_daemon::state::plans::Plans;
use cri_shim_proto::cri::{Container, ContainerState, PodSandbox, PodSandboxState};
use serde::Serialize;

use super::live;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Dependent {
    /// `namespace/name`
    pub(crate) pod: String,
    pub(crate) loss: String,
}

/// Asks the runtime itself, so it works while the shim is down.
pub(crate) fn find(runtime_socket: &Path, config: &Config) -> Result<Vec<Dependent>> {
    let (sandboxes, containers) = live::ask(runtime_socket, config, async |runtime| {
        Ok((runtime.sandboxes().await?, runtime.containers().await?))
    })?;
    Ok(among(&sandboxes, &containers, config))
}

fn among(sandboxes: &[PodSandbox], containers: &[Container], config: &Config) -> Vec<Dependent> {
    let plans = Plans::new(config);
    let hosting = &config.hosting;
    let hosts_plugins = hosting.device_plugin_dir.is_some() || hosting.dra_registry_dir.is_some();
    let mut found = BTreeSet::new();
    for sandbox in sandboxes {
        let own = || containers.iter().filter(|c| c.pod_sandbox_id == sandbox.id);
        // A container outlives the crash of its pod's pause process.
        let runs = own().any(|container| container.state() == ContainerState::ContainerRunning);
        if sandbox.state() != PodSandboxState::SandboxReady && !runs {
            continue;
        }
        let mut losses = Vec::new();
        if assigned_range(&sandbox.labels).is_some() {
            losses.push("its containers would restart as host root".to_owned());
        }
        for planned in own().filter_map(|c| plans.find(&c.id, &c.labels).transpose()) {
            match planned.ok().and_then(|p| plans.read(&p).ok()) {
                Some(plan) => losses.extend(losses_of(&plan, hosts_plugins)),
                None => losses.push("it has a plan that cannot be read".to_owned()),
            }
        }
        let metadata = sandbox.metadata.clone().unwrap_or_default();
        let pod = format!("{}/{}", metadata.namespace, metadata.name);
        found.extend(losses.into_iter().map(|loss| Dependent {
            pod: pod.clone(),
            loss,
        }));
    }
    Vec::from_iter(found)
}

/// Swap limits and CPUs are left out: a container that restarts without them is whole and safe.
fn losses_of(plan: &Plan, hosts_plugins: bool) -> impl Iterator<Item = String> {
    let devices = (plan.devices.as_ref())
        .filter(|devices| hosts_plugins || devices.injected_by != Injector::Runtime)
        .map(|devices| {
            let names = joined(&devices.names, ", ");
            format!("container {} would restart without {names}", plan.container)
        });
    let volumes = (plan.user_namespace.as_ref())
        .filter(|namespace| namespace.mounts_by_wrapper && !namespace.assigned)
        .map(|_| "the runtime cannot map its volumes, so it could not restart".to_owned());
    devices.into_iter().chain(volumes)
}

#[cfg(test)]
mod tests {
    use cri_shim_agent::plan::PLAN_LABEL;
    use cri_shim_oci::PlanToken;
    use cri_shim_oci::RunDir;

    use super::*;

    #[test]
    fn an_unreadable_plan_counts_whether_a_label_or_a_binding_names_it() {
        let dir = tempfile::tempdir().unwrap();
        let config = Config {
            run_dir: dir.path().into(),
            ..Config::default()
        };
        let run_dir = RunDir::new(dir.path());
        let token = PlanToken::random().unwrap();
        run_dir.prepare().unwrap();
        let plain = Container {
            id: "c".repeat(64),
            state: ContainerState::ContainerRunning.into(),
            ..Container::default()
        };
        let labelled = Container {
            labels: [(PLAN_LABEL.into(), token.to_string())].into(),
            ..plain.clone()
        };
        let losses = |container: &Container| {
            let containers = std::slice::from_ref(container);
            among(&[PodSandbox::default()], containers, &config).len()
        };
        assert_eq!([losses(&plain), losses(&labelled)], [0, 1]);
        run_dir.bind(&plain.id.parse().unwrap(), token).unwrap();
        assert_eq!(losses(&plain), 1);
        run_dir.write_plan(token, &Plan::default()).unwrap();
        assert_eq!([losses(&plain), losses(&labelled)], [0, 0]);
    }
}
