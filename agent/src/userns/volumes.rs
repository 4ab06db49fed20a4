//! How each volume reaches a container in a user namespace. [`Volumes::route`] has the order.

mod devices;
mod filesystems;
mod node_paths;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use cri_shim_proto::cri::{ContainerConfig, Mount, MountPropagation};

pub(crate) use self::filesystems::examine;
use super::IdMapping;
use super::high_ids::{IdCheck, Use};
use super::layers::FuseVolume;
use crate::Refusal;
use crate::facts::{Decided, Facts, Finding};
use crate::plan::{Adjustments, MappedMount, UserNamespace};
use crate::pod::Pod;
use crate::runtime::OciRuntime;
use crate::text::joined;

#[derive(Clone, PartialEq, Eq)]
enum Route {
    /// The kubelet has asked for no mapping of it.
    AsSent,
    IdMapped(IdMapping),
    /// It is the node's own, and the pod must not be root on it.
    Unmapped,
    /// The kernel cannot id-map it, so a FUSE layer does.
    Fuse(IdMapping),
}

struct Volume<'a> {
    mount: &'a Mount,
    found: Finding,
    route: Route,
}

pub(super) struct Volumes<'a> {
    pod: &'a Pod,
    container: &'a ContainerConfig,
    facts: &'a Facts,
    all: Vec<Volume<'a>>,
}

impl Volume<'_> {
    /// In the container.
    fn path(&self) -> &String {
        &self.mount.container_path
    }

    fn is_id_mapped(&self) -> bool {
        matches!(self.route, Route::IdMapped(_))
    }

    fn propagates(&self) -> bool {
        self.mount.propagation() != MountPropagation::PropagationPrivate
    }
}

