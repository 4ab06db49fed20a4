//! What a stateful pod uses works under the policy as it does without, or is refused with the reason.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;

use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::fixtures::{self, RANGE};
use cri_shim_integration::host::{BUSYBOX, Node, Runtime};
use cri_shim_integration::image::IDLE;
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::json;

use super::volumes::mount_new;
use super::{HOST_IDS, id};
use crate::{CRIO, Suite, V1_7, V2, V2_1, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(devices_open_as_without_the_policy, &wrapped);
    suite.add(submounts_and_shared_memory_keep_their_owners, &wrapped);
    suite.add(sysctls_hold, &wrapped);
    suite.add(a_sysctl_that_is_skipped_takes_no_wrapper, &[CRIO]);
    suite.add(standard_output_can_be_reopened, &[CRIO.with_wrapper()]);
    suite.add(anybody_may_ping, &[V2]);
    suite.add(an_image_volume_keeps_its_owners, &[V2]);
    suite.add(an_image_volume_is_refused_where_it_would_not, &[V2_1, CRIO]);
    suite.add(high_ids_take_a_larger_range, &[V2, CRIO]);
    suite.add(without_the_wrapper_the_need_is_named, &[V2, CRIO]);
}

pub(super) fn set_policy(node: &mut Node, more: &str) -> Result<()> {
    let volumes = node.path("volume-*");
    node.set_policy(&format!("[userns]\npool = '1048576:1048576'\nauto_namespaces = ['tenant']\nhost_paths = [{volumes:?}]\n{more}"))
}

pub(super) fn pod() -> Pod {
    Pod::new("db").namespace("tenant")
}

/// What `script` prints under the policy, once that is seen to be what it prints without.
pub(super) fn same_as_without(
    node: &Node,
    pod: &Pod,
    app: &Container,
    script: &str,
) -> Result<String> {
    let script = format!("({script}) 2>&1; true");
    let (direct, shim) = (node.direct(), node.shim());
    let (without, with) = (direct.launch(pod, app)?, shim.launch(pod, app)?);
    assert_ne!(shim.uid_range(&with)?, HOST_IDS);
    let printed = shim.exec(&with, &script)?;
    assert_eq!(printed, direct.exec(&without, &script)?);
    Ok(printed)
}

/// Of root and the group 6, as a disk is. Major 60 has no driver.
fn closed_device(node: &Node, kind: SFlag, major: u64) -> Result<PathBuf> {
    let path = node.path(&format!("device-{major}"));
    mknod(&path, kind, Mode::empty(), makedev(major, 5))?;
    chown(&path, None, Some(6))?;
    fs::set_permissions(&path, Permissions::from_mode(0o660))?;
    Ok(path)
}

fn devices_open_as_without_the_policy(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let (zeros, disk) = (
        closed_device(node, SFlag::S_IFCHR, 1)?,
        closed_device(node, SFlag::S_IFBLK, 60)?,
    );
    let app = Container::new("app")
        .device(&zeros, "/dev/zeros")
        .device(&disk, "/disks/data");
    let script = "stat -c '%F %t:%T %u:%g %a' /dev/zeros /disks/data; head -c 3 /dev/zeros | wc -c; cat /disks/data";
    let member = app.clone().security("run_as_user", id(1000));
    for (app, outcome) in [
        (app, "\n3\ncat: can't open '/disks/data': No such device"),
        (
            member.clone().security("supplemental_groups", [6]),
            "\n3\ncat: can't open '/disks/data': No such device",
        ),
        // CRI-O opens every device to all.
        (
            member,
            if node.setup().runtime == CRIO.runtime {
                "No such device"
            } else {
                "/disks/data': Permission denied"
            },
        ),
    ] {
        assert_mentions(
            &same_as_without(node, &pod(), &app, script)?,
            &["block special file 3c:5 0:6 6", outcome],
        );
    }

    let id = node
        .shim()
        .launch(&pod(), &Container::new("app").device(&zeros, "/dev/zeros"))?;
    node.shim()
        .exec(&id, "chmod 666 /dev/zeros && chown 7:7 /dev/zeros")?;
    let file = zeros.metadata()?;
    assert_eq!((file.uid(), file.gid(), file.mode() & 0o777), (0, 6, 0o660));
    Ok(())
}

fn submounts_and_shared_memory_keep_their_owners(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let volume = fixtures::volume(node)?;
    mount_new(
        node,
        volume.join("wal"),
        "tmpfs",
        "uid=999,gid=998,mode=700",
    )?;
    let app = Container::new("app").mount(&volume, "/data");
    let owners = same_as_without(node, &pod(), &app, "stat -c %u:%g /data /data/wal /dev/shm")?;
    assert_eq!(owners, "0:0\n999:998\n0:0");

    mount_new(node, volume.join("unmappable"), "ramfs", "")?;
    let owners = same_as_without(
        node,
        &pod(),
        &app,
        "stat -c %u:%g /data/wal /data/unmappable",
    )?;
    assert_eq!(owners, "999:998\n0:0");

    mount_new(node, volume.join("other"), "proc", "")?;
    assert_mentions(
        &failure(node.shim().launch(&pod(), &app)),
        &["cri-shim: ", "volume /data", "/other) is on proc"],
    );
    Ok(())
}

