//! Stateful pods in user namespaces, under a real kubelet.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, Guest, Handler, PATIENCE};
use cri_shim_integration::image::IDLE;
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::kubelet::{self, POOL};
use crate::settings;

/// The two lines of the guest's `/etc/subuid`. The first lies in the shim's pool.
const ANOTHER_USERS: Range<u64> = 1 << 20..(1 << 20) + 65_536;
const KUBELETS: Range<u64> = 1 << 24..(1 << 24) + 110 * 65_536;

/// Each volume's owners and contents. fsGroup makes the secret 0440.
const LOOK: &str = "touch /scratch/new && stat -L -c '%n %a %u:%g' /secret/key /scratch/new \
    && stat -L -c '%n %u' /config/key /sub-path /etc/hosts /dev/termination-log \
    && cat /secret/key /config/key /sub-path";
const SEEN: &str = "/secret/key 440 0:2000\n/scratch/new 644 0:2000\n/config/key 0\n/sub-path 0\n\
    /etc/hosts 0\n/dev/termination-log 0\nhidden\nplain\nplain";

/// Without the shim's word in Status, the kubelet refuses this pod on containerd 1.7.
pub(crate) fn host_users_false(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    cluster.wait_for_node(|node| {
        let feature = |handler: Handler| {
            let mut handlers = node["status"]["runtimeHandlers"].as_array()?.iter();
            let found = handlers.find(|found| found["name"] == handler.name())?;
            found["features"]["userNamespaces"].as_bool()
        };
        feature(handler) == Some(true) && feature(Handler::Plain) == Some(false)
    })?;
    let name = format!("own-users-{}", handler.name());
    let mut pod = Stateful::new(guest, cluster, &name, handler)?;
    pod.manifest["spec"]["hostUsers"] = false.into();

    let (root, _) = pod.live("touch /data/new")?;
    ensure!(KUBELETS.contains(&root), "its root is host uid {root}");
    pod.expect_owners(&["new"], "0")
}

pub(crate) fn policy_keeps_old_data(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let pod = Stateful::new(guest, cluster, "database", Handler::Plain)?;
    let (root, _) = pod.live("umask 077; echo rows > /data/old")?;
    ensure!(root == 0, "before the policy, its root is host uid {root}");

    let policy = |config: &str| config.replace("[userns]", "[userns]\nauto_namespaces = ['def*']");
    let second_life = || pod.live("touch /data/new; cat /data/old");
    let (root, rows) = settings::SHIM.while_changed(guest, policy, second_life)?;
    ensure!(
        POOL.contains(&root) && !ANOTHER_USERS.contains(&root),
        "under the policy, its root is host uid {root}"
    );
    ensure!(rows == "rows", "it reads {rows:?}");
    pod.expect_owners(&["old", "new"], "0\n0")
}

/// crun opens a mount's source in another way than runc, and runs only here.
pub(crate) fn policy_keeps_volumes_read_only(
    guest: &Guest,
    cluster: &Cluster,
    handler: Handler,
) -> Result<()> {
    let name = format!("admin-{}", handler.name());
    let mut pod = Stateful::new(guest, cluster, &name, handler)?;
    let spec = &mut pod.manifest["spec"];
    let volumes = spec["volumes"].as_array_mut().context("no volumes")?;
    volumes.push(json!({"name": "devices", "hostPath": {"path": "/dev"}}));
    let app = &mut spec["containers"][0];
    app["securityContext"] = json!({
        "capabilities": {"add": ["SYS_ADMIN"]},
        "appArmorProfile": {"type": "Unconfined"},
    });
    let mounts = app["volumeMounts"].as_array_mut().context("no mounts")?;
    mounts.push(json!({"name": "data", "mountPath": "/read-only", "readOnly": true}));
    mounts.push(json!({"name": "devices", "mountPath": "/devices"}));
    let script = "stat -c %u /devices/kmsg; head -c 3 /devices/zero | wc -c; \
        for path in /secret /sub-path /read-only; do \
        mount -o remount,bind,rw $path 2>/dev/null && echo $path; done; true";

    let (_, outside) = pod.live(script)?;
    ensure!(
        outside == "0\n3\n/secret\n/sub-path\n/read-only",
        "before the policy, it prints {outside:?}"
    );
    let keys = "[userns]\nauto_namespaces = ['def*']\nhost_paths = ['/dev']";
    let policy = |config: &str| config.replace("[userns]", keys);
    let (root, inside) = settings::SHIM.while_changed(guest, policy, || pod.live(script))?;
    ensure!(POOL.contains(&root), "its root is host uid {root}");
    ensure!(inside == "0\n3", "under the policy, it prints {inside:?}");
    Ok(())
}

