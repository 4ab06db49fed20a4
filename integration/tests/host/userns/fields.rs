//! Fields of a container's config that a user namespace would change without a word.

use anyhow::Result;
use cri_shim_integration::host::{Node, REGISTRY};
use cri_shim_integration::image::Image;
use cri_shim_integration::registry::stand_ins;
use cri_shim_integration::spec::{Container, Pod};
use nix::mount::{MsFlags, mount};

use super::stateful::{pod, same_as_without, set_policy};
use super::volumes::mount_new;
use super::{AGENTS, id};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

/// A `MountPropagation` value.
const HOST_TO_CONTAINER: u8 = 1;

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(directories_that_the_image_lacks_are_the_pods, &wrapped);
    suite.add(a_program_runs_from_shared_memory, &wrapped);
    suite.add(what_a_volume_loses_is_said, &wrapped);
}

fn directories_that_the_image_lacks_are_the_pods(node: &mut Node) -> Result<()> {
    let image = Image::busybox()?.with_volumes(&["/var/cache/app"])?;
    let image = image.with_setting("WorkingDir", "/srv/new/work")?;
    let reference = format!("{REGISTRY}/{}:1", stand_ins::publish(image));
    node.direct().run(&["pull", &reference])?;
    let app = Container::new("app").image(&reference);
    set_policy(node, "")?;
    let script =
        "stat -c '%n %u:%g %a' /srv/new . /var/cache/app; touch a /var/cache/app/a && echo written";
    let printed = same_as_without(node, &pod(), &app, script)?;
    assert!(printed.ends_with("written"), "{printed}");
    let user = app
        .security("run_as_user", id(999))
        .security("run_as_group", id(998));
    same_as_without(node, &pod(), &user, script).map(drop)
}

fn a_program_runs_from_shared_memory(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let script = "cp /bin/busybox /dev/shm/echo && /dev/shm/echo ran";
    let printed = same_as_without(node, &pod(), &Container::new("app"), script)?;
    assert_eq!(printed, "ran");

    // A pod outside the policy that asks the kubelet for its namespace passes unchanged.
    let (pod, app) = (Pod::new("own"), Container::new("app"));
    let id = node
        .shim()
        .launch(&pod.user_namespace(AGENTS), &app.user_namespace(AGENTS))?;
    let options = node
        .shim()
        .exec(&id, "grep ' /dev/shm ' /proc/self/mountinfo")?;
    assert_mentions(&options, &["noexec"]);
    Ok(())
}

fn what_a_volume_loses_is_said(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let volume = mount_new(node, node.path("volume-a"), "tmpfs", "")?;
    let none = None::<&str>;
    let change = |flags| node.enter(|| Ok(mount(none, &volume, none, flags, none)?));
    let (direct, shim) = (node.direct(), node.shim());
    let app = Container::new("app").mount(&volume, "/data");
    let run = "cp /bin/busybox /data/true && /data/true";
    shim.exec(&shim.launch(&pod(), &app)?, run)?;
    assert_omits(&node.shim_log(), "/data, which");
    assert_omits(&node.shim_log(), "below /data later");

    change(MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NOEXEC)?;
    change(MsFlags::MS_SHARED)?;
    let app = app.mount_option("propagation", HOST_TO_CONTAINER);
    let (plain, isolated) = (direct.launch(&pod(), &app)?, shim.launch(&pod(), &app)?);
    direct.exec(&plain, run)?;
    assert_mentions(&failure(shim.exec(&isolated, run)), &["Permission denied"]);
    let late = volume.join("late");
    node.enter(|| {
        std::fs::create_dir(&late)?;
        Ok(mount(
            Some("test"),
            &late,
            Some("tmpfs"),
            MsFlags::empty(),
            none,
        )?)
    })?;
    let owner = "stat -c %u /data/late";
    assert_eq!(direct.exec(&plain, owner)?, "0");
    assert_eq!(shim.exec(&isolated, owner)?, "65534");
    let losses = ["running programs from /data, which", "below /data later"];
    assert_mentions(&node.shim_log(), &losses);
    assert_eq!(shim.exec(&shim.launch(&pod(), &app)?, owner)?, "0");
    Ok(())
}
