//! What a node's shim does every day. The benchmark's stub then adds a full node's numbers.

use anyhow::{Result, ensure};
use cri_shim_integration::host::{BUSYBOX, Node, REGISTRY, fixtures};
use cri_shim_integration::spec::{Container, Pod};

pub(super) fn run(mut node: Node) -> Result<()> {
    let pod = Pod::new("tour").annotation("cri-shim/userns", "auto");
    let app = Container::new("app").mount(&fixtures::volume(&node)?, "/data");
    let crictl = node.shim();
    crictl.run(&["pull", BUSYBOX])?;
    let missing = crictl.run(&["pull", &format!("{REGISTRY}/missing")]);
    ensure!(missing.is_err(), "a missing image was pulled");
    crictl.launch(
        &Pod::new("plain"),
        &Container::new("app").cdi_device(fixtures::DEVICE),
    )?;
    let id = crictl.launch(&pod, &app)?;
    crictl.exec(&id, "true")?;
    for args in [
        &["info"][..],
        &["ps"],
        &["inspecti", BUSYBOX],
        &["rmp", "--all", "--force"],
    ] {
        crictl.run(args)?;
    }
    node.await_log("freed host ids", 1)?;
    // Traces and counts are written when a shim ends in good order.
    node.set_policy("")
}
