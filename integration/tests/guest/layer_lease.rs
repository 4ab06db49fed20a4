//! NFS 4 cannot fence a page that is mapped by passthrough, so the layer ends when its lock is lost.

use anyhow::{Result, ensure};
use cri_shim_integration::guest::{Guest, PATIENCE, nfs};
use cri_shim_integration::wait;

use crate::layer_rights::{FIRST_HOST_ID, serve};

pub(crate) fn a_lost_lock_under_a_mapping_ends_the_layer(guest: &Guest) -> Result<()> {
    let shell = |script: &str| guest.run(&["sh", "-c", script]);
    let export = nfs::export(guest, "lease", false)?;
    shell(&format!(
        "mkdir /mnt/lease; mount -t nfs -o vers=4.2 127.0.0.1:{export} /mnt/lease"
    ))?;
    // The steps before and after the expiry are those of `integration/go/cmd/file-user`.
    let start = |name: &str, dir: &str, id: u32, [before, after]: [&str; 2]| -> Result<_> {
        let steps = format!(
            "open write {dir}/{name},grow,lock posix,{before},touch /tmp/{name},await /tmp/expired,{after}"
        );
        let script = format!("echo '{steps}' | tr , '\\n' | file-user -id {id}");
        let job = guest.start(&["sh", "-c", &script])?;
        wait::until(name, PATIENCE, || guest.read(&format!("/tmp/{name}")))?;
        Ok(job)
    };
    let layered = |name, steps| {
        let dir = serve(guest, name, "/mnt/lease")?;
        start(name, &dir, FIRST_HOST_ID + 1000, steps)
    };
    let mapping = ["map write,store old,msync", "store stale,msync"];
    let plain = start("plain", "/mnt/lease", 1000, mapping)?;
    let writer = layered("writer", ["map read,write old", "write stale"])?;
    let mapper = layered("mapper", [mapping[0], "write stale"])?;

    let is_running = |name| shell(&format!("systemctl is-active layer-{name}")).is_ok();
    ensure!(is_running("mapper"), "it has ended while it had its lock");
    shell("echo expire | tee /proc/fs/nfsd/clients/*/ctl")?;
    wait::until("the layer's end", PATIENCE, || {
        ensure!(!is_running("mapper"), "it still runs");
        Ok(())
    })?;
    shell("journalctl --sync; journalctl --identifier=cri-shim | grep 'has taken away a lock'")?;
    guest.write("/tmp/expired", "")?;
    for (job, error) in [(plain, "EIO"), (writer, "EIO"), (mapper, "ENOTCONN")] {
        let answers = guest.finish(job)?;
        let failures = Vec::from_iter(answers.lines().filter(|&answer| answer != "ok"));
        assert_eq!(failures, [error], "{answers}");
    }
    ensure!(is_running("writer"), "a layer has ended without cause");
    shell("umount --lazy /srv/layer-writer/mount /srv/layer-mapper/mount /mnt/lease").map(drop)
}
