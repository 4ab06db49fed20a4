//! A pod under the policy gets nothing of another pod's or namespace's volumes. The node's `/var/lib`
//! is its own, so k3s' directory there tries the default `host_paths`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use cri_shim_integration::host::fixtures::POOL_POLICY;
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::workspace;
use serde_json::{Value, json};

use super::host_paths::{bind, kubelets_dir};
use super::refusals::tenants;
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

const STORAGE: &str = "/var/lib/rancher/k3s/storage";
const ROWS: &str = "rows";

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(a_namespace_gets_only_its_own_volumes, &all);
    suite.add(a_running_pod_keeps_a_volume_with_an_unclear_name, &all);
    suite.add(the_manifest_tells_a_claim_from_a_host_path, &[V2]);
    suite.add(another_pods_files_are_refused, &all);
    suite.add(explain_audit_and_status_refuse_the_same, &[V2, CRIO]);
}

fn set_policy(node: &mut Node, more: &str) -> Result<()> {
    node.set_policy(&format!(
        "{POOL_POLICY}\nauto_namespaces = ['tenant-*']\n{more}"
    ))
}

/// A directory that is open to all, as provisioners and the kubelet make them, with the file `rows`.
fn volume(node: &Node, dir: PathBuf) -> Result<PathBuf> {
    node.enter(|| {
        fs::create_dir_all(&dir)?;
        fs::set_permissions(&dir, Permissions::from_mode(0o777))?;
        Ok(fs::write(dir.join(ROWS), ROWS)?)
    })?;
    Ok(dir)
}

fn provisioned(node: &Node, name: &str) -> Result<PathBuf> {
    volume(node, Path::new(STORAGE).join(name))
}

fn mounting(node: &Node, path: &Path, is_read_only: bool) -> Container {
    Container::new(&format!("app-{}", node.serial()))
        .mount(path, "/data")
        .mount_option("readonly", is_read_only)
}

fn assert_is_root_on(node: &Node, sandbox: &Sandbox, path: &Path) -> Result<()> {
    let shim = node.shim();
    let id = shim.launch_in(sandbox, &mounting(node, path, false))?;
    let script = "touch /data/rows && stat -c %u /data/rows";
    assert_eq!(shim.exec(&id, script)?, "0");
    Ok(())
}

#[track_caller]
fn assert_is_refused(node: &Node, sandbox: &Sandbox, path: &Path, reason: &str) {
    for is_read_only in [true, false] {
        let created = (node.shim()).create(sandbox, &mounting(node, path, is_read_only));
        assert_mentions(&failure(created), &["cri-shim: ", reason]);
    }
}

fn a_namespace_gets_only_its_own_volumes(node: &mut Node) -> Result<()> {
    // The packaged file spells the defaults out, and an upgrade keeps that file.
    set_policy(node, &format!("host_paths = ['{STORAGE}/*']"))?;
    let shim = node.shim();
    let own = provisioned(node, "pvc-1_tenant-a_db")?;
    let others = provisioned(node, "pvc-2_tenant-a-b_db")?;
    assert_is_root_on(node, &shim.run_pod(&Pod::new("plain"))?, &others)?;

    let sandbox = shim.run_pod(&tenants("web"))?;
    let sub_paths = kubelets_dir(node, &sandbox)?.join("volume-subpaths/v/app");
    assert_is_root_on(node, &sandbox, &own)?;
    assert_is_root_on(node, &sandbox, &bind(node, &own, sub_paths.join("0"))?)?;
    let other_disk = bind(node, STORAGE.as_ref(), node.path("disk/storage"))?;
    for path in [
        others.clone(),
        others.join(ROWS),
        bind(node, &others, sub_paths.join("1"))?,
        other_disk.join("pvc-2_tenant-a-b_db"),
        node.path("disk"),
        STORAGE.into(),
        "/var/lib".into(),
    ] {
        assert_is_refused(node, &sandbox, &path, "those of the namespace tenant-a");
    }
    Ok(())
}

fn a_running_pod_keeps_a_volume_with_an_unclear_name(node: &mut Node) -> Result<()> {
    let (kept, other) = (provisioned(node, "pvc-1")?, provisioned(node, "pvc-2")?);
    set_policy(node, &format!("host_paths = [{kept:?}]"))?;
    let sandbox = node.shim().run_pod(&tenants("old"))?;
    assert_is_root_on(node, &sandbox, &kept)?;

    set_policy(node, "")?;
    assert_is_root_on(node, &sandbox, &kept)?;
    assert_is_refused(node, &sandbox, &other, "[pods] kubeconfig");
    let new = node.shim().run_pod(&tenants("new"))?;
    assert_is_refused(node, &new, &kept, "[pods] kubeconfig");
    let refused = report(node, &["status"])?["pods_that_would_be_refused"].to_string();
    assert_mentions(&refused, &["tenant-a/old", "[pods] kubeconfig"]);
    Ok(())
}

/// Answers every list of pods with this one, and leaves watches open. Returns the section that
/// makes the shim ask.
fn serve_pod(node: &Node, pod: &Value) -> Result<String> {
    let server = node.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    let url = format!("http://{}", server.local_addr()?);
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    let file = node.path("kubeconfig");
    fs::write(&file, kubeconfig.to_string())?;
    let list = json!({"metadata": {"resourceVersion": "1"}, "items": [pod]});
    thread::spawn(move || {
        let mut watches = Vec::new();
        for mut stream in server.incoming().flatten() {
            let head = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = head.take_while(|line| !line.is_empty()).collect();
            let _ = write!(stream, "HTTP/1.1 200 OK\r\n\r\n");
            if head.contains("watch=true") {
                watches.push(stream);
            } else {
                let _ = write!(stream, "{list}");
            }
        }
    });
    Ok(format!("[pods]\nkubeconfig = {file:?}"))
}

