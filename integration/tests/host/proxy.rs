//! Calls that the shim has no reason to change work as they do without it.

use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::{BUSYBOX, Node};
use cri_shim_integration::image::IDLE;
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, failure};

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn register(suite: &mut Suite) {
    let crun = V1_7.with_wrapper().with_crun();
    suite.add(a_pod_lives_and_dies, &[V1_6, V1_7, V2, CRIO, crun]);
    suite.add(answers_and_errors_are_the_runtimes, &[V1_6, V1_7, V2, CRIO]);
    suite.add(events_stream, &[V1_7, V2, CRIO]);
    suite.add(an_unplanned_container_gets_the_same_spec, &[V1_7, V2]);
}

/// Every id is a prefix, as crictl's users type them.
fn a_pod_lives_and_dies(node: &mut Node) -> Result<()> {
    let shim = node.shim();
    let mut sandbox = shim.run_pod(&Pod::new("web"))?;
    sandbox.id.truncate(8);
    let app = Container::new("app").script(&format!("echo hello; {IDLE}"));
    let full_id = shim.create(&sandbox, &app)?;
    let id = &full_id[..8];
    shim.start(id)?;

    assert_eq!(shim.run(&["ps", "--quiet"])?, full_id);
    assert_eq!(shim.exec(id, "hostname")?, "web");
    assert_eq!(shim.run(&["exec", "--sync", id, "hostname"])?, "web");
    assert_mentions(&shim.exec(id, "ip address show eth0")?, &["10.88."]);
    wait::until("the log line", PATIENCE, || {
        ensure!(shim.run(&["logs", id])? == "hello");
        Ok(())
    })?;
    let stats = shim.json(&["stats", "--output=json", "--id", id])?;
    assert_eq!(stats["stats"][0]["attributes"]["id"], full_id);
    assert!(stats["stats"][0]["memory"]["workingSetBytes"].is_object());

    shim.run(&["stop", "--timeout=10", id])?;
    assert_eq!(shim.await_exit(id)?, 0);
    shim.run(&["rm", id])?;
    shim.run(&["stopp", &sandbox.id])?;
    shim.run(&["rmp", &sandbox.id])?;
    assert_eq!(node.direct().run(&["pods", "--quiet"])?, "");
    assert!(node.processes_of(&full_id)?.is_empty());
    Ok(())
}

fn answers_and_errors_are_the_runtimes(node: &mut Node) -> Result<()> {
    let (direct, shim) = (node.direct(), node.shim());
    let sandbox = direct.run_pod(&Pod::new("web"))?;
    let id = direct.launch_in(&sandbox, &Container::new("app"))?;
    for query in [
        &["version"][..],
        &["ps", "--output=json"],
        &["pods", "--output=json"],
        &["inspect", &id],
        &["inspectp", &sandbox.id],
        &["inspecti", BUSYBOX],
    ] {
        assert_eq!(shim.run(query)?, direct.run(query)?, "{query:?}");
    }
    // The rest of crictl's report has a timestamp.
    let status = |text: String| Some(text.rsplit_once("rpc error: ")?.1.to_owned());
    for mistake in [
        &["inspect", "0123456789"][..],
        &["start", "0123456789"],
        &["start", &id],
        &["update", "--cpuset-cpus=0", "0123456789"],
    ] {
        let expected = status(failure(direct.run(mistake)));
        assert!(expected.is_some(), "{mistake:?} did not reach the runtime");
        assert_eq!(status(failure(shim.run(mistake))), expected);
    }
    Ok(())
}

fn events_stream(node: &mut Node) -> Result<()> {
    let shim = node.shim();
    let watcher = shim.spawn(&["events"])?;
    // The subscription starts at a moment that crictl does not report.
    wait::until("a container's events", PATIENCE, || {
        let id = shim.launch(&Pod::new("web"), &Container::new("app"))?;
        wait::until("its start", Duration::from_secs(3), || {
            let seen = watcher.output();
            ensure!(
                seen.contains(&id) && seen.contains("CONTAINER_STARTED_EVENT"),
                "crictl printed {seen:?}"
            );
            Ok(())
        })
    })
}

fn an_unplanned_container_gets_the_same_spec(node: &mut Node) -> Result<()> {
    let (direct, shim) = (node.direct(), node.shim());
    let sandbox = shim.run_pod(&Pod::new("web"))?;
    let app = Container::new("app")
        .annotation("example.com/note", "kept")
        .resource("cpu_shares", 102)
        .mount(&node.path("cni"), "/data");
    let mut specs = Vec::new();
    for crictl in [&direct, &shim] {
        let id = crictl.create(&sandbox, &app)?;
        let info = direct.json(&["inspect", &id])?["info"].take();
        assert!(info["config"].is_object() && info["runtimeSpec"].is_object());
        let both = format!("{:#}\n{:#}", info["config"], info["runtimeSpec"]);
        specs.push(both.replace(&id, "ID"));
        crictl.run(&["rm", &id])?;
    }
    assert_eq!(specs[0], specs[1]);
    Ok(())
}
