//! Each fault gives a clear error or a recovery, and stop, remove and list keep working.

mod hangs;
mod state;

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::fixtures::{
    self, HOOKED_DEVICE, POOL_POLICY, POOL_START, RANGE, SECRET,
};
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::cdi::{assert_has_device, with_device};
use crate::userns::{AGENTS, isolated_pod};
use crate::{Suite, V1_7, V2, assert_mentions, assert_omits, failure};

pub(crate) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(containers_come_and_go_behind_the_shims_back, &[v1_7]);
    suite.add(containerd_is_upgraded_under_running_pods, &[v1_7]);
    suite.add(containerd_leaves_half_a_copy_of_an_image, &[v1_7]);
    hangs::register(suite);
    state::register(suite);
}

/// Lists, stops and removes a pod and its running container, through the shim.
pub(crate) fn assert_teardown_works(node: &Node, pod: &Sandbox, id: &str) -> Result<()> {
    let shim = node.shim();
    assert_mentions(&shim.run(&["pods", "--quiet"])?, &[&pod.id]);
    assert_mentions(&shim.run(&["ps", "--quiet"])?, &[id]);
    shim.run(&["stop", "--timeout=10", id])?;
    assert!(node.processes_of(id)?.is_empty());
    shim.run(&["rm", id])?;
    shim.run(&["stopp", &pod.id])?;
    shim.run(&["rmp", &pod.id])?;
    assert_omits(&node.direct().run(&["pods", "--quiet"])?, &pod.id);
    Ok(())
}

fn containers_come_and_go_behind_the_shims_back(node: &mut Node) -> Result<()> {
    node.set_policy(&format!("[userns]\npool = '{POOL_START}:{RANGE}'"))?;
    let (direct, shim) = (node.direct(), node.shim());
    let vanishing = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(&vanishing, &Container::new("app"))?;
    let plan = shim.plan_file(&id)?.context("no plan")?;
    assert_mentions(&failure(shim.run_pod(&isolated_pod())), &["1 of 1"]);

    direct.run(&["rmp", "--force", &vanishing.id])?;
    assert_mentions(&failure(shim.start(&id)), &["not found"]);
    let heir = shim.launch(&isolated_pod(), &Container::new("app"))?;
    assert_eq!(shim.uid_range(&heir)?, (POOL_START, RANGE));

    // The shim has seen neither this pod nor its first container made.
    let foreign = direct.run_pod(&Pod::new("foreign"))?;
    let unplanned = direct.create(&foreign, &Container::new("unplanned"))?;
    shim.start(&unplanned)?;
    assert_has_device(&shim, &shim.launch_in(&foreign, &with_device())?)?;
    assert_teardown_works(node, &foreign, &unplanned)?;

    wait::until("the plan to go", Duration::from_secs(90), || {
        ensure!(!plan.exists());
        Ok(())
    })
}

fn containerd_leaves_half_a_copy_of_an_image(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let (shim, app) = (node.shim(), Container::new("app"));
    // This unpacks the sandbox's image too.
    let plain = shim.run_pod(&Pod::new("plain"))?;
    let snapshots = node.ctr(&["snapshots", "list"])?;
    let keys = snapshots.lines().filter_map(|line| line.split(' ').next());
    for image in keys.filter(|key| key.starts_with("sha256:")) {
        let copy = format!("{image}-{POOL_START}-{POOL_START}-remap");
        node.ctr(&["snapshots", "prepare", &copy, image])?;
    }
    let follow = |error: String| node.follow_advice(&error).context(error)?;

    follow(failure(shim.run_pod(&isolated_pod())))?;
    // A removal makes the shim free the failed pod's range now, and not in a minute.
    shim.run(&["rmp", "--force", &plain.id])?;
    node.await_log("freed host ids", 1)?;
    let pod = shim.run_pod(&isolated_pod())?;
    follow(failure(shim.create(&pod, &app)))?;
    assert_eq!(shim.uid_range(&shim.launch_in(&pod, &app)?)?.0, POOL_START);
    Ok(())
}

/// The wrapper does for the old runtime what the new one does by itself, so nothing may be done
/// twice, or by neither.
fn containerd_is_upgraded_under_running_pods(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = fixtures::volume(node)?;
    let app = |name| {
        let app = Container::new(name).mount(&volume, "/data");
        app.cdi_device(HOOKED_DEVICE)
    };
    let (direct, shim) = (node.direct(), node.shim());
    let plain = shim.run_pod(&Pod::new("plain"))?;
    let running = shim.launch_in(&plain, &with_device())?;
    let created = shim.create(&plain, &app("created"))?;
    let isolated = shim.run_pod(&isolated_pod())?;
    let old = shim.launch_in(&isolated, &app("old"))?;
    let unshimmed = direct.run_pod(&Pod::new("unshimmed").user_namespace(AGENTS))?;

    node.change_to(V2.with_wrapper())?;

    let (direct, shim) = (node.direct(), node.shim());
    assert_mentions(&shim.run(&["version"])?, &["RuntimeVersion:  2."]);
    assert_has_device(&shim, &running)?;
    shim.start(&created)?;
    let added = shim.launch_in(&plain, &app("added"))?;
    let new = shim.launch(&isolated_pod(), &app("new"))?;
    for (id, root) in [
        (&created, 0),
        (&added, 0),
        (&old, POOL_START),
        (&new, POOL_START + RANGE),
    ] {
        assert_eq!(shim.uid_range(id)?.0, root);
        let seen = shim.exec(id, "echo $ACCEL $(cat /data/secret)")?;
        assert_eq!(seen, format!("hooked {SECRET}"));
    }
    let hook_runs = fs::read_to_string(fixtures::hook_log(node))?;
    assert_eq!(hook_runs.lines().count(), 4);

    // A pod keeps its 1.7 runc shim, which cannot mount what 2.x makes for a user namespace.
    let late = Container::new("late");
    let bare = failure(direct.launch_in(&unshimmed, &late.clone().user_namespace(AGENTS)));
    assert_mentions(&bare, &["failed to mount rootfs"]);
    let explained = failure(shim.launch_in(&isolated, &late));
    assert_mentions(
        &explained,
        &["failed to mount rootfs", "under 1.7", "create it again"],
    );
    assert_teardown_works(node, &isolated, &old)
}
