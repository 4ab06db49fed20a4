//! A pull in flight shows how far it has come, from the runtime's own counts.

use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::{Node, REGISTRY, Service};
use cri_shim_integration::registry::layered::{PREFIX, size};
use cri_shim_integration::spec::Pod;
use cri_shim_integration::{tools, wait, workspace};
use serde_json::{Value, json};

use crate::insight::report;
use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions};

const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn register(suite: &mut Suite) {
    suite.add(shared_and_present_layers_count_once, &[V1_6, V1_7, V2]);
    suite.add(a_slow_pull_has_a_rate_and_a_stalled_one_is_shown, &[V2]);
    suite.add(a_snapshotters_own_download_cannot_stall, &[V1_7, V2]);
    suite.add(without_counts_the_bytes_are_null, &[CRIO]);
    suite.add(fifty_pulls_leave_no_entry, &[V1_7, V2, CRIO]);
}

fn image(layers: &str) -> String {
    format!("{REGISTRY}/{PREFIX}{layers}:1")
}

fn start(node: &Node, layers: &str) -> Result<Service> {
    node.shim()
        .spawn(&["pull", "--pull-timeout=10m", &image(layers)])
}

fn in_progress(node: &Node) -> Result<Vec<Value>> {
    report(node, &["status"])?["pulls"]["in_progress"]
        .as_array()
        .cloned()
        .context("no list")
}

/// The pull's entry, once it has these fields.
fn entry(node: &Node, layers: &str, wanted: &Value) -> Result<Value> {
    wait::until(layers, PATIENCE, || {
        let found = in_progress(node)?
            .into_iter()
            .find(|pull| pull["image"] == image(layers))
            .context("it is not listed")?;
        ensure!(
            wanted
                .as_object()
                .into_iter()
                .flatten()
                .all(|(key, value)| found.get(key) == Some(value)),
            "{found}"
        );
        Ok(found)
    })
}

fn metrics(node: &Node) -> Result<String> {
    node.run(
        &tools::busybox()?,
        &["wget", "-qO-", "http://127.0.0.1:9746/metrics"],
    )
}

fn shared_and_present_layers_count_once(node: &mut Node) -> Result<()> {
    node.shim().run(&["pull", &image("a3")])?;
    // As with discard_unpacked_layers, only the snapshot is left.
    let blobs = node.ctr(&["content", "list"])?;
    let blob = blobs
        .lines()
        .find(|line| line.contains("3.146MB"))
        .context("no such blob")?;
    node.ctr(&[
        "content",
        "delete",
        blob.split_whitespace().next().unwrap_or_default(),
    ])?;

    let _first = start(node, "a3-b1-c4stall")?;
    entry(
        node,
        "a3-b1-c4stall",
        &json!({"phase": "downloading", "bytes_done": size(3 + 1 + 2), "bytes_total": size(8)}),
    )?;
    let _second = start(node, "d2-c4stall")?;
    entry(
        node,
        "d2-c4stall",
        &json!({"bytes_done": size(2 + 2), "bytes_total": size(6), "stalled": false}),
    )?;

    let watch = format!(
        "{} status --watch --config=shim.toml",
        workspace::product("cri-shim")?.display()
    );
    let on_a_terminal = format!("timeout 2 script -qec '{watch}' /dev/null; true");
    let drawn = node.run(&tools::busybox()?, &["sh", "-c", &on_a_terminal])?;
    assert_mentions(
        &drawn,
        &[
            "[####################..........] downloading after ",
            "4Mi of 6Mi",
        ],
    );
    Ok(())
}

