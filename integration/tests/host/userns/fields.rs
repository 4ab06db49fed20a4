//! Fields of a container's config that a user namespace would change without a word.

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::image::Image;
use cri_shim_integration::spec::Container;

use super::id;
use super::stateful::{pod, same_as_without, set_policy};
use crate::{CRIO, Suite, V1_7, V2};

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(directories_that_the_image_lacks_are_the_pods, &wrapped);
    suite.add(a_program_runs_from_shared_memory, &wrapped);
}

fn directories_that_the_image_lacks_are_the_pods(node: &mut Node) -> Result<()> {
    let image = Image::busybox()?.with_volumes(&["/var/cache/app"])?;
    node.replace_busybox(&image.with_setting("WorkingDir", "/srv/new/work")?)?;
    set_policy(node, "")?;
    let script =
        "stat -c '%n %u:%g %a' /srv/new . /var/cache/app; touch a /var/cache/app/a && echo written";
    let printed = same_as_without(node, &pod(), &Container::new("app"), script)?;
    assert!(printed.ends_with("written"), "{printed}");
    let user = Container::new("app")
        .security("run_as_user", id(999))
        .security("run_as_group", id(998));
    same_as_without(node, &pod(), &user, script).map(drop)
}

fn a_program_runs_from_shared_memory(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let script = "cp /bin/busybox /dev/shm/echo && /dev/shm/echo ran";
    let printed = same_as_without(node, &pod(), &Container::new("app"), script)?;
    assert_eq!(printed, "ran");
    Ok(())
}
