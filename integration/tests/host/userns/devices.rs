//! Devices, and the files that come with them, work under the policy as they do without.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, SECRET};
use cri_shim_integration::spec::Container;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::{Value, json};

use super::id;
use super::stateful::{pod, same_as_without, set_policy};
use super::volumes::mount_new;
use crate::cdi_edits::asking_for;
use crate::{CRIO, Suite, V1_7, V2, V2_1, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    let [v1_7, v2, crio] = wrapped;
    let all = [v1_7, V2_1.with_wrapper(), v2, crio, V2_1, V2, CRIO];
    suite.add(a_drivers_closed_directory_can_be_read, &all);
    suite.add(a_driver_on_an_unmappable_filesystem_can_be_read, &all);
    suite.add(a_mount_that_takes_the_wrapper_is_named, &[V2, CRIO]);
    suite.add(a_directory_of_devices_opens, &wrapped);
    suite.add(a_closed_cdi_node_opens, &wrapped);
    suite.add(the_nodes_label_reaches_the_kernel, &[crio]);
    suite.add(closed_nodes_take_the_wrapper, &[V2]);
    suite.add(
        an_entry_point_finds_a_tun_device,
        &[v1_7, v2, crio, V2, CRIO],
    );
}

/// Gives a pod outside the policy its CDI devices on containerd 1.7 too.
fn turn_cdi_on(node: &mut Node) -> Result<()> {
    if node.setup().runtime == V1_7.runtime {
        fs::write(node.path("runtime/cri.toml"), "enable_cdi = true")?;
        node.restart_runtime()?;
    }
    Ok(())
}

/// With the options of NVIDIA's specs where the wrapper can pass them on.
fn read_only(node: &Node, source: &Path, path: &str) -> Value {
    let mut options = vec!["ro", "rbind"];
    if node.setup().wrapper {
        options.extend(["nosuid", "nodev"]);
    }
    json!({"hostPath": source, "containerPath": path, "options": options})
}

/// What `script` prints in a container with these edits, whoever injects them.
fn with_edits(node: &mut Node, edits: Value, script: &str) -> Result<String> {
    set_policy(node, "")?;
    let app = asking_for(node, "0.5.0", edits)?;
    let first = node.shim().launch(&pod(), &app)?;
    let printed = node
        .shim()
        .exec(&first, &format!("({script}) 2>&1; true"))?;
    turn_cdi_on(node)?;
    assert_eq!(same_as_without(node, &pod(), &app, script)?, printed);
    Ok(printed)
}

fn closed_directory(node: &Node) -> Result<PathBuf> {
    let dir = fixtures::volume(node)?;
    fs::set_permissions(&dir, Permissions::from_mode(0o750))?;
    Ok(dir)
}

fn a_drivers_closed_directory_can_be_read(node: &mut Node) -> Result<()> {
    let edits = json!({"mounts": [read_only(node, &closed_directory(node)?, "/opt/driver")]});
    let script = "stat -c '%u:%g %a' /opt/driver; cat /opt/driver/secret; touch /opt/driver/new";
    let printed = with_edits(node, edits, script)?;
    assert_mentions(&printed, &["0:0 750", SECRET, "Read-only file system"]);
    Ok(())
}

/// No kernel id-maps ramfs. It has `libgpu.so`, and the closed directory `firmware`.
fn unmappable_driver(node: &Node) -> Result<PathBuf> {
    let root = mount_new(node, node.path("driver"), "ramfs", "mode=755")?;
    node.enter(|| {
        fs::write(root.join("libgpu.so"), "library\n")?;
        fs::create_dir(root.join("firmware"))?;
        fs::write(root.join("firmware/blob"), "blob")?;
        Ok(fs::set_permissions(
            root.join("firmware"),
            Permissions::from_mode(0o750),
        )?)
    })?;
    Ok(root)
}

fn a_driver_on_an_unmappable_filesystem_can_be_read(node: &mut Node) -> Result<()> {
    let root = unmappable_driver(node)?;
    let edits = json!({"mounts": [
        read_only(node, &root.join("libgpu.so"), "/lib/libgpu.so"),
        read_only(node, &root.join("firmware"), "/lib/firmware"),
    ]});
    let script = "cat /lib/libgpu.so /lib/firmware/blob; touch /lib/libgpu.so /lib/firmware/new";
    let printed = with_edits(node, edits, script)?;
    assert_mentions(
        &printed,
        &["library\nblob", "libgpu.so: Read-only", "new: Read-only"],
    );
    Ok(())
}

fn a_mount_that_takes_the_wrapper_is_named(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let source = unmappable_driver(node)?.join("firmware");
    let mount = json!({"hostPath": source, "containerPath": "/fw", "options": ["bind", "nosuid"]});
    let app = asking_for(node, "0.5.0", json!({"mounts": [mount]}))?;
    node.direct().launch(&pod(), &app)?;
    let refusal = failure(node.shim().launch(&pod(), &app));
    assert_mentions(
        &refusal,
        &["cri-shim: ", "mount /fw", "install cri-shim-oci"],
    );
    Ok(())
}

