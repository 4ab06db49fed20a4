//! A real kubelet whose runtime endpoint is the shim, driven through the API server.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, Guest, Handler, Limits, PATIENCE, SHIM_SOCKET, Via};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::limits::{self, MIB, UNRESERVED_CPUS};
use crate::settings;

/// `[userns] pool` in the guest's `config.toml`.
pub(crate) const POOL: std::ops::Range<u64> = 1 << 20..8 << 20;

/// A cluster starts only with a Ready node. This adds what that node's kubelet talks to.
pub(crate) fn is_ready_on_the_shim(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let version = guest.crictl(Via::Direct, &["version"])?;
    cluster.wait_for_node(|node| {
        let runtime = node["status"]["nodeInfo"]["containerRuntimeVersion"].as_str();
        let release = runtime.and_then(|runtime| runtime.strip_prefix("containerd://"));
        Cluster::is_ready(node) && release.is_some_and(|release| version.contains(release))
    })?;
    let settings = cluster.kubectl(&["get", "--raw", "/api/v1/nodes/guest/proxy/configz"])?;
    let endpoint = &settings.parse::<Value>()?["kubeletconfig"]["containerRuntimeEndpoint"];
    ensure!(
        *endpoint == format!("unix://{SHIM_SOCKET}"),
        "it uses {endpoint}"
    );
    Ok(())
}

pub(crate) fn pod_lifecycle(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let name = format!("lifecycle-{}", handler.name());
    let mut pod = Cluster::pod(&name, handler);
    let app = &mut pod["spec"]["containers"][0];
    let script = format!(
        "echo hello from $(hostname); {}",
        cri_shim_integration::image::IDLE
    );
    app["command"] = json!(["sh", "-c", script]);
    app["imagePullPolicy"] = "Always".into();
    app["resources"] = json!({"requests": {"memory": "256Mi"}, "limits": {"memory": "512Mi"}});
    let pid = run(guest, cluster, &name, &pod)?;

    let hostname = cluster.kubectl(&["exec", &name, "--", "hostname"])?;
    ensure!(hostname == name, "exec printed {hostname:?}");
    wait::until("the pod's log", PATIENCE, || {
        let log = cluster.kubectl(&["logs", &name])?;
        ensure!(log == format!("hello from {name}"), "it is {log:?}");
        Ok(())
    })?;

    // The swap limit is the kubelet's own, which also proves the formula of the other checks.
    // Only the shim knows of the reserved CPUs.
    let swap = limits::limited_swap(guest, 256 * MIB)?;
    let wanted = limits::limits(512 * MIB, swap, UNRESERVED_CPUS);
    limits::expect("a kubelet's pod", &Limits::of(guest, pid)?, &wanted)?;

    cluster.delete_pod(&name)?;
    let gone = guest.run(&["test", "!", "-e", &format!("/proc/{pid}")]);
    gone.map(drop).context("the deleted pod's process remains")
}

pub(crate) fn user_namespace(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let secret = format!("secret-{}", handler.name());
    cluster.create(&json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret},
        "stringData": {"key": "for root alone"},
    }))?;
    // Returns the first host id and the length of the range that the pod runs in.
    let id_range = |name: &str, annotations: Value| -> Result<(u64, u64)> {
        let name = format!("{name}-{}", handler.name());
        let mut pod = Cluster::pod(&name, handler);
        pod["metadata"]["annotations"] = annotations;
        pod["spec"]["volumes"] =
            json!([{"name": "secret", "secret": {"secretName": secret, "defaultMode": 0o400}}]);
        pod["spec"]["containers"][0]["volumeMounts"] =
            json!([{"name": "secret", "mountPath": "/secret"}]);
        let pid = run(guest, cluster, &name, &pod)?;

        let read = "stat -L -c '%a %u' /secret/key && cat /secret/key";
        let seen = cluster.kubectl(&["exec", &name, "--", "sh", "-c", read])?;
        ensure!(seen == "400 0\nfor root alone", "{name} sees {seen:?}");

        let map = guest.read(&format!("/proc/{pid}/uid_map"))?;
        let owner = guest.run(&["stat", "--format=%u", &format!("/proc/{pid}")])?;
        cluster.delete_pod(&name)?;
        match map.split_whitespace().collect::<Vec<_>>()[..] {
            ["0", first, length] if first == owner => Ok((first.parse()?, length.parse()?)),
            _ => anyhow::bail!("{name} runs as {owner}, with the uid_map {map:?}"),
        }
    };

    let (first, _) = id_range("ordinary", json!({}))?;
    ensure!(first == 0, "a pod that asks for nothing runs as {first}");
    let (first, length) = id_range("isolated", json!({"cri-shim/userns": "auto"}))?;
    ensure!(
        POOL.contains(&first) && length == 65536,
        "the pod has {length} ids from {first}, but the pool is {POOL:?}"
    );
    Ok(())
}

