//! An image's programs, users and directories work under the policy as they do without, or the
//! container is refused with a way out.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::Result;
use cri_shim_integration::host::{Node, REGISTRY, fixtures};
use cri_shim_integration::image::{Image, Layer};
use cri_shim_integration::registry::stand_ins;
use cri_shim_integration::spec::Container;
use cri_shim_integration::tools::{self, critest};

use super::id;
use super::stateful::{pod, same_as_without, set_policy};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(
        setuid_programs_and_file_capabilities_work,
        &[v1_7, V2, CRIO],
    );
    suite.add(a_deep_image_keeps_its_setuid_programs, &[v1_7]);
    suite.add(a_copy_that_lost_them_takes_the_wrapper, &[V1_7]);
    suite.add(a_snapshotter_that_hides_the_image_is_named, &[v1_7]);
    suite.add(a_volume_of_a_high_id_is_refused, &[v1_7, V2, CRIO]);
    suite.add(
        a_working_directory_of_a_high_id_is_refused,
        &[v1_7, V2, CRIO],
    );
    suite.add(a_named_user_of_a_high_id_is_refused, &[v1_7, V2, CRIO]);
}

const CAP_NET_BIND_SERVICE: u8 = 10;

/// A container of `image`, which the node has pulled.
fn running(node: &Node, image: Image) -> Result<Container> {
    let reference = format!("{REGISTRY}/{}:1", stand_ins::publish(image));
    node.direct().run(&["pull", &reference])?;
    Ok(Container::new("app").image(&reference))
}

/// `/opt/sudo` is setuid, and `/opt/grep` has a capability. A later layer disarms two others.
fn privileged_image() -> Result<Image> {
    let (euid, busybox) = (
        fs::read(critest::effective_uid()?)?,
        fs::read(tools::busybox()?)?,
    );
    let programs = Layer::default()
        .directory("opt", 0o755, 0, 0)?
        .file("opt/sudo", 0o4755, &euid)?
        .capable_file("opt/grep", CAP_NET_BIND_SERVICE, &busybox)?
        .file("opt/setgid", 0o2755, b"")?
        .file("opt/hardened", 0o4755, b"")?
        .file("opt/deleted", 0o4755, b"")?
        .directory("tools", 0o755, 0, 0)?
        .file("tools/mount", 0o4755, b"")?;
    let hardening = Layer::default()
        .directory("opt", 0o755, 0, 0)?
        .file("opt/hardened", 0o755, b"")?
        .file("opt/.wh.deleted", 0o644, b"")?;
    Image::busybox()?
        .with_layer(programs)?
        .with_layer(hardening)?
        .with_volumes(&["/tools"])
}

fn setuid_programs_and_file_capabilities_work(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let app = running(node, privileged_image()?)?.security("run_as_user", id(1000));
    let script = "/opt/sudo; /opt/grep CapEff /proc/self/status; stat -c '%a %n' /opt/* /tools/*";
    for is_read_only in [false, true] {
        let app = app.clone().security("readonly_rootfs", is_read_only);
        assert_mentions(
            &same_as_without(node, &pod(), &app, script)?,
            &[
                "uid: 0",
                "0000000000000400",
                "2755 /opt/setgid",
                "\n755 /opt/hardened",
            ],
        );
    }
    Ok(())
}

/// containerd names that many layers by relative paths.
fn a_deep_image_keeps_its_setuid_programs(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let mut image = privileged_image()?;
    for number in 0..40 {
        image = image.with_layer(Layer::default().file(&format!("{number}"), 0o644, b"")?)?;
    }
    let app = running(node, image)?.security("run_as_user", id(1000));
    let printed = same_as_without(
        node,
        &pod(),
        &app,
        "/opt/sudo; grep -c 'lowerdir=[0-9]' /proc/mounts",
    )?;
    assert_mentions(&printed, &["uid: 0\n1"]);
    Ok(())
}

fn a_copy_that_lost_them_takes_the_wrapper(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let app = running(node, privileged_image()?)?;
    let refusal = failure(node.shim().launch(&pod(), &app));
    assert_mentions(&refusal, &["cri-shim: ", "setuid", "install cri-shim-oci"]);
    assert_eq!(node.shim().run(&["ps", "--all", "--quiet"])?, "");
    node.shim()
        .launch(&pod(), &Container::new("plain"))
        .map(drop)
}

