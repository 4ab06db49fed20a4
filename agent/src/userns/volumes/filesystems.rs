//! Refuses a volume whose filesystem hangs, or cannot be id-mapped.

use std::path::Path;

use cri_shim_proto::cri::Mount;

use super::Volumes;
use crate::Refusal;
use crate::facts::{Decided, Facts, Finding, PROBE_TIMEOUT, Verdict};

const MOVE_IT: &str = "move it to a filesystem such as ext4, xfs or btrfs";

/// What the kernel says of each mount's host path. One that hangs is refused.
pub(crate) fn examine<'a>(mounts: &[&Mount], facts: &'a Facts) -> Decided<Vec<&'a Finding>> {
    let findings = facts.mounts(mounts.iter().map(|mount| &mount.host_path))?;
    if let Some(hung) = findings.iter().position(|found| found.is_hung()) {
        let mount = mounts[hung];
        check(mount, Path::new(&mount.host_path), &Verdict::Hung, facts)?;
    }
    Ok(findings)
}

impl Volumes<'_> {
    pub(super) fn check_filesystems(&self) -> Decided<()> {
        let mut filesystems = Vec::new();
        for volume in self.id_mapped() {
            let mount = volume.mount;
            filesystems.push((mount, Path::new(&mount.host_path), &volume.found.verdict));
            for (point, verdict) in &volume.found.submounts {
                filesystems.push((mount, point, verdict));
            }
        }
        // What a layer could serve is to blame only if nothing else stood in the layer's way.
        filesystems.sort_by_key(|(_, _, verdict)| verdict.takes_a_layer());
        for (mount, source, verdict) in filesystems {
            check(mount, source, verdict, self.facts)?;
        }
        Ok(())
    }
}

/// `source` is the mount's host path, or a mount point below that.
fn check(mount: &Mount, source: &Path, verdict: &Verdict, facts: &Facts) -> Decided<()> {
    let (mut fault, mut way_out) = match verdict {
        // One that the kernel could not be asked about is left to the runtime and to verification.
        Verdict::Mappable | Verdict::Unknown(_) => return Ok(()),
        Verdict::Unsupported(filesystem) => (
            format!("is on {filesystem}, which this kernel cannot id-map"),
            match filesystem.as_str() {
                "tmpfs" => "that takes Linux 6.3".into(),
                _ => format!("{MOVE_IT}, or run the pod without a user namespace"),
            },
        ),
        Verdict::UploadsByProcess(filesystem) => (
            format!(
                "is on {filesystem}, which cannot be id-mapped and would lose uploads behind a \
                 FUSE layer"
            ),
            "make the volume itself read-only, or run the pod without a user namespace".into(),
        ),
        Verdict::AlreadyMapped => (
            "is an id-mapped mount already".into(),
            "name the directory that it was made from".into(),
        ),
        Verdict::KernelTooOld => (
            "must be id-mapped, which this kernel cannot do".into(),
            "that takes Linux 5.12, and 6.3 for secrets".into(),
        ),
        Verdict::Hung => (
            format!("has not answered for {} seconds", PROBE_TIMEOUT.as_secs()),
            "repair or unmount its filesystem".into(),
        ),
    };
    if verdict.takes_a_layer() && !facts.has_fuse()? {
        fault += ", so it takes a FUSE layer, and this node has no /dev/fuse";
        way_out = format!("run `modprobe fuse`, or {MOVE_IT}");
    }
    let path = &mount.container_path;
    let reason = format!("its volume {path} ({}) {fault}", source.display());
    Err(Refusal::failed_precondition(reason).way_out(way_out).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Case, OWN_VOLUME};

    fn on(verdict: Verdict) -> Case {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "/data");
        case.node.finding(OWN_VOLUME).verdict = verdict;
        case
    }

    #[test]
    fn what_neither_the_kernel_nor_a_layer_can_shift_is_refused() {
        for (verdict, words) in [
            (Verdict::Unsupported("tmpfs".into()), "Linux 6.3"),
            (Verdict::UploadsByProcess("goofys".into()), "lose uploads"),
            (Verdict::KernelTooOld, "Linux 5.12"),
            (Verdict::Hung, "has not answered for 5 seconds"),
        ] {
            on(verdict).refused_for(words);
        }
        let unasked = on(Verdict::Unknown("no privilege".into()));
        assert_eq!(unasked.namespace().mounts.len(), 1);
    }

    #[test]
    fn the_filesystem_that_stops_a_layer_takes_the_blame() {
        let mut case = on(Verdict::Unsupported("nfs".into()));
        let submounts = &mut case.node.finding(OWN_VOLUME).submounts;
        submounts.push(("/below".into(), Verdict::Unsupported("proc".into())));
        case.refused_for("its volume /data (/below) is on proc");
    }
}
