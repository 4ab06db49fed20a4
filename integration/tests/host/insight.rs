//! `explain` and `status` against what a real container gets.

use std::fs;

use anyhow::{Context, Result};
use cri_shim_integration::host::fixtures::{self, HOOKED_DEVICE, POOL_START};
use cri_shim_integration::host::{BUSYBOX, Node};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::workspace;
use serde_json::Value;

use crate::userns::isolated_pod;
use crate::{Suite, V2, assert_mentions, assert_omits};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(explain_gives_the_live_plan, &[V2]);
    suite.add(status_sets_the_plan_beside_the_kernel, &[V2]);
}

pub(crate) fn report(node: &Node, args: &[&str]) -> Result<Value> {
    let args = [args, &["--config=shim.toml", "--output=json"]].concat();
    Ok(node.run(&workspace::product("cri-shim")?, &args)?.parse()?)
}

fn with_every_edit(node: &mut Node) -> Result<(Pod, Container)> {
    node.set_policy(&fixtures::pool_and_reserved_cpu()?)?;
    let app = Container::new("app")
        .cdi_device(HOOKED_DEVICE)
        .annotation("cri-shim/memory-request", "64Mi")
        .resource("memory_limit_in_bytes", 128 << 20);
    Ok((isolated_pod(), app))
}

fn explain_gives_the_live_plan(node: &mut Node) -> Result<()> {
    let (pod, app) = with_every_edit(node)?;
    let sandbox = node.shim().run_pod(&pod)?;
    node.shim().launch_in(&sandbox, &app)?;
    let live = report(node, &["status"])?["containers"][0]["plan"].take();
    for part in ["devices", "user_namespace", "swap", "cpus"] {
        assert!(live[part].is_object(), "no {part} in {live}");
    }

    node.kill_shim();
    fs::write(node.path("app.json"), app.json(BUSYBOX).to_string())?;
    let explained = report(node, &["explain", "-f", &sandbox.config, "app.json"])?;
    assert_eq!(explained["containers"][0]["plan"], live);
    Ok(())
}

fn status_sets_the_plan_beside_the_kernel(node: &mut Node) -> Result<()> {
    let (pod, app) = with_every_edit(node)?;
    let older = Pod::new("older").annotation("cri-shim/userns", "auto");
    node.direct().launch(&older, &Container::new("app"))?;
    let id = node.shim().launch(&pod, &app)?;
    let own = |status: &Value| {
        let mut all = status["containers"].as_array().into_iter().flatten();
        all.find(|container| container["id"] == *id)
            .cloned()
            .context("it is not listed")
    };

    let status = report(node, &["status"])?;
    assert_eq!(own(&status)?["kernel"]["cpus"], node.direct().cpus(&id)?);
    assert_eq!(
        own(&status)?["kernel"]["host_ids"],
        format!("{POOL_START}:65536")
    );
    let stale = status["pods_to_recreate"].to_string();
    assert_mentions(
        &stale,
        &[
            "default/older",
            "without the user namespace",
            "reserved CPUs",
        ],
    );
    assert_omits(&stale, "default/web");

    node.kill_shim();
    let reserved = fixtures::reserve_first_cpu()?.0.to_string();
    node.direct()
        .run(&["update", "--cpuset-cpus", &reserved, &id])?;
    node.kill_runtime();
    let status = report(node, &["status"])?;
    assert!(status["daemon"]["error"].is_string() && status["runtime"]["error"].is_string());
    assert_eq!(own(&status)?["kernel"]["cpus"], reserved);
    assert_mentions(&own(&status)?["findings"].to_string(), &["CPU"]);
    Ok(())
}
