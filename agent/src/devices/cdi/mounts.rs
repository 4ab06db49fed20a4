//! CDI bind mounts in a user namespace. They are examined as volumes are.

use std::collections::BTreeMap;

use cri_shim_proto::cri::Mount;

use super::Isolated;
use super::cri_fields::{as_cri_mount, first_inexpressible, is_bind};
use crate::Refusal;
use crate::devices::Injector;
use crate::devices::mounts::{Mapper, MountFacts, Route};
use crate::facts::{Decided, Finding, Verdict};
use crate::plan::{Devices, UserNamespace};
use crate::userns::layers::FuseVolume;
use crate::userns::volumes::examine;

const INSTALL_WRAPPER: &str = "install cri-shim-oci and re-create the pod";

struct Examined {
    mount: Mount,
    found: Finding,
    facts: MountFacts,
}

impl Isolated<'_> {
    /// Returns the mounts that go through FUSE.
    pub(super) fn fit_mounts(
        &self,
        devices: &mut Devices,
        namespace: &mut UserNamespace,
    ) -> Decided<Vec<FuseVolume>> {
        let examined = self.examine(devices)?;
        let mapper = self.choose_mapper(devices, &examined)?;
        let runtime = &self.pod.runtime.name;
        let planned = &mut devices.mounts;
        let mut behind_fuse = Vec::new();
        for Examined {
            mount,
            found,
            facts,
        } in examined
        {
            let path = mount.container_path.clone();
            let source = &mount.host_path;
            let refusal = |fault: &str| {
                let reason = format!("its CDI devices' mount {path} ({source}) {fault}");
                Refusal::failed_precondition(reason)
            };
            match facts.route(mapper) {
                Route::IdMapped => planned.id_mapped.push(path),
                Route::Unmapped => planned.unmapped.push(path),
                Route::Reduced(what) => {
                    namespace.adjustments.losses.push(format!("{what} {path}"));
                    planned.unmapped.push(path);
                }
                Route::Layer => {
                    behind_fuse.push(FuseVolume {
                        is_of_devices: true,
                        ..FuseVolume::new(self.container, &mount, &found, &namespace.mapping)?
                    });
                    planned.layered.insert(path, source.clone());
                }
                Route::Closed if mapper == Mapper::Shim => {
                    let fault = "cannot be id-mapped or served by a FUSE layer, and not all users may read it";
                    let way_out =
                        "open it to them, or move it to a filesystem such as ext4, xfs or btrfs";
                    return Err(refusal(fault).way_out(way_out).into());
                }
                Route::Closed => {
                    let fault = format!(
                        "is closed to its user namespace, because {runtime} does not id-map it"
                    );
                    return Err(refusal(&fault).way_out(INSTALL_WRAPPER).into());
                }
                Route::Unmappable => {
                    let fault = format!("cannot be id-mapped, which {runtime} would insist on");
                    return Err(refusal(&fault).way_out(INSTALL_WRAPPER).into());
                }
            }
        }
        planned.by_wrapper = self.has_wrapper && !planned.is_empty();
        Ok(behind_fuse)
    }

    /// Leaves out a mount that the kernel could not be asked about: it is the runtime's to refuse.
    fn examine(&self, devices: &Devices) -> Decided<Vec<Examined>> {
        // Of several mounts at one path, the last counts.
        let all = devices.edits.mounts.iter();
        let by_path = BTreeMap::from_iter(all.map(|mount| (&mount.container_path, mount)));
        let binds = Vec::from_iter(by_path.into_values().filter(|mount| is_bind(mount)));
        let mounts = Vec::from_iter(binds.iter().map(|mount| as_cri_mount(mount)));
        let findings = examine(&Vec::from_iter(&mounts), self.facts)?;

        let mut examined = Vec::new();
        for ((bind, mount), found) in binds.into_iter().zip(mounts).zip(findings) {
            let is_known = !matches!(found.verdict, Verdict::Unknown(_));
            let Some(owner) = found.ownership.filter(|_| is_known) else {
                continue;
            };
            let mut found = found.clone();
            if !bind.options.iter().any(|option| option == "rbind") {
                found.submounts.clear();
            }
            let mut below = found.submounts.iter().map(|(_, verdict)| verdict);
            let facts = MountFacts {
                is_mappable: found.verdict == Verdict::Mappable
                    && below.all(|verdict| *verdict == Verdict::Mappable),
                takes_a_layer: found.takes_a_layer() && self.facts.has_fuse()?,
                is_read_only: mount.readonly,
                owner,
            };
            examined.push(Examined {
                mount,
                found,
                facts,
            });
        }
        Ok(examined)
    }

    /// Without the wrapper, it takes the devices from a runtime that would get a mount wrong, if
    /// the request's own fields can do better.
    fn choose_mapper(&self, devices: &mut Devices, examined: &[Examined]) -> Decided<Mapper> {
        let runtime = &self.pod.runtime;
        if self.has_wrapper {
            return Ok(Mapper::Shim);
        }
        let is_runtimes = devices.injected_by == Injector::Runtime;
        let unaided = if is_runtimes && runtime.maps_cdi_mounts {
            Mapper::RuntimeMapsAll
        } else {
            Mapper::RuntimeMapsNone
        };
        let loses_nothing =
            |one: &Examined| matches!(one.facts.route(unaided), Route::IdMapped | Route::Unmapped);
        if is_runtimes && examined.iter().all(loses_nothing) {
            return Ok(unaided);
        }
        // A CRI mount has only its top id-mapped.
        let fields_can = runtime.id_mapped_mounts
            && examined.iter().all(|one| one.found.submounts.is_empty())
            && first_inexpressible(&devices.edits, self.facts)?.is_none();
        if !fields_can {
            return Ok(unaided);
        }
        devices.injected_by = Injector::CriFields;
        devices.likely_failure = None;
        Ok(Mapper::Shim)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Case;
    use crate::userns::high_ids::Ownership;

    /// A driver's directory that only root may read.
    fn driver(version: &str, options: &[&str]) -> Case {
        let mount = json!({"hostPath": "/driver", "containerPath": "/lib", "options": options});
        let case = Case::isolated().on("containerd", version);
        let mut case = case.with_cdi(json!({"mounts": [mount]}));
        case.node.device("/driver", 0, 0o750);
        case.node.finding("/driver").ownership = Some(Ownership {
            uid: 0,
            gid: 0,
            mode: 0o040_750,
        });
        case
    }

    #[test]
    fn whoever_can_map_a_closed_directory_does() {
        for (case, injector, by_wrapper) in [
            (driver("2.4.0", &["bind"]), Injector::Runtime, false),
            (driver("2.1.9", &["bind"]), Injector::CriFields, false),
            (
                driver("2.1.9", &["bind"]).with_wrapper(),
                Injector::Runtime,
                true,
            ),
        ] {
            let devices = case.plan().devices.unwrap();
            assert_eq!(devices.mounts.id_mapped, ["/lib"]);
            assert_eq!(devices.injected_by, injector);
            assert_eq!(devices.mounts.by_wrapper, by_wrapper);
        }
        driver("2.1.9", &["bind", "nosuid"]).refused_for("is closed to its user namespace");
    }

    #[test]
    fn one_that_cannot_be_mapped_goes_through_fuse_or_is_refused() {
        let mut case = driver("2.4.0", &["bind", "nosuid"]);
        case.node.finding("/driver").verdict = Verdict::Unsupported("overlay".into());
        case.refused_for("which containerd 2.4.0 would insist on");

        let mut case = case.with_wrapper();
        let mut decision = case.decide().unwrap();
        decision.fuse_volumes[0].set_mount_point("/layer".into(), &mut decision.plan);
        assert_eq!(
            decision.plan.devices.unwrap().mounts.layered["/lib"],
            "/layer"
        );

        case.node.lacks_fuse = true;
        case.refused_for("cannot be id-mapped or served by a FUSE layer");
    }
}
