//! What the shim and the wrapper have no business with runs as it would without them.

use anyhow::Result;
use cri_shim_integration::host::fixtures::{self, parse_cpus};
use cri_shim_integration::host::{BUSYBOX, Node, UNKNOWN_HANDLER};
use cri_shim_integration::spec::{Container, Pod};

use crate::cdi::{assert_has_device, with_device};
use crate::{CRIO, Suite, V1_6, V1_7, V2};

pub(crate) fn register(suite: &mut Suite) {
    let [v1_6, v1_7, v2, crio] = [V1_6, V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(a_pod_older_than_the_wrapper, &[V1_6, V1_7, V2]);
    suite.add(an_unknown_handler, &[v1_6, v1_7, v2]);
    suite.add(a_job_that_exits_at_once, &[V1_7, v1_7, V2, v2, crio]);
    suite.add(a_container_from_ctr, &[v1_7, v2]);
}

fn a_pod_older_than_the_wrapper(node: &mut Node) -> Result<()> {
    let (reserved, policy) = fixtures::reserve_first_cpu()?;
    node.set_policy(&policy)?;
    let old_pod = node.direct().run_pod(&Pod::new("old"))?;
    let survivor = node.direct().launch_in(&old_pod, &Container::new("old"))?;

    node.install_wrapper()?;

    let shim = node.shim();
    assert_eq!(shim.exec(&survivor, "hostname")?, "old");
    shim.run(&["update", "--cpu-share=512", &survivor])?;
    let restarted = shim.launch_in(&old_pod, &with_device())?;
    assert_has_device(&shim, &restarted)?;
    assert!(!parse_cpus(&shim.cpus(&restarted)?)?.contains(&reserved));
    shim.run(&["rmp", "--force", &old_pod.id])?;
    assert!(node.processes_of(&restarted)?.is_empty());
    Ok(())
}

fn an_unknown_handler(node: &mut Node) -> Result<()> {
    node.set_policy(&fixtures::reserve_first_cpu()?.1)?;
    let (direct, shim) = (node.direct(), node.shim());
    let (pod, app) = (
        Pod::new("vm").handler(UNKNOWN_HANDLER),
        Container::new("app"),
    );
    let untouched = direct.cpus(&direct.launch(&pod, &app)?)?;

    let id = shim.launch(&pod, &app)?;
    assert_eq!(shim.cpus(&id)?, untouched);
    shim.run(&["update", &format!("--cpuset-cpus={untouched}"), &id])?;
    assert_eq!(shim.cpus(&id)?, untouched);
    assert_ne!(shim.cpus(&shim.launch(&Pod::new("web"), &app)?)?, untouched);
    Ok(())
}

/// Verification races with the exit, so one run proves little.
fn a_job_that_exits_at_once(node: &mut Node) -> Result<()> {
    node.set_policy(&fixtures::reserve_first_cpu()?.1)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&Pod::new("batch"))?;
    for _ in 0..5 {
        let job = with_device().script("[ -c /dev/accel0 ] && exit 7");
        let id = shim.launch_in(&sandbox, &job)?;
        assert_eq!(shim.await_exit(&id)?, 7);
        shim.run(&["rm", &id])?;
    }
    Ok(())
}

fn a_container_from_ctr(node: &mut Node) -> Result<()> {
    node.set_policy(&fixtures::reserve_first_cpu()?.1)?;
    let run = |name: &str, oci_runtime: &std::path::Path| {
        let binary = format!("--runc-binary={}", oci_runtime.display());
        let cgroup = format!("--cgroup={}/{name}", node.cgroup_parent());
        let script =
            "grep Cpus_allowed_list /proc/1/status; env; ls /dev; cut -d' ' -f2 /proc/mounts";
        let command = [BUSYBOX, name, "sh", "-c", script];
        node.ctr(&[&["run", "--rm", &binary, &cgroup][..], &command].concat())
    };
    let plain = run("plain", node.oci_runtime())?;
    assert!(plain.starts_with("Cpus_allowed_list"), "{plain}");
    assert_eq!(run("wrapped", &node.wrapper_link())?, plain);
    Ok(())
}
