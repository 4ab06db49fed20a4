//! The shim outlives its own crash, the runtime's, and damage to its state.

use std::fs;
use std::path::Path;

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, parse_cpus};
use cri_shim_integration::spec::{Container, Pod};

use crate::cdi::{assert_has_device, with_device};
use crate::faults::assert_teardown_works;
use crate::userns::isolated_pod;
use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(
        kill_9_between_create_and_start,
        &[V1_6.with_wrapper(), v1_7, V2, CRIO.with_wrapper()],
    );
    suite.add(the_runtime_dies_and_returns, &[v1_7, V2, CRIO]);
    suite.add(the_shim_starts_before_the_runtime, &[v1_7]);
    suite.add(teardown_works_with_garbage_in_every_file, &[v1_7, V2]);
    suite.add(teardown_works_with_unusable_directories, &[v1_7, V2]);
}

fn kill_9_between_create_and_start(node: &mut Node) -> Result<()> {
    let (reserved, policy) = fixtures::reserve_first_cpu()?;
    node.set_policy(&policy)?;
    let sandbox = node.shim().run_pod(&Pod::new("web"))?;
    let id = node.shim().create(&sandbox, &with_device())?;

    node.kill_shim();
    node.start_shim()?;

    let shim = node.shim();
    shim.start(&id[..8])?;
    assert_has_device(&shim, &id)?;
    assert!(!parse_cpus(&shim.cpus(&id)?)?.contains(&reserved));
    Ok(())
}

fn assert_unavailable(node: &Node) {
    let socket = node.runtime_socket().display().to_string();
    let error = failure(node.shim().run(&["ps"]));
    assert_mentions(&error, &["code = Unavailable", &socket]);
}

fn the_runtime_dies_and_returns(node: &mut Node) -> Result<()> {
    let old = node.shim().launch(&Pod::new("old"), &with_device())?;

    node.kill_runtime();
    assert_unavailable(node);
    node.start_runtime()?;

    let shim = node.shim();
    node.await_ready(&shim)?;
    assert_has_device(&shim, &old)?;
    assert_has_device(&shim, &shim.launch(&Pod::new("new"), &with_device())?)
}

fn the_shim_starts_before_the_runtime(node: &mut Node) -> Result<()> {
    node.kill_runtime();
    node.start_shim()?;
    assert_unavailable(node);
    node.start_runtime()?;

    let shim = node.shim();
    node.await_ready(&shim)?;
    assert_has_device(&shim, &shim.launch(&Pod::new("web"), &with_device())?)
}

fn teardown_works_with_garbage_in_every_file(node: &mut Node) -> Result<()> {
    fn scribble(path: &Path) -> Result<()> {
        if path.is_file() {
            return Ok(fs::write(path, b"\xff\0{[")?);
        }
        fs::read_dir(path)?.try_for_each(|entry| scribble(&entry?.path()))
    }
    teardown_works_after(node, scribble)
}

fn teardown_works_with_unusable_directories(node: &mut Node) -> Result<()> {
    teardown_works_after(node, |dir| {
        fs::remove_dir_all(dir)?;
        Ok(fs::write(dir, "not a directory")?)
    })
}

/// One pod goes under the shim that saw the damage happen, the other under a restarted one.
fn teardown_works_after(node: &mut Node, damage: fn(&Path) -> Result<()>) -> Result<()> {
    node.set_policy(&fixtures::pool_and_reserved_cpu()?)?;
    let app = Container::new("app").mount(&fixtures::volume(node)?, "/data");
    let mut pods = Vec::new();
    for _ in 0..2 {
        let sandbox = node.shim().run_pod(&isolated_pod())?;
        let id = node.shim().launch_in(&sandbox, &app)?;
        assert!(node.shim().plan_file(&id)?.is_some_and(|f| f.exists()));
        pods.push((sandbox, id));
    }

    damage(&node.run_dir())?;
    damage(&node.state_dir())?;

    for (pod, id) in &pods {
        assert_eq!(node.shim().status(id)?["state"], "CONTAINER_RUNNING");
        node.shim().run(&["inspectp", &pod.id])?;
        assert_teardown_works(node, pod, id)?;
        node.start_shim()?;
    }
    assert_eq!(node.direct().run(&["pods", "--quiet"])?, "");
    Ok(())
}
