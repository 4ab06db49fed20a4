//! A hostPath that names a device, or a directory of them. The kernel cannot id-map it, so it is
//! bound as it is, and the wrapper covers each closed device with a node of the pod's own.

use super::{Route, Volume, Volumes};
use crate::Refusal;
use crate::facts::Verdict;
use crate::plan::UserNamespace;
use crate::userns::host_paths::{Source, is_pod_volume};
use crate::userns::needs_wrapper;

impl Volumes<'_> {
    pub(super) fn unmap_devices(&mut self, plan: &mut UserNamespace) -> Result<(), Refusal> {
        for volume in self.all.iter_mut().filter(|volume| volume.is_id_mapped()) {
            let Some(source) = volume.nodes_devices() else {
                continue;
            };
            if !source.permissions.is_open_device() {
                if !self.pod.has_wrapper {
                    return Err(needs_wrapper(&format!(
                        "its volume {} ({}) needs device nodes of its own",
                        volume.path(),
                        volume.mount.host_path
                    )));
                }
                plan.host_mounts.device_mounts.push(volume.path().clone());
            }
            volume.route = Route::Unmapped;
        }
        Ok(())
    }
}

impl Volume<'_> {
    /// Its filesystem, if the pod could not be root on that even if the operator allowed it.
    pub(super) fn kernel_filesystem(&self) -> Option<&str> {
        let filesystem = self.unmappable_filesystem()?;
        // A newer kernel can map tmpfs, and that refusal says so.
        let has_another_way = filesystem == "tmpfs"
            || self.found.verdict.takes_a_layer()
            || self.nodes_devices().is_some();
        (!has_another_way).then_some(filesystem)
    }

    /// Its source, if that is a device that cannot be id-mapped, or a directory of them.
    fn nodes_devices(&self) -> Option<&Source> {
        let source = self.found.source.as_ref().ok()?;
        let filesystem = self.unmappable_filesystem()?;
        // A device that a tenant has put into its own volume is not the node's.
        let is_in_volume = source.bound_from.is_some() || is_pod_volume(&source.real);
        let is_nodes = filesystem == "devtmpfs" || source.permissions.is_device() && !is_in_volume;
        is_nodes.then_some(source)
    }

    fn unmappable_filesystem(&self) -> Option<&str> {
        match &self.found.verdict {
            Verdict::Unsupported(filesystem) => Some(filesystem),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Case, OWN_VOLUME};

    fn allowed(path: &str, filesystem: &str, mode: u32) -> Case {
        let mut case = Case::isolated();
        case.pod.policy.userns.host_paths = vec![path.to_owned()].try_into().unwrap();
        case.mount(path, "/mounted");
        case.node.finding(path).verdict = Verdict::Unsupported(filesystem.into());
        case.node.source(path).permissions.mode = Some(mode);
        case
    }

    #[test]
    fn an_allowed_device_is_bound_if_it_is_open_and_else_made_anew() {
        let open = allowed("/dev/net/tun", "devtmpfs", 0o020_666).namespace();
        assert_eq!(open.unmapped, ["/mounted"]);
        assert!(open.host_mounts.device_mounts.is_empty());

        let closed = allowed("/dev/kvm", "devtmpfs", 0o020_660);
        closed.refused_for("needs device nodes of its own");
        let planned = closed.with_wrapper().namespace();
        assert_eq!(planned.host_mounts.device_mounts, ["/mounted"]);
    }

    #[test]
    fn a_device_in_a_tenants_volume_is_not_the_nodes() {
        let case = allowed(OWN_VOLUME, "tmpfs", 0o020_600).with_wrapper();
        case.refused_for("is on tmpfs");
    }

    #[test]
    fn no_pod_is_root_on_sysfs_even_if_it_is_allowed() {
        allowed("/sys/fs", "sysfs", 0o040_755).refused_for("sysfs cannot be id-mapped");
    }
}
