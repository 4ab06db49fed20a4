//! The time and memory of `cluster status` on more pods than a control plane can hold here.
//!
//! A small server makes the list of pods up, and asks the real API server for all else.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cri_shim_integration::cluster::{Cluster, node_name};
use cri_shim_integration::workspace;
use serde_json::{Value, json};

pub(super) fn measure(cluster: &Cluster, pods: u32) -> Result<()> {
    println!("\n`cluster status`, where every pod is covered and half are host root:");
    for count in [pods / 10, pods] {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let kubeconfig = cluster.file(json!({
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        }))?;
        let output = cluster.file("")?;
        let mut status = Command::new(workspace::product("cri-shim")?);
        status.args([
            "cluster",
            "status",
            "--output=json",
            "--kubeconfig",
            &kubeconfig,
        ]);
        let began = Instant::now();
        let mut status = status.stdout(fs::File::create(&output)?).spawn()?;
        let mut peak = String::new();
        while status.try_wait()?.is_none() {
            match listener.accept() {
                Ok((stream, _)) => answer(cluster, stream, count)?,
                Err(_) => sleep(Duration::from_millis(1)),
            }
            let memory = fs::read_to_string(format!("/proc/{}/status", status.id()))?;
            let line = memory.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            peak = line.map_or(peak, |size| size.trim().into());
        }
        let seconds = began.elapsed().as_secs_f64();
        let report: Value = fs::read_to_string(output)?.parse()?;
        let summary = &report["summary"];
        ensure!(
            summary["covered"] == count && summary["host_root"] == count / 2,
            "{summary}"
        );
        println!("{count:8} pods {seconds:8.1} s, at most {peak} resident");
    }
    Ok(())
}

fn answer(cluster: &Cluster, mut stream: TcpStream, pods: u32) -> Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let target = head
        .first()
        .and_then(|line| line.split(' ').nth(1))
        .context("it is no request")?;
    let body = match target.strip_prefix("/api/v1/pods?") {
        Some(query) => page(query, pods)?,
        None => cluster.kubectl(&["get", "--raw", target])?,
    };
    Ok(stream
        .write_all(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}").as_bytes())?)
}

fn page(query: &str, pods: u32) -> Result<String> {
    let number = |key: &str| {
        query
            .split('&')
            .find_map(|pair| pair.strip_prefix(key)?.parse::<u32>().ok())
    };
    let first = number("continue=").unwrap_or(0);
    let end = pods.min(first + number("limit=").context("the list has no limit")?);
    let templates = ["True", "False"].map(|status| pod(status).to_string());
    let items = (first..end).zip(templates.iter().cycle());
    let items =
        Vec::from_iter(items.map(|(number, pod)| pod.replacen("NUMBER", &number.to_string(), 1)));
    let metadata = json!({"continue": (end < pods).then(|| end.to_string())});
    Ok(format!(
        r#"{{"metadata":{metadata},"items":[{}]}}"#,
        items.join(",")
    ))
}

/// It takes about 5 kB, as a Deployment's pod does.
fn pod(isolated: &str) -> Value {
    let variables = Vec::from_iter(
        (0..60).map(|number| json!({"name": format!("SETTING_{number}"), "value": "x".repeat(40)})),
    );
    let app = json!({
        "name": "app",
        "image": "app",
        "env": variables,
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
        "volumeMounts": [{"name": "token", "mountPath": "/token"}, {"name": "data", "mountPath": "/data"}],
    });
    json!({
        "metadata": {"name": "web-NUMBER", "namespace": "shop", "uid": "1"},
        "spec": {
            "nodeName": node_name(0),
            "containers": [app],
            "volumes": [{"name": "token", "projected": {}}, {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        },
        "status": {
            "phase": "Running",
            "conditions": [{"type": "cri-shim/Isolated", "status": isolated}],
            "containerStatuses": [{"name": "app", "state": {"running": {}}}],
        },
    })
}
