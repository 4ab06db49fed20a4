//! What a pod under the policy mounts read-only, it cannot write to.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, SECRET};
use cri_shim_integration::spec::{Container, Pod};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use super::AGENTS;
use super::refusals::tenants;
use super::volumes::mount_new;
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

/// `MountPropagation`, `NamespaceMode` and `SecurityProfile` values.
const HOST_TO_CONTAINER: u8 = 1;
const POD: u8 = 0;
const UNCONFINED: u8 = 1;

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(filesystems_below_a_host_path_are_read_only_too, &wrapped);
    suite.add(filesystems_below_a_host_path_are_read_only_too, &[V2, CRIO]);
    suite.add(sys_admin_makes_nothing_writable, &wrapped);
    suite.add(
        sys_admin_makes_nothing_writable,
        &[V2.with_wrapper().with_crun()],
    );
    suite.add(a_locked_volume_works_as_before, &wrapped);
    suite.add(sys_admin_is_refused_without_the_wrapper, &[V2, CRIO]);
}

/// Returns the directory whose entries are allowed.
fn set_policy(node: &mut Node) -> Result<PathBuf> {
    let glob = node.path("allowed/*");
    node.set_policy(&format!(
        "{POOL_POLICY}\nauto_namespaces = ['tenant-*']\nhost_paths = [{glob:?}]"
    ))?;
    open_dir(node.path("allowed"))
}

pub(super) fn open_dir(dir: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&dir)?;
    fs::set_permissions(&dir, Permissions::from_mode(0o777))?;
    Ok(dir)
}

fn admin(name: &str) -> Container {
    let capabilities = json!({"add_capabilities": ["SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE"]});
    Container::new(name)
        .security("capabilities", capabilities)
        .security("apparmor", json!({"profile_type": UNCONFINED}))
}

fn filesystems_below_a_host_path_are_read_only_too(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let dir = open_dir(node.path("nodes"))?;
    mount_new(node, dir.join("a disk"), "tmpfs", "mode=777")?;
    let app = Container::new("app")
        .mount(&dir, "/data")
        .mount_option("readonly", true);
    let (shim, write) = (node.shim(), "touch '/data/a disk/new'");
    shim.exec(&shim.launch(&Pod::new("plain"), &app)?, write)?;

    let sandbox = shim.run_pod(&tenants("web"))?;
    let following = app.clone().mount_option("propagation", HOST_TO_CONTAINER);
    let id = shim.launch_in(&sandbox, &app)?;
    assert_eq!(shim.exec(&id, "ls '/data/a disk'")?, "new");
    let write = "touch '/data/a disk/other'";
    assert_mentions(&failure(shim.exec(&id, write)), &["Read-only"]);
    let refusal = failure(shim.create(&sandbox, &following));
    assert_mentions(&refusal, &["cri-shim: ", "mountPropagation"]);
    Ok(())
}