impl<'a> Volumes<'a> {
    /// Each begins as id-mapped, if `mapping_of` gives it a mapping.
    pub(super) fn examine(
        pod: &'a Pod,
        container: &'a ContainerConfig,
        facts: &'a Facts,
        mapping_of: impl Fn(&Mount) -> Option<IdMapping>,
    ) -> Decided<Self> {
        // An image mount has no host path, and is the runtime's to map.
        let mounts = container.mounts.iter().filter(|m| !m.host_path.is_empty());
        let mut all = Vec::from_iter(mounts.map(|mount| Volume {
            mount,
            found: Finding::unknown("it was not looked at".into()),
            route: mapping_of(mount).map_or(Route::AsSent, Route::IdMapped),
        }));
        // Another kind of handler may not hand the mounts to this kernel at all.
        let is_under_policy = pod.is_under_policy();
        let matters = |volume: &&mut Volume<'_>| {
            is_under_policy || pod.is_verifiable() && volume.is_id_mapped()
        };
        let examined = Vec::from_iter(all.iter_mut().filter(matters));
        let mounts = Vec::from_iter(examined.iter().map(|volume| volume.mount));
        let is_ours = pod.is_isolated_by_shim();
        for (volume, found) in examined.into_iter().zip(examine(&mounts, facts)?) {
            volume.found = found.clone();
            // The runtime maps only the top of a volume, and so does a pod that is left to it.
            if !is_ours {
                volume.found.submounts.clear();
            }
        }
        Ok(Self {
            pod,
            container,
            facts,
            all,
        })
    }

    /// Each step takes volumes away from those that are id-mapped, and the last checks the rest.
    pub(super) fn route(&mut self, plan: &mut UserNamespace) -> Decided<()> {
        if self.pod.is_under_policy() {
            self.unmap_node_paths(plan)?;
        }
        if self.pod.is_isolated_by_shim() {
            self.unmap_devices(plan)?;
        }
        self.check_shared_paths()?;
        self.send_through_fuse()?;
        plan.mounts_by_wrapper = self.wrapper_maps()?;
        self.check_filesystems()?;

        for volume in &self.all {
            let path = volume.path().clone();
            match volume.route.clone() {
                Route::AsSent => {}
                Route::IdMapped(mapping) => plan.mounts.push(MappedMount { path, mapping }),
                Route::Unmapped => plan.unmapped.push(path),
                Route::Fuse(_) => plan.layered.push(path),
            }
        }
        Ok(())
    }

    /// `syncfs` on a layer writes nothing out and succeeds. It is made to fail, or named as a loss.
    pub(super) fn guard_syncfs(&self, planned: &mut Adjustments) {
        let is_written =
            |volume: &&Volume<'_>| matches!(volume.route, Route::Fuse(_)) && !volume.mount.readonly;
        let paths = Vec::from_iter(self.all.iter().filter(is_written).map(Volume::path));
        if paths.is_empty() {
            return;
        }
        if self.pod.has_wrapper {
            planned.fails_syncfs = true;
        } else {
            planned.losses.push(format!(
                "syncfs on {}, which succeeds and writes nothing out",
                joined(paths, ", ")
            ));
        }
    }

    fn id_mapped(&self) -> impl Iterator<Item = &Volume<'a>> {
        self.all.iter().filter(|volume| volume.is_id_mapped())
    }

    /// Mappings go by the path in the container, so a node's path could take on a volume's.
    fn check_shared_paths(&self) -> Result<(), Refusal> {
        let absolute = |volume: &Volume<'_>| Path::new("/").join(volume.path());
        let (unmapped, own): (Vec<_>, Vec<_>) = self
            .all
            .iter()
            .partition(|volume| volume.route == Route::Unmapped);
        let own: HashSet<PathBuf> = own.into_iter().map(absolute).collect();
        match unmapped
            .iter()
            .find(|volume| own.contains(&absolute(volume)))
        {
            Some(volume) => Err(Refusal::invalid_argument(format!(
                "it mounts both a volume of its own and a path of the node at {}",
                volume.path()
            ))
            .way_out("remove one")),
            None => Ok(()),
        }
    }

    /// What a layer cannot serve stays id-mapped, and is refused.
    fn send_through_fuse(&mut self) -> Decided<()> {
        for volume in &mut self.all {
            if let Route::IdMapped(mapping) = &volume.route
                && volume.found.takes_a_layer()
                && self.facts.has_fuse()?
            {
                volume.route = Route::Fuse(mapping.clone());
            }
        }
        Ok(())
    }

    /// Whether the wrapper is to do the mapping. Refuses volumes that nobody would map.
    fn wrapper_maps(&self) -> Decided<bool> {
        let pod = self.pod;
        if pod.runtime.id_mapped_mounts {
            return Ok(false);
        }
        let (program, way_out) = match pod.runtime.wrapper(&pod.sandbox.handler) {
            _ if !pod.has_wrapper => (
                pod.runtime.name.clone(),
                "install cri-shim-oci and re-create the pod, or upgrade to containerd 2.0 or \
                 CRI-O 1.27",
            ),
            Some(wrapper) if self.facts.oci_runtime_maps(&wrapper.link)? == Some(false) => (
                wrapper.oci_runtime.display().to_string(),
                "that takes runc 1.2 or crun 1.9",
            ),
            _ => return Ok(true),
        };
        let Some(path) = self.id_mapped().next().map(Volume::path) else {
            return Ok(false);
        };
        let reason = format!("its volume {path} must be id-mapped, which {program} cannot do");
        Err(Refusal::failed_precondition(reason).way_out(way_out).into())
    }

    /// The paths of the id-mapped volumes that have filesystems mounted below them.
    pub(super) fn with_submounts(&self) -> Vec<String> {
        let volumes = self.id_mapped();
        let volumes = volumes.filter(|volume| !volume.found.submounts.is_empty());
        volumes.map(|volume| volume.path().clone()).collect()
    }

    /// What the container cannot do with its volumes. Refuses one that is closed to it because its
    /// owner is above the pod's range.
    pub(super) fn losses(&self, mapping: &IdMapping) -> Result<Vec<String>, Refusal> {
        let mut owners = IdCheck::new(mapping, self.pod.allocator());
        for volume in &self.all {
            let used = match volume.route {
                Route::AsSent | Route::Unmapped => continue,
                _ if volume.mount.readonly => Use::ReadOnly,
                Route::Fuse(_) => Use::WritableByMode,
                Route::IdMapped(_) => Use::Writable,
            };
            if let Some(owner) = volume.found.ownership {
                owners.directory(&format!("volume {}", volume.path()), owner, used);
            }
        }
        let mut losses = owners.finish()?;
        for volume in &self.all {
            let path = volume.path();
            // runc takes `noexec` off a plain pod's mounts. The kernel locks it in a user namespace.
            if volume.found.forbids_programs && self.pod.oci_runtime() == Some(OciRuntime::Runc) {
                losses.push(format!(
                    "running programs from {path}, which the node has mounted noexec"
                ));
            }
            // A mount that propagates arrives as it is on the node, without the volume's mapping.
            if volume.is_id_mapped() && volume.propagates() {
                losses.push(format!(
                    "owning the files of what the node mounts below {path} later, until it restarts"
                ));
            }
        }
        Ok(losses)
    }

    pub(super) fn behind_fuse(&self) -> Result<Vec<FuseVolume>, Refusal> {
        let served = |volume: &Volume<'_>| match &volume.route {
            Route::Fuse(mapping) => Some(FuseVolume::new(
                self.container,
                volume.mount,
                &volume.found,
                mapping,
            )),
            _ => None,
        };
        self.all.iter().filter_map(served).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::Verdict;
    use crate::testing::{Case, OWN_VOLUME};
    use crate::userns::high_ids::Ownership;

    #[test]
    fn a_volume_that_the_kernel_cannot_map_goes_through_fuse() {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "/data");
        case.mount(&format!("{OWN_VOLUME}-cache"), "/data/cache");
        case.node.finding(OWN_VOLUME).verdict = Verdict::Unsupported("nfs4".into());
        let decision = case.decide().unwrap();
        assert_eq!(decision.fuse_volumes[0].nested, [Path::new("cache")]);
        let planned = decision.plan.user_namespace.unwrap();
        assert_eq!(planned.layered, ["/data"]);
        assert_eq!(planned.mounts.len(), 1);

        case.node.lacks_fuse = true;
        case.refused_for("this node has no /dev/fuse");
    }

    #[test]
    fn syncfs_fails_or_is_a_loss_where_a_layer_is_written() {
        for mut case in [Case::isolated(), Case::plain().with_kubelets_ids()] {
            case.mapped_mount(OWN_VOLUME, "/data");
            case.node.finding(OWN_VOLUME).verdict = Verdict::Unsupported("nfs4".into());
            let planned = case.namespace().adjustments;
            assert!(!planned.fails_syncfs && planned.losses[0].starts_with("syncfs on /data"));
            let mut case = case.with_wrapper();
            let planned = case.namespace().adjustments;
            assert!(planned.fails_syncfs && planned.losses.is_empty());
            assert!(case.plan().needs_wrapper());
            case.container.mounts[0].readonly = true;
            assert!(!case.namespace().adjustments.fails_syncfs);
        }
    }

    #[test]
    fn a_pod_may_have_only_so_many_layers() {
        let mut case = Case::isolated();
        for number in 0..129 {
            let path = format!("{OWN_VOLUME}{number}");
            case.mount(&path, &format!("/{number}"));
            case.node.finding(&path).verdict = Verdict::AlreadyMapped;
        }
        case.refused_for("129 volumes behind FUSE layers");
    }

    #[test]
    fn the_wrapper_maps_where_the_runtime_cannot() {
        let mut case = Case::isolated().on("containerd", "1.7.24");
        assert!(!case.namespace().mounts_by_wrapper);
        case.mount(OWN_VOLUME, "/data");
        case.refused_for("which containerd 1.7.24 cannot do");
        let mut case = case.with_wrapper();
        assert!(case.namespace().mounts_by_wrapper);
        case.node.has_old_runc = true;
        case.refused_for("which /bin/runc cannot do");
    }

    #[test]
    fn a_nodes_path_cannot_share_the_place_of_a_volume() {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "data/");
        case.mount("/usr", "/data").readonly = true;
        case.refused_for("both a volume of its own and a path of the node at /data");
    }

    #[test]
    fn filesystems_below_a_volume_count_only_where_the_shim_isolates() {
        let below = |mut case: Case| {
            case.mapped_mount(OWN_VOLUME, "/data");
            let submounts = &mut case.node.finding(OWN_VOLUME).submounts;
            submounts.push(("/below".into(), Verdict::Mappable));
            case
        };
        let kubelets = below(Case::plain().with_kubelets_ids()).namespace();
        assert!(kubelets.adjustments.with_submounts.is_empty());
        let case = below(Case::isolated());
        case.refused_for("mounted below its volume /data must be id-mapped too");
        let planned = case.with_wrapper().namespace();
        assert_eq!(planned.adjustments.with_submounts, ["/data"]);
    }

    #[test]
    fn the_mounts_of_a_virtual_machine_are_not_looked_at() {
        let mut case = Case::plain().with_kubelets_ids();
        case.pod.sandbox.handler = "kata".into();
        case.mapped_mount(OWN_VOLUME, "/data");
        assert_eq!(case.namespace().mounts.len(), 1);
        assert_eq!(case.questions(), []);
    }

    #[test]
    fn an_owner_above_the_range_is_refused_or_named_as_a_loss() {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "/data");
        case.node.finding(OWN_VOLUME).ownership = Some(Ownership {
            uid: 70_000,
            gid: 0,
            mode: 0o040_755,
        });
        case.refused_for("the owner 70000:0 of its volume /data");
        case.container.mounts[0].readonly = true;
        assert!(case.namespace().adjustments.losses[0].contains("shows as 65534"));
    }

    #[test]
    fn noexec_and_later_mounts_are_named_as_losses() {
        let mut case = Case::isolated();
        let mount = case.mount(OWN_VOLUME, "/data");
        mount.set_propagation(MountPropagation::PropagationHostToContainer);
        case.node.finding(OWN_VOLUME).forbids_programs = true;
        let losses = case.namespace().adjustments.losses;
        assert!(losses[0].contains("noexec") && losses[1].contains("later"));
        let losses = case.with_crun().namespace().adjustments.losses;
        assert_eq!(losses.len(), 1, "{losses:?}");
    }
}