fn a_slow_pull_has_a_rate_and_a_stalled_one_is_shown(node: &mut Node) -> Result<()> {
    node.set_policy("metrics_address = '127.0.0.1:9746'")?;
    fs::write(
        node.path("pod.json"),
        Pod::new("web").json("uid", "/", &node.path("")).to_string(),
    )?;
    let pod = format!("--pod-config={}", node.path("pod.json").display());
    let stalled = node
        .shim()
        .spawn(&["pull", "--pull-timeout=10m", &pod, &image("e2stall")])?;
    let _slow = start(node, "f20slow")?;
    wait::until("a rate", PATIENCE, || {
        let slow = entry(node, "f20slow", &json!({"phase": "downloading"}))?;
        ensure!(
            slow["bytes_per_second"].as_u64() > Some(0)
                && slow["bytes_done"].as_u64() < Some(size(20)),
            "{slow}"
        );
        Ok(())
    })?;

    let shown = entry(
        node,
        "e2stall",
        &json!({"pod": "default/web", "stalled": true, "bytes_done": size(1), "bytes_per_second": 0}),
    )?;
    assert!(shown["seconds"].as_u64() >= Some(60));
    let scraped = metrics(node)?;
    assert_mentions(
        &scraped,
        &[
            "cri_shim_pulls_stalled 1\n",
            r#"cri_shim_pull_duration_seconds_count{result="succeeded"} 1"#,
            "cri_shim_pull_bytes_total 2097",
        ],
    );
    assert_eq!(stalled.output(), "", "the shim ends no pull");
    drop(stalled);
    node.await_log("a pull ended early", 1)?;
    let log = node.shim_log();
    assert_mentions(
        log.lines()
            .find(|line| line.contains("ended early"))
            .unwrap_or_default(),
        &["cancelled", "stalled after ", "1Mi of 2Mi"],
    );
    assert_mentions(&metrics(node)?, &["cri_shim_pulls_stalled 0\n"]);
    Ok(())
}

/// SOCI and its like download a layer while containerd waits for them to prepare its snapshot.
fn a_snapshotters_own_download_cannot_stall(node: &mut Node) -> Result<()> {
    let socket = node.path("snapshotter.sock");
    let listener = UnixListener::bind(&socket)?;
    // It completes HTTP/2's handshake with an empty SETTINGS frame, and then answers no call.
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(b"\0\0\0\x04\0\0\0\0\0");
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
    });
    let settings = format!(
        "[plugins.'io.containerd.grpc.v1.cri'.containerd]\nsnapshotter = 'busy'\n\
         disable_snapshot_annotations = false\n\
         [proxy_plugins.busy]\ntype = 'snapshot'\naddress = {socket:?}\n"
    );
    fs::write(node.path("runtime/cri.toml"), settings)?;
    node.restart_runtime()?;

    let _pull = start(node, "m2")?;
    let wanted = json!({"phase": "waiting", "bytes_done": 0, "bytes_total": size(2)});
    entry(node, "m2", &wanted).map(drop)
}

fn without_counts_the_bytes_are_null(node: &mut Node) -> Result<()> {
    let _pull = start(node, "g2stall")?;
    let unknown =
        json!({"phase": null, "bytes_done": null, "bytes_total": null, "bytes_per_second": null});
    wait::until("a few looks", PATIENCE, || {
        (entry(node, "g2stall", &unknown)?["seconds"].as_u64() > Some(2))
            .then_some(())
            .context("too soon")
    })
}

fn fifty_pulls_leave_no_entry(node: &mut Node) -> Result<()> {
    let name = |index: u8, kind: &str| {
        format!(
            "{}{}1{kind}",
            char::from(b'h' + index / 10),
            char::from(b'a' + index % 10)
        )
    };
    let cancelled = (0..25)
        .map(|index| start(node, &name(index, "stall")))
        .collect::<Result<Vec<_>>>()?;
    let count_is = |count: usize| {
        wait::until("the list", PATIENCE, || {
            (in_progress(node)?.len() == count)
                .then_some(())
                .context("another count")
        })
    };
    count_is(25)?;
    let finishing = (25..50)
        .map(|index| start(node, &name(index, "slow")))
        .collect::<Result<Vec<_>>>()?;
    drop(cancelled);
    for pull in &finishing {
        wait::until("a pull's end", PATIENCE, || {
            pull.output()
                .contains("is up to date")
                .then_some(())
                .with_context(|| pull.output())
        })?;
    }
    count_is(0)
}
