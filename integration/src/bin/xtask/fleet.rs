//! `cargo xtask fleet`: how long the chart takes on many nodes, and what it asks of the API server.

mod many_pods;

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use cri_shim_integration::cluster::{self, Cluster, GOOD_IMAGES, NodeSetup};
use cri_shim_integration::process::Run;
use cri_shim_integration::wait;
use cri_shim_integration::workspace::{self, BIN_DIR_VARIABLE};
use serde_json::{Value, json};

use crate::{package, root};

const RELEASE: &str = "cri-shim";
const PATIENCE: Duration = Duration::from_secs(1800);
const IDLE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 100)]
    nodes: u16,
    /// `cluster status` is run on this many, and on a tenth of them
    #[arg(long, default_value_t = 150_000)]
    pods: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if env::var_os(BIN_DIR_VARIABLE).is_none() {
        let mut again = Command::new(workspace::this_program());
        again.env(BIN_DIR_VARIABLE, package::build_shipped()?);
        return again.args(env::args_os().skip(1)).run();
    }
    root::after(cluster::provision, || measure(options))
}

fn measure(options: &Options) -> Result<()> {
    let count = usize::from(options.nodes);
    let mut cluster = Cluster::start(count)?;
    cluster.add_nodes(vec![NodeSetup::default(); count])?;
    let cluster = &cluster;
    let [first, next] = GOOD_IMAGES;
    let mut values = json!({
        "image": {"tag": first},
        "rollout": {"canarySeconds": 30},
        "config": {"userns": {"auto_namespaces": ["tenant-*"]}},
    });
    println!(
        "{count} nodes. Requests are those of the chart's pods and of the shim, for each node.\n"
    );
    println!(
        "{:32} {:>8} {:>8} {:>8} {:>8}",
        "", "seconds", "reads", "writes", "watches"
    );
    let roll_out = |values: &Value| {
        cluster.release(RELEASE, values)?;
        wait::until("every node to be ready", PATIENCE, || {
            let status = cluster.status()?;
            let nodes = status["nodes"].as_array().into_iter().flatten();
            let ready = nodes.filter(|node| node["state"] == "ready").count();
            ensure!(ready == count, "{ready} are");
            Ok(())
        })
    };
    let step = |name: &str, work: &dyn Fn() -> Result<()>| time(cluster, options.nodes, name, work);

    step("First install", &|| roll_out(&values))?;
    step("A new labelled namespace", &|| {
        let metadata = json!({"name": "shop", "labels": {"cri-shim/userns": "enforce"}});
        cluster.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))?;
        let mut nodes = cluster.nodes();
        nodes
            .try_for_each(|node| node.await_text("/var/lib/cri-shim/namespace-labels.json", "shop"))
    })?;
    for (name, mode) in [
        ("From audit to enforce", "enforce"),
        ("Back to audit", "audit"),
    ] {
        values["mode"] = mode.into();
        step(name, &|| roll_out(&values))?;
    }
    values["image"]["tag"] = next.into();
    step("An upgrade", &|| roll_out(&values))?;
    step("Idle", &|| {
        std::thread::sleep(IDLE);
        Ok(())
    })?;
    many_pods::measure(cluster, options.pods)
}

fn time(cluster: &Cluster, nodes: u16, name: &str, work: &dyn Fn() -> Result<()>) -> Result<()> {
    let earlier = cluster.requests()?.len();
    let began = Instant::now();
    work()?;
    let seconds = began.elapsed().as_secs_f64();
    let requests = cluster.requests()?.split_off(earlier);
    let for_each_node = |verbs: &[&str]| {
        let matching = requests
            .iter()
            .filter(|request| verbs.iter().any(|verb| request["verb"] == *verb));
        matching.fold(0.0, |sum, _| sum + 1.0) / f64::from(nodes)
    };
    let [reads, writes, watches] =
        [&["get", "list"][..], &["create", "patch"], &["watch"]].map(for_each_node);
    println!("{name:32} {seconds:8.1} {reads:8.2} {writes:8.2} {watches:8.2}");
    Ok(())
}