fn sys_admin_makes_nothing_writable(node: &mut Node) -> Result<()> {
    let allowed = set_policy(node)?;
    let mapped = open_dir(allowed.join("mapped"))?;
    // The kernel cannot id-map ramfs, so it comes through a FUSE layer.
    let layered = mount_new(node, allowed.join("layered"), "ramfs", "mode=777")?;
    let nodes = open_dir(node.path("nodes"))?;
    mount_new(node, nodes.join("disk"), "tmpfs", "mode=777")?;
    let with_volumes = |container: Container, kubelets_ids: Option<u32>| {
        let container = match kubelets_ids {
            Some(first) => container.user_namespace_with_volume(first, &mapped),
            None => container.mount(&mapped, "/data"),
        };
        (container.mount_option("readonly", true))
            .mount(&layered, "/layered")
            .mount_option("readonly", true)
            .mount(&nodes, "/nodes")
            .mount_option("readonly", true)
    };
    let shim = node.shim();
    // Of these mounts, it prints those on which the container could make a file.
    let written = |id: &str, enter: &str| {
        let attempt = "mount -o remount,bind,rw $0; touch $0/new && rm $0/new && echo $0";
        let each = format!("{enter} sh -c '{attempt}' $dir 2>/dev/null");
        let dirs = "/data /layered /nodes /nodes/disk";
        shim.exec(id, &format!("for dir in {dirs}; do {each}; done; true"))
    };
    let all = "/data\n/layered\n/nodes\n/nodes/disk";
    let app = with_volumes(admin("app"), None);
    assert_eq!(written(&shim.launch(&Pod::new("plain"), &app)?, "")?, all);
    let id = shim.launch(&tenants("web"), &app)?;
    assert_eq!(written(&id, "")?, "");
    // It may still mount what is its own.
    shim.exec(&id, "mount -t tmpfs own /nodes && touch /nodes/new")?;

    let pod = tenants("kubelets").user_namespace(AGENTS);
    let id = shim.launch(&pod, &with_volumes(admin("app"), Some(AGENTS)))?;
    assert_eq!(written(&id, "")?, "");

    // A container without the capability has the volumes, and one with it enters that one's mounts.
    let options = json!({"pid": POD});
    let enter = "nsenter -m -t $(ls -d /proc/*/root/layered | head -n1 | cut -d/ -f3)";
    for (pod, expected) in [(Pod::new("plain"), all), (tenants("web"), "")] {
        let sandbox = shim.run_pod(&pod.security("namespace_options", options.clone()))?;
        let sharing = |app: Container| app.security("namespace_options", options.clone());
        shim.launch_in(
            &sandbox,
            &sharing(with_volumes(Container::new("app"), None)),
        )?;
        let id = shim.launch_in(&sandbox, &sharing(admin("admin")))?;
        shim.exec(&id, &format!("{enter} ls /layered"))?;
        assert_eq!(written(&id, enter)?, expected);
    }
    Ok(())
}

fn a_locked_volume_works_as_before(node: &mut Node) -> Result<()> {
    let volume = set_policy(node)?.join("volume");
    fs::rename(fixtures::volume(node)?, &volume)?;
    fs::create_dir(volume.join("nested"))?;
    let (none, share) = (None::<&str>, MsFlags::MS_SHARED);
    node.enter(|| {
        mount(Some(&volume), &volume, none, MsFlags::MS_BIND, none)?;
        Ok(mount(none, &volume, none, share, none)?)
    })?;
    mount_new(node, volume.join("disk"), "tmpfs", "mode=700")?;
    let file = node.path("allowed/file");
    fs::write(&file, "text")?;
    let app = Container::new("app")
        .mount(&volume, "/data")
        .mount_option("readonly", true)
        .mount_option("propagation", HOST_TO_CONTAINER)
        .mount(&open_dir(node.path("allowed/other"))?, "/data/nested")
        .mount(&volume, "/writable")
        .mount(&file, "/file")
        .mount_option("readonly", true)
        .mount(Path::new("/sys"), "/host/sys")
        .mount_option("readonly", true);
    let shim = node.shim();
    let id = shim.launch(&tenants("web"), &app)?;
    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
    assert_eq!(shim.exec(&id, "cat /file")?, "text");
    shim.exec(&id, "touch /data/nested/new /writable/new && ls /data/new")?;
    assert_mentions(&failure(shim.exec(&id, "rm /data/new")), &["Read-only"]);
    mount_new(node, volume.join("later"), "tmpfs", "mode=751")?;
    assert_eq!(shim.exec(&id, "stat -c %a /data/later")?, "751");
    // The node never has the wrapper's binds.
    assert_omits(&node.read("/proc/1/mountinfo")?, "cri-shim-read-only");
    assert_eq!(shim.exec(&id, "stat -c %u /data/disk")?, "0");
    // Nor does a runtime that reads the container's spec again miss them.
    node.restart_runtime()?;
    assert_eq!(node.shim().exec(&id, "cat /file")?, "text");
    Ok(())
}

fn sys_admin_is_refused_without_the_wrapper(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    shim.launch(&Pod::new("plain"), &admin("app"))?;
    let refusal = failure(shim.launch(&tenants("web"), &admin("app")));
    assert_mentions(&refusal, &["cri-shim: ", "SYS_ADMIN", "cri-shim-oci"]);

    node.direct().launch(&tenants("old"), &admin("app"))?;
    let refused = report(node, &["status"])?["pods_that_would_be_refused"].to_string();
    assert_mentions(&refused, &["tenant-a/old", "SYS_ADMIN"]);
    Ok(())
}