/// busybox's ping needs a raw socket, so this asks the kernel for the groups that may do without.
const PING_GROUPS: &str = "cat /proc/sys/net/ipv4/ping_group_range";
const DOMAIN_NAME: &str = "cat /proc/sys/kernel/domainname";

fn sysctls_hold(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let pod = pod()
        .sysctl("kernel.domainname", "example.org")
        .sysctl("net.ipv4.ping_group_range", "0 2147483647");
    let shim = node.shim();
    let app = shim.launch(&pod, &Container::new("app"))?;
    assert_ne!(shim.uid_range(&app)?, HOST_IDS);
    assert_eq!(shim.exec(&app, DOMAIN_NAME)?, "example.org");
    assert_eq!(shim.exec(&app, PING_GROUPS)?, "0\t65535");
    // CRI-O skips the domain name of a pod that the shim does not edit.
    if node.setup().runtime != Runtime::Crio {
        same_as_without(node, &pod, &Container::new("app"), DOMAIN_NAME)?;
    }
    Ok(())
}

fn a_sysctl_that_is_skipped_takes_no_wrapper(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let pod = pod().sysctl("kernel.domainname", "example.org");
    let name = same_as_without(node, &pod, &Container::new("app"), DOMAIN_NAME)?;
    assert_ne!(name, "example.org", "CRI-O has learnt this sysctl");
    Ok(())
}

fn anybody_may_ping(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    for (crictl, groups) in [(node.direct(), "0\t2147483647"), (node.shim(), "0\t65535")] {
        assert_eq!(
            crictl.exec(&crictl.launch(&pod(), &Container::new("app"))?, PING_GROUPS)?,
            groups
        );
    }
    Ok(())
}

fn standard_output_can_be_reopened(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let app = Container::new("app").script(&format!("echo reopened > /dev/stdout; {IDLE}"));
    for app in [app.clone(), app.security("run_as_user", id(1000))] {
        let (shim, script) = (node.shim(), "echo again > /dev/stdout");
        let id = shim.launch(&pod(), &app)?;
        wait::until("the log", Duration::from_secs(30), || {
            ensure!(shim.run(&["logs", &id])? == "reopened");
            Ok(())
        })?;
        assert_eq!(shim.exec(&id, script)?, "again");
        assert_eq!(
            shim.run(&["exec", "--sync", &id, "sh", "-c", script])?,
            "again"
        );
    }
    Ok(())
}

fn an_image_volume_keeps_its_owners(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let app = Container::new("app").image_volume(BUSYBOX, "/model");
    assert_eq!(
        same_as_without(node, &pod(), &app, "stat -c %u:%g /model /model/etc/image")?,
        "0:0\n0:0"
    );
    Ok(())
}

fn an_image_volume_is_refused_where_it_would_not(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let app = Container::new("app").image_volume(BUSYBOX, "/model");
    node.direct().launch(&pod(), &app)?;
    assert_mentions(
        &failure(node.shim().launch(&pod(), &app)),
        &["cri-shim: ", "image volume /model"],
    );
    Ok(())
}

fn high_ids_take_a_larger_range(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let volume = fixtures::volume(node)?;
    chown(volume.join("secret"), Some(100_000), Some(100_000))?;
    let app = Container::new("app")
        .mount(&volume, "/data")
        .security("run_as_user", id(100_000));
    let small = node.shim().run_pod(&pod())?;
    assert_mentions(
        &failure(node.shim().create(&small, &app)),
        &["set [userns] ids_per_pod = 131072"],
    );

    set_policy(node, "ids_per_pod = 131072")?;
    assert_eq!(
        same_as_without(node, &pod(), &app, "id -u; stat -c %u /data/secret")?,
        "100000\n100000"
    );
    let id_in_small = node.shim().launch_in(&small, &Container::new("app"))?;
    assert_eq!(node.shim().uid_range(&id_in_small)?.1, RANGE);
    let large = node
        .shim()
        .run_pod(&pod().security("run_as_user", id(100_000)))?;

    set_policy(node, "")?;
    node.shim().run(&["stopp", &large.id])?;
    let again = node.shim().run_pod_again(&large, |_| {})?;
    assert_eq!(
        node.shim()
            .uid_range(&node.shim().launch_in(&again, &app)?)?
            .1,
        2 * RANGE
    );
    Ok(())
}

fn without_the_wrapper_the_need_is_named(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let volume = fixtures::volume(node)?;
    mount_new(node, volume.join("wal"), "tmpfs", "")?;
    let adding = |name: &str| {
        Container::new(name).security("capabilities", json!({"add_capabilities": [name]}))
    };
    let sandbox = node.shim().run_pod(&pod())?;
    for (app, need) in [
        (
            Container::new("a").device(&closed_device(node, SFlag::S_IFBLK, 60)?, "/dev/data"),
            "its device /dev/data",
        ),
        (
            Container::new("b").mount(&volume, "/data"),
            "below its volume /data",
        ),
        (
            adding("IPC_LOCK"),
            "IPC_LOCK works only through a raised RLIMIT_MEMLOCK",
        ),
    ] {
        assert_mentions(
            &failure(node.shim().create(&sandbox, &app)),
            &[need, "cri-shim-oci"],
        );
    }
    node.shim().launch_in(&sandbox, &adding("MKNOD"))?;
    node.await_log("loses [MKNOD: making device nodes]", 1)
}
