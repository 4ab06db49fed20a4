//! Docker in a pod on a host node, for the tests and the demo.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount};

use super::crictl::Sandbox;
use super::{Node, REGISTRY};
use crate::spec::Container;
use crate::{nested, tools, wait};

/// The node's directory for the engine's store, which the policy must list in `host_paths`.
pub const STORE: &str = "allowed/store";

/// Starts a privileged container through the shim, and returns its id once dockerd answers in it.
pub fn start(node: &Node, sandbox: &Sandbox) -> Result<String> {
    // The checkout may lie where not all users may look.
    let usr = node.path("engines");
    let fetched = tools::engines::usr()?;
    fs::create_dir(&usr)?;
    let none = None::<&str>;
    node.enter(|| Ok(mount(Some(&fetched), &usr, none, MsFlags::MS_BIND, none)?))?;
    fs::create_dir_all(node.path(STORE))?;

    let shim = node.shim();
    let image = format!("{REGISTRY}/{}:1", nested::publish()?);
    shim.run(&["pull", &image])?;
    let engine = Container::new("dind")
        .image(&image)
        .security("privileged", true)
        .mount(&node.path(STORE), "/var/lib/docker")
        .mount(&usr, "/usr")
        .mount_option("readonly", true);
    let id = shim.launch_in(sandbox, &engine)?;
    // An engine that is root on this machine would change it, so none starts before this is known.
    ensure!(shim.uid_range(&id)?.0 != 0, "the container is host root");
    let entry_point = nested::ENTRY_POINT;
    shim.exec(
        &id,
        &format!("setsid {entry_point} dockerd >/log 2>&1 </dev/null &"),
    )?;
    wait::until("dockerd", Duration::from_secs(120), || {
        shim.exec(&id, "docker info || ! cat /log")
    })?;
    Ok(id)
}
