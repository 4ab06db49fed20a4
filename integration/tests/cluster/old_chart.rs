//! From a92e97a's chart to this one, and back.

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{Cluster, GOOD_IMAGES};
use cri_shim_integration::control_plane::chart;
use cri_shim_integration::tools::old_releases::OldRelease;

use crate::{
    NOT_VERIFIED, RELEASE, VERIFIED, await_mark, enforcing, is_denied, mentions, namespace,
    plain_nodes, put, run_with_host_pid, soon,
};

pub(crate) fn can_be_left_and_gone_back_to(cluster: &mut Cluster) -> Result<()> {
    cluster.add_image("0.1.0", &OldRelease::Format2.bin_dir()?)?;
    cluster.add_nodes(plain_nodes(1))?;
    let cluster = &*cluster;
    cluster.create(&namespace("tenant-a", None))?;
    cluster.create(&namespace("shop", Some("enforce")))?;
    let old = OldRelease::Format2.chart()?.display().to_string();
    let values = cluster.file(enforcing(&["tenant-*"]))?;
    cluster.helm(&[
        "install",
        RELEASE,
        &old,
        "--create-namespace",
        "--values",
        &values,
    ])?;
    await_mark(cluster, 0, "cri-shim/mode", true)?;
    let upgrade = |tag: &str| {
        let values = format!("--set=image.tag={tag},rollout.canarySeconds=1");
        cluster.helm(&["upgrade", RELEASE, &chart(), "--reuse-values", &values])
    };
    let await_version = |version: &str| {
        soon(version, || {
            let status = cluster
                .node(0)
                .sh("test ! -e /opt/cri-shim/previous; cri-shim status")?;
            mentions(status, &format!("Daemon: cri-shim {version}"))
        })
    };

    // No node is ever verified, and the way back opens the door again.
    upgrade("missing")?;
    soon("the door to close", || {
        is_denied(put(cluster, "tenant-a", "node-0"), NOT_VERIFIED)
    })?;
    cluster.helm(&["rollback", RELEASE, "1"])?;
    soon("the door to go", || put(cluster, "tenant-a", "node-0"))?;

    upgrade(GOOD_IMAGES[0])?;
    cluster.await_states(&["ready"])?;
    is_denied(
        run_with_host_pid(cluster.node(0), "shop", "a"),
        "PID namespace",
    )?;

    cluster.helm(&["rollback", RELEASE, "1"])?;
    await_mark(cluster, 0, VERIFIED, false)?;
    await_version("0.1.0")?;
    let (code, text) = cluster.cri_shim(&["cluster", "status"])?;
    ensure!(code == 3, "{text}");
    mentions(text, "its admission policies are missing")?;
    await_mark(cluster, 0, "cri-shim/closed", false)?;

    upgrade(GOOD_IMAGES[0])?;
    cluster.await_states(&["ready"])?;
    await_version(GOOD_IMAGES[0])?;
    let log = cluster.node(0).read("/var/log/cri-shim.service");
    ensure!(
        !log.contains("unknown field"),
        "the old shim was given the new keys: {log}"
    );
    Ok(())
}
