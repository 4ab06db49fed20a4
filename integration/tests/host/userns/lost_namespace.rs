//! What a restart of CRI-O, or of the shim in front of it, must not change.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::fixtures::{
    self, POOL_POLICY, POOL_START, online_cpus, parse_cpus,
};
use cri_shim_integration::host::{Node, UNKNOWN_HANDLER};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use super::{AGENTS, HOST_IDS, isolated_pod};
use crate::{CRIO, Suite, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    suite.add(the_pod_gets_a_new_sandbox, &[CRIO, CRIO.with_wrapper()]);
    suite.add(a_pod_keeps_its_handler, &[CRIO]);
}

fn the_pod_gets_a_new_sandbox(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = fixtures::volume(node)?;
    fs::set_permissions(&volume, Permissions::from_mode(0o777))?;
    let mut pods = Vec::new();
    for (pod, first) in [
        (isolated_pod(), POOL_START),
        (Pod::new("own").user_namespace(AGENTS), AGENTS),
    ] {
        let app = move |name: &str, volume: &std::path::Path| match first {
            AGENTS => Container::new(name).user_namespace_with_volume(first, volume),
            _ => Container::new(name).mount(volume, "/data"),
        };
        let sandbox = node.shim().run_pod(&pod)?;
        let older = node.shim().launch_in(&sandbox, &app("older", &volume))?;
        pods.push((sandbox, older, app, first));
    }
    let unguarded = node
        .direct()
        .run_pod(&Pod::new("direct").user_namespace(AGENTS))?;
    node.restart_runtime()?;
    let (direct, shim) = (node.direct(), node.shim());
    let id = direct.launch_in(&unguarded, &Container::new("app").user_namespace(AGENTS))?;
    assert_eq!(
        direct.uid_range(&id)?,
        HOST_IDS,
        "this CRI-O has no such fault"
    );

    for (sandbox, older, app, first) in pods {
        let witness = app("witness", &volume).script(": > /data/ran");
        assert_mentions(
            &failure(shim.create(&sandbox, &witness)),
            &["cri-shim: ", "lost its pod's user namespace"],
        );
        wait::until("the sandbox to stop", Duration::from_secs(60), || {
            ensure!(
                shim.json(&["inspectp", &sandbox.id])?["status"]["state"] == "SANDBOX_NOTREADY"
            );
            Ok(())
        })?;
        assert_eq!(shim.await_exit(&older)?, 0, "it was not asked to end");
        assert_eq!(shim.run(&["ps", "-aq", "--pod", &sandbox.id])?, older);
        let id = shim.launch_in(&shim.run_pod_again(&sandbox, |_| ())?, &app("app", &volume))?;
        assert_eq!(shim.uid_range(&id)?.0, first);
    }
    assert!(!volume.join("ran").exists());
    Ok(())
}

fn a_pod_keeps_its_handler(node: &mut Node) -> Result<()> {
    node.set_policy(&fixtures::reserve_first_cpu()?.1)?;
    let shim = node.shim();
    let (key, vm) = (
        "io.kubernetes.cri-o.RuntimeHandler",
        Pod::new("vm").handler(UNKNOWN_HANDLER),
    );
    let pods = [
        vm.clone(),
        vm.annotation(key, "runc"),
        Pod::new("plain"),
        Pod::new("planted").annotation(key, UNKNOWN_HANDLER),
    ];
    let sandboxes = pods.map(|pod| shim.run_pod(&pod));
    node.start_shim()?;
    for (sandbox, reserved) in sandboxes.into_iter().zip([0, 0, 1, 1]) {
        let id = shim.launch_in(&sandbox?, &Container::new("app"))?;
        assert_eq!(parse_cpus(&shim.cpus(&id)?)?, online_cpus()?[reserved..]);
    }
    Ok(())
}