/// A pod with a secret, a configMap, a subPath, an emptyDir, fsGroup and a local volume.
struct Stateful<'a> {
    guest: &'a Guest,
    cluster: &'a Cluster,
    name: &'a str,
    manifest: Value,
}

impl<'a> Stateful<'a> {
    fn new(
        guest: &'a Guest,
        cluster: &'a Cluster,
        name: &'a str,
        handler: Handler,
    ) -> Result<Self> {
        let create = |kind: &str, field: &str, value: Value| {
            cluster.create(
                &json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: value}),
            )
        };
        create("Secret", "stringData", json!({"key": "hidden\n"}))?;
        create("ConfigMap", "data", json!({"key": "plain\n"}))?;

        let path = format!("/srv/{name}");
        guest.run(&["mkdir", "-p", &path])?;
        let any_node = json!({"key": "kubernetes.io/os", "operator": "Exists"});
        cluster.bind_claim(name, json!({
            "local": {"path": path},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [any_node]}]}},
        }))?;

        let mut manifest = Cluster::pod(name, handler);
        let spec = &mut manifest["spec"];
        spec["securityContext"] = json!({"fsGroup": 2000});
        spec["volumes"] = json!([
            {"name": "secret", "secret": {"secretName": name, "defaultMode": 0o400}},
            {"name": "config", "configMap": {"name": name}},
            {"name": "scratch", "emptyDir": {}},
            {"name": "data", "persistentVolumeClaim": {"claimName": name}},
        ]);
        let app = &mut spec["containers"][0];
        app["command"] = json!(["sh", "-c", format!("echo reopened > /dev/stdout; {IDLE}")]);
        app["volumeMounts"] = json!([
            {"name": "secret", "mountPath": "/secret"},
            {"name": "config", "mountPath": "/config"},
            {"name": "config", "mountPath": "/sub-path", "subPath": "key"},
            {"name": "scratch", "mountPath": "/scratch"},
            {"name": "data", "mountPath": "/data"},
        ]);
        Ok(Self {
            guest,
            cluster,
            name,
            manifest,
        })
    }

    /// Runs the pod, checks its volumes and its log, runs `script` in it, and deletes it.
    /// Returns the host uid of its root, and what the script printed.
    fn live(&self, script: &str) -> Result<(u64, String)> {
        let (guest, cluster, name) = (self.guest, self.cluster, self.name);
        let pid = kubelet::run(guest, cluster, name, &self.manifest)?;
        let root = guest.run(&["stat", "--format=%u", &format!("/proc/{pid}")])?;
        let script = format!("{LOOK} && {script}");
        let output = cluster.kubectl(&["exec", name, "--", "sh", "-c", &script])?;
        let printed = output.strip_prefix(SEEN);
        let printed = printed.with_context(|| format!("{name} sees {output:?}"))?;
        let log = wait::until("the pod's log", PATIENCE, || {
            let log = cluster.kubectl(&["logs", name])?;
            ensure!(!log.is_empty(), "it is empty");
            Ok(log)
        })?;
        ensure!(log == "reopened", "its log is {log:?}");
        cluster.delete_pod(name)?;
        Ok((root.parse()?, printed.trim().to_owned()))
    }

    /// The uids that the host sees on files of the local volume.
    fn expect_owners(&self, files: &[&str], uids: &str) -> Result<()> {
        let directory = format!("--chdir=/srv/{}", self.name);
        let stat = ["env", &directory, "stat", "--format=%u"];
        let found = self.guest.run(&[&stat, files].concat())?;
        ensure!(found == uids, "on the host, {files:?} belong to {found:?}");
        Ok(())
    }
}