pub(crate) fn registry_unavailable(
    guest: &Guest,
    cluster: &Cluster,
    handler: Handler,
) -> Result<()> {
    // Nothing listens there, on the guest's own loopback.
    let image = "127.0.0.1:1/app:1";
    let direct = guest.crictl(Via::Direct, &["pull", image]).err();
    let direct = direct.context("the pull should fail")?.to_string();
    ensure!(
        direct.contains("connection refused") && !direct.contains("RegistryUnavailable"),
        "without the shim: {direct}"
    );

    let name = format!("unpullable-{}", handler.name());
    let mut pod = Cluster::pod(&name, handler);
    pod["spec"]["containers"][0]["image"] = image.into();
    cluster.create(&pod)?;
    let waits_with = |reason: &str| -> Result<String> {
        let waiting =
            |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["waiting"].clone();
        let pod = cluster.wait_for(&format!("pod/{name}"), |pod| {
            [reason, "ErrImagePull"]
                .iter()
                .any(|r| waiting(pod)["reason"] == *r)
        })?;
        let waiting = waiting(&pod);
        ensure!(waiting["reason"] == reason, "the pod waits with {waiting}");
        Ok(waiting["message"].as_str().unwrap_or_default().to_owned())
    };
    let failure = waits_with("RegistryUnavailable")?;
    ensure!(failure.contains("refused"), "the message is {failure:?}");
    let back_off = waits_with("ImagePullBackOff")?;
    ensure!(
        back_off.contains("RegistryUnavailable") && back_off.contains("refused"),
        "the message in back-off is {back_off:?}"
    );
    cluster.delete_pod(&name)
}

pub(crate) fn a_stalled_pull_gives_events(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let with_api =
        |config: &str| format!("{config}\n[pods]\nkubeconfig = '/etc/kubernetes/kubeconfig'");
    settings::SHIM.while_changed(guest, with_api, || {
        let mut pod = Cluster::pod("stalled", Handler::Plain);
        pod["spec"]["containers"][0]["image"] = "registry.test/layers/a2stall:1".into();
        cluster.create(&pod)?;
        for reason in ["PullProgress", "PullStalled"] {
            let messages = cluster.await_events("default", "stalled", reason)?;
            ensure!(
                messages.len() <= 2 && messages[0].contains("1Mi of 2Mi"),
                "{messages:?}"
            );
        }
        cluster
            .kubectl(&["delete", "pod", "--wait=false", "stalled"])
            .map(drop)
    })?;
    // The shim's restart has ended the pull, which held up all others.
    cluster
        .kubectl(&["delete", "pod", "--ignore-not-found", "stalled"])
        .map(drop)
}

/// Creates the pod and returns the main process of its container.
pub(crate) fn run(guest: &Guest, cluster: &Cluster, name: &str, pod: &Value) -> Result<u64> {
    cluster.create(pod)?;
    let pod = cluster.wait_for(&format!("pod/{name}"), Cluster::is_ready)?;
    let id = pod["status"]["containerStatuses"][0]["containerID"].as_str();
    let id = id.and_then(|id| id.strip_prefix("containerd://"));
    guest.pid_of(id.context("the pod's status has no container id")?)
}
