//! A plugin or the runtime takes a call and does not answer, and the caller gives up.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::{BUSYBOX, Node, Sandbox, Service};
use cri_shim_integration::spec::Pod;
use cri_shim_integration::wait;
use nix::sys::signal::Signal;

use super::assert_teardown_works;
use crate::cdi::{assert_has_device, with_device};
use crate::plugins::{app, gpus, host_plugin};
use crate::{Suite, V1_7, V2, assert_mentions, failure};

const PATIENCE: Duration = Duration::from_secs(90);
const ALL_GPUS: &str = "gpu0 gpu1 gpu2 gpu3";

pub(super) fn register(suite: &mut Suite) {
    suite.add(a_hung_plugin_holds_up_only_its_own_create, &[V1_7]);
    suite.add(a_cancelled_create_is_retried, &[V1_7.with_wrapper(), V2]);
    suite.add(the_runtime_accepts_and_never_answers, &[V1_7]);
}

/// Returns when the plugin hangs on a create that wants all devices. Dropping that cancels it.
fn hung_create(node: &Node, plugin: &Service, pod: &Sandbox) -> Result<Service> {
    fs::write(node.path("gpu/hang"), "")?;
    let config = node.path("requests/hung.json").display().to_string();
    fs::write(&config, app(4).json(BUSYBOX).to_string())?;
    let create = ["create", "--no-pull", &pod.id, &config, &pod.config];
    let caller = node.shim().spawn(&create)?;
    wait::until("the call to the plugin", PATIENCE, || {
        ensure!(plugin.output().contains("Allocate"));
        Ok(())
    })?;
    Ok(caller)
}

fn a_hung_plugin_holds_up_only_its_own_create(node: &mut Node) -> Result<()> {
    let plugin = host_plugin(node)?;
    let shim = node.shim();
    let caller = hung_create(node, &plugin, &shim.run_pod(&Pod::new("hung"))?)?;

    let other = shim.run_pod(&Pod::new("other"))?;
    let id = shim.launch_in(&other, &with_device())?;
    assert_teardown_works(node, &other, &id)?;
    let next = shim.run_pod(&Pod::new("next"))?;
    assert_mentions(&failure(shim.create(&next, &app(1))), &["0 of 4 are free"]);

    // The runtime never heard of that create, so its devices need not wait five minutes.
    drop(caller);
    fs::remove_file(node.path("gpu/hang"))?;
    let id = wait::until("the devices", PATIENCE, || shim.launch_in(&next, &app(4)))?;
    assert_eq!(gpus(&shim, &id)?, ALL_GPUS);
    Ok(())
}

fn a_cancelled_create_is_retried(node: &mut Node) -> Result<()> {
    let plugin = host_plugin(node)?;
    let shim = node.shim();
    let pod = shim.run_pod(&Pod::new("web"))?;
    // Holding it at the plugin lets the runtime be frozen at just the right moment.
    let caller = hung_create(node, &plugin, &pod)?;
    node.signal_runtime(Signal::SIGSTOP)?;
    fs::remove_file(node.path("gpu/hang"))?;
    node.await_log("planned", 1)?;
    drop(caller);
    node.signal_runtime(Signal::SIGCONT)?;

    let rival = failure(shim.launch(&Pod::new("rival"), &app(1)));
    assert_mentions(&rival, &["0 of 4 are free"]);
    // The runtime may have made a container all the same, even one that it cannot start.
    let id = wait::until("the retry", PATIENCE, || {
        for made in shim.run(&["ps", "--all", "--quiet"])?.lines() {
            shim.run(&["rm", made])?;
        }
        shim.create(&pod, &app(4))
    })?;
    shim.start(&id)?;
    assert_eq!(gpus(&shim, &id)?, ALL_GPUS);
    assert_eq!(plugin.output().matches("Allocate").count(), 1);
    assert_teardown_works(node, &pod, &id)
}

fn the_runtime_accepts_and_never_answers(node: &mut Node) -> Result<()> {
    let pod = node.shim().run_pod(&Pod::new("web"))?;
    let id = node.shim().launch_in(&pod, &with_device())?;

    node.signal_runtime(Signal::SIGSTOP)?;
    for _ in ["the shim that saw it happen", "a restarted one"] {
        // No answer is invented, such as an empty list.
        let error = failure(node.shim().run(&["--timeout=2s", "ps"]));
        assert_mentions(&error, &["DeadlineExceeded"]);
        node.set_policy("drain_seconds = 1")?;
    }
    node.signal_runtime(Signal::SIGCONT)?;

    let shim = node.shim();
    assert_has_device(&shim, &shim.launch(&Pod::new("new"), &with_device())?)?;
    assert_teardown_works(node, &pod, &id)
}