fn a_snapshotter_that_hides_the_image_is_named(node: &mut Node) -> Result<()> {
    let setting = "[plugins.'io.containerd.grpc.v1.cri'.containerd]\nsnapshotter = 'native'";
    fs::write(node.path("runtime/cri.toml"), setting)?;
    node.restart_runtime()?;
    set_policy(node, "")?;
    node.shim()
        .launch(&pod(), &running(node, privileged_image()?)?)?;
    assert_mentions(
        &node.shim_log(),
        &["lost to isolation", "setuid", "snapshotter native"],
    );
    Ok(())
}

/// Each is named in audit mode, is refused, and runs as it does without the policy once the advice
/// is taken.
fn refused_until_the_range_grows(
    node: &mut Node,
    cases: &[(Container, &str)],
    script: &str,
) -> Result<Vec<String>> {
    set_policy(node, "mode = 'audit'")?;
    for (app, fault) in cases {
        let sandbox = node.shim().run_pod(&pod())?;
        let before = node.shim_log().matches(fault).count();
        node.shim().create(&sandbox, app)?;
        node.await_log(fault, before + 1)?;
        node.shim().run(&["rmp", "--force", &sandbox.id])?;
    }
    assert_mentions(&node.shim_log(), &["audit: would refuse"]);

    set_policy(node, "")?;
    let advice = "ids_per_pod = 262144";
    for (app, fault) in cases {
        let sandbox = node.shim().run_pod(&pod())?;
        let refusal = failure(node.shim().launch_in(&sandbox, app));
        assert_mentions(&refusal, &["cri-shim: container app: ", fault, advice]);
        assert_eq!(node.shim().run(&["ps", "--all", "--quiet"])?, "");
        node.shim().run(&["rmp", "--force", &sandbox.id])?;
    }
    set_policy(node, advice)?;
    let run = |(app, _): &(Container, &str)| same_as_without(node, &pod(), app, script);
    cases.iter().map(run).collect()
}

fn a_volume_of_a_high_id_is_refused(node: &mut Node) -> Result<()> {
    let owned = |uid, gid, mode| -> Result<Container> {
        let volume = fixtures::volume(node)?;
        chown(&volume, Some(uid), Some(gid))?;
        fs::set_permissions(&volume, Permissions::from_mode(mode))?;
        Ok(Container::new("app").mount(&volume, "/data"))
    };
    let readable = owned(200_000, 0, 0o755)?.mount_option("readonly", true);
    let cases = [
        (
            owned(200_000, 100_000, 0o700)?,
            "owner 200000:100000 of its volume /data",
        ),
        (
            owned(0, 200_000, 0o777)?,
            "owner 0:200000 of its volume /data",
        ),
    ];
    set_policy(node, "")?;
    assert_eq!(
        same_as_without(node, &pod(), &readable, "ls /data")?,
        "secret"
    );
    node.await_log("shows as 65534", 1)?;
    node.shim().run(&["rmp", "--force", "--all"])?;

    let printed = refused_until_the_range_grows(node, &cases, "touch /data/new && echo written")?;
    assert_eq!(printed, ["written"; 2]);
    Ok(())
}

fn a_working_directory_of_a_high_id_is_refused(node: &mut Node) -> Result<()> {
    let owned = |mode| {
        let layer = Layer::default().directory("app", mode, 200_000, 0)?;
        let image = Image::busybox()?.with_layer(layer)?;
        running(node, image.with_setting("WorkingDir", "/app")?)
    };
    // The first could not start, and the second would start and be unable to write.
    let fault = "owner 200000:0 of its working directory /app";
    let cases = [(owned(0o700)?, fault), (owned(0o755)?, fault)];
    let printed = refused_until_the_range_grows(node, &cases, "touch new && stat -c %u .")?;
    assert_eq!(printed, ["200000"; 2]);
    Ok(())
}

fn a_named_user_of_a_high_id_is_refused(node: &mut Node) -> Result<()> {
    let accounts = Layer::default()
        .file(
            "etc/passwd",
            0o644,
            b"high:x:200000:100000::/:/bin/sh\nmember:x:7:7::/:/bin/sh\n",
        )?
        .file("etc/group", 0o644, b"club:x:200001:member\n")?;
    let image = Image::busybox()?.with_layer(accounts)?;
    // The kubelet repeats the image's name for its user in the request.
    let named = |name: &str| -> Result<Container> {
        let app = running(node, image.clone().with_setting("User", name)?)?;
        Ok(app.security("run_as_username", name))
    };
    let cases = [
        (named("high")?, "image's user 200000"),
        (named("member")?, "image's group 200001"),
    ];
    let printed = refused_until_the_range_grows(node, &cases, "id -u; id -G")?;
    assert_eq!(printed, ["200000\n100000", "7\n7 200001"]);
    Ok(())
}