fn the_manifest_tells_a_claim_from_a_host_path(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let dir = provisioned(node, "pvc-1")?;
    let sandbox = node.shim().run_pod(&tenants("web"))?;
    let pod_dir = kubelets_dir(node, &sandbox)?;
    let uid = pod_dir.file_name().context("no UID")?.to_string_lossy();
    let container =
        |name| json!({"name": name, "volumeMounts": [{"name": name, "mountPath": "/data"}]});
    let pod = json!({"metadata": {"uid": uid}, "spec": {
        "containers": [container("claimed"), container("inline")],
        "volumes": [
            {"name": "claimed", "persistentVolumeClaim": {"claimName": "db"}},
            {"name": "inline", "hostPath": {"path": dir}},
        ],
    }});
    let watch = serve_pod(node, &pod)?;
    set_policy(node, &watch)?;
    node.await_log("watching pods", 1)?;

    let shim = node.shim();
    let id = shim.launch_in(&sandbox, &Container::new("claimed").mount(&dir, "/data"))?;
    assert_eq!(shim.exec(&id, "stat -c %u /data/rows")?, "0");
    let refusal = failure(shim.create(&sandbox, &Container::new("inline").mount(&dir, "/data")));
    assert_mentions(&refusal, &["cri-shim: ", "use a claim"]);
    let status = report(node, &["status"])?;
    assert_eq!(status["pods_that_would_be_refused"], json!([]));
    Ok(())
}

fn another_pods_files_are_refused(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let shim = node.shim();
    let plain = shim.run_pod(&Pod::new("plain"))?;
    let volumes = kubelets_dir(node, &plain)?.join("volumes");
    let secret = volume(node, volumes.join("kubernetes.io~secret/token"))?;
    let local = volume(node, node.path("disks/local"))?;
    bind(node, &local, volumes.join("kubernetes.io~local-volume/pv"))?;
    // Runtimes and CSI drivers keep pods' files below such a directory.
    let staged = volume(node, node.path("closed/globalmount"))?;
    fs::set_permissions(node.path("closed"), Permissions::from_mode(0o750))?;

    let sandbox = shim.run_pod(&tenants("web"))?;
    let sub_paths = kubelets_dir(node, &sandbox)?.join("volume-subpaths/v/app");
    let (pods, closed) = ("another pod's files", "closed is closed to other users");
    for (path, reason) in [
        (secret.clone(), pods),
        (bind(node, &secret, sub_paths.join("0"))?, pods),
        (local, pods),
        (staged.clone(), closed),
        (bind(node, &staged, sub_paths.join("1"))?, closed),
    ] {
        let id = shim.launch_in(&plain, &mounting(node, &path, true))?;
        assert_eq!(shim.exec(&id, "cat /data/rows")?, ROWS);
        assert_is_refused(node, &sandbox, &path, reason);
    }
    assert_is_refused(node, &sandbox, &node.path("disks"), pods);
    let public = volume(node, node.path("public"))?;
    for path in [bind(node, &public, sub_paths.join("2"))?, public] {
        let id = shim.launch_in(&sandbox, &mounting(node, &path, true))?;
        assert_eq!(shim.exec(&id, "cat /data/rows")?, ROWS);
    }
    Ok(())
}

fn explain_audit_and_status_refuse_the_same(node: &mut Node) -> Result<()> {
    let others = provisioned(node, "pvc-2_tenant-b_db")?;
    let app = Container::new("app")
        .mount(&others, "/data")
        .mount_option("readonly", true);
    set_policy(node, "")?;
    let refusal = failure(node.shim().launch(&tenants("web"), &app));
    let reason = format!(
        "its volume /data would give it the node's {}, and so volumes below {STORAGE} that are not \
         known to be those of the namespace tenant-a",
        others.display()
    );
    assert_mentions(&refusal, &[&reason]);

    set_policy(node, "mode = 'audit'")?;
    assert_omits(&node.shim_log(), "audit: would refuse");
    node.shim().launch(&tenants("audited"), &app)?;
    node.await_log("audit: would refuse", 1)?;
    let log = node.shim_log();
    let audit = log
        .lines()
        .find(|line| line.contains("audit: would refuse"));
    assert_mentions(audit.unwrap_or_default(), &[&reason]);
    let refused = report(node, &["status"])?["pods_that_would_be_refused"].to_string();
    assert_mentions(&refused, &["tenant-a/audited", &reason]);

    let mount = json!({"name": "v", "mountPath": "/data", "readOnly": true});
    let manifest = json!({
        "kind": "Pod",
        "metadata": {"name": "web", "namespace": "tenant-a"},
        "spec": {
            "containers": [{"name": "app", "volumeMounts": [mount]}],
            "volumes": [{"name": "v", "hostPath": {"path": others}}],
        },
    });
    fs::write(node.path("pod.json"), manifest.to_string())?;
    let program = workspace::product("cri-shim")?.display().to_string();
    let script = "\"$0\" explain --config=shim.toml -f pod.json; echo exit $?";
    let explained = node.run("sh".as_ref(), &["-c", script, &program])?;
    assert_mentions(&explained, &[&reason, "exit 3"]);
    Ok(())
}