/// It reads as zeros, for root and the group 44.
fn closed_node(path: &Path) -> Result<()> {
    mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(1, 5))?;
    chown(path, None, Some(44))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o660))?)
}

/// As `/dev/dri` is.
fn directory_of_devices(node: &Node) -> Result<PathBuf> {
    let dir = node.path("dri");
    fs::create_dir_all(dir.join("more"))?;
    closed_node(&dir.join("card0"))?;
    closed_node(&dir.join("more/render0"))?;
    symlink("../card0", dir.join("more/by-path"))?;
    Ok(dir)
}

fn a_directory_of_devices_opens(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let dir = directory_of_devices(node)?;
    for path in ["/dev/dri".into(), dir.display().to_string()] {
        let script = format!(
            "cd {path}; for f in card0 more/render0; do stat -c '%u:%g %a' $f; head -c 3 $f | wc -c; done"
        );
        let app = Container::new("app")
            .device(&dir, &path)
            .security("run_as_user", id(1000))
            .security("supplemental_groups", [44]);
        let printed = same_as_without(node, &pod(), &app, &script)?;
        assert_eq!(printed.matches("\n3").count(), 2, "{printed}");
    }
    Ok(())
}

fn a_closed_cdi_node_opens(node: &mut Node) -> Result<()> {
    let card = node.path("card0");
    closed_node(&card)?;
    let edits = json!({"deviceNodes": [
        {"path": card, "fileMode": 0o660},
        {"path": "/dev/dri/card1", "hostPath": card, "fileMode": 0o640, "uid": 5, "gid": 44},
        {"path": "/dev/absent", "type": "c", "major": 1, "minor": 5},
    ]});
    let script = format!(
        "for f in {} /dev/dri/card1 /dev/absent; do stat -c '%u:%g %a' $f; head -c 3 $f | wc -c; done",
        card.display()
    );
    assert_eq!(
        with_edits(node, edits, &script)?,
        "0:0 660\n3\n5:44 640\n3\n0:0 666\n3"
    );
    Ok(())
}

/// A runtime gives no label on a node without SELinux. So this puts one where the wrapper keeps it
/// between the create and the start. No kernel knows it, and that shows that the kernel is asked.
fn the_nodes_label_reaches_the_kernel(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let (shim, label) = (node.shim(), "absent_u:absent_r:absent_t:s0:c1,c2");
    let app = Container::new("app").device(&node.path("accel/accel0"), "/dev/accel0");
    let id = shim.create(&shim.run_pod(&pod())?, &app)?;
    let file = node.run_dir().join(format!("receipts/{id}.json"));
    let mut receipt: Value = fs::read_to_string(&file)?.parse()?;
    receipt["mount_label"] = label.into();
    fs::write(file, receipt.to_string())?;
    assert_mentions(
        &failure(shim.start(&id)),
        &["refuses the SELinux label", label],
    );
    Ok(())
}

fn closed_nodes_take_the_wrapper(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let dir = directory_of_devices(node)?;
    let edits = json!({"deviceNodes": [{"path": dir.join("card0")}]});
    for app in [
        Container::new("app").device(&dir, &dir.to_string_lossy()),
        asking_for(node, "0.5.0", edits)?,
    ] {
        let refusal = failure(node.shim().launch(&pod(), &app));
        assert_mentions(&refusal, &["cri-shim: ", "/dri/", "cri-shim-oci"]);
    }
    Ok(())
}

fn an_entry_point_finds_a_tun_device(node: &mut Node) -> Result<()> {
    if !node.setup().wrapper {
        // The node's own file, open to all as udev leaves it.
        let (tun, none) = (node.path("tun"), None::<&str>);
        mknod(&tun, SFlag::S_IFCHR, Mode::empty(), makedev(10, 200))?;
        fs::set_permissions(&tun, Permissions::from_mode(0o666))?;
        node.enter(|| {
            Ok(mount(
                Some(&tun),
                "/dev/net/tun",
                none,
                MsFlags::MS_BIND,
                none,
            )?)
        })?;
    }
    set_policy(node, "")?;
    let with = |capabilities: Value| Container::new("app").security("capabilities", capabilities);
    let script = "mkdir -p /dev/net; [ -c /dev/net/tun ] || mknod /dev/net/tun c 10 200; \
                  tunctl -t tap0; ls /sys/class/net";
    let vpn = with(json!({"add_capabilities": ["NET_ADMIN", "MKNOD"]}));
    assert_mentions(&same_as_without(node, &pod(), &vpn, script)?, &["lo\ntap0"]);

    // containerd gives MKNOD unasked, and CRI-O does not.
    same_as_without(
        node,
        &pod(),
        &with(json!({"add_capabilities": ["NET_ADMIN"]})),
        script,
    )?;
    let unable = with(json!({"add_capabilities": ["NET_ADMIN"], "drop_capabilities": ["MKNOD"]}));
    assert_mentions(
        &same_as_without(node, &pod(), &unable, script)?,
        &["not permitted"],
    );
    Ok(())
}
