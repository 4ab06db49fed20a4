//! CDI bind mounts in a user namespace. They are probed as volumes are.

use std::collections::BTreeMap;
use std::path::Path;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::Injector;
use cri_shim_agent::devices::mounts::{Mapper, MountFacts, Route};
use cri_shim_oci::plan::{Devices, UserNamespace};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{ContainerConfig, Mount};

use super::cri_fields::{self, as_cri_mount, is_bind, replace_mounts};
use super::user_namespace::Isolated;
use crate::edits::edit::Edited;
use crate::edits::userns::rewrite::id_mappings;
use crate::edits::userns::{examine, layer_for};
use crate::error::CallError;
use crate::node::mount_probe::{Finding, Verdict};

struct Probed {
    mount: Mount,
    found: Finding,
    facts: MountFacts,
}

impl Isolated<'_> {
    pub(super) async fn plan_mounts(
        &self,
        devices: &mut Devices,
        namespace: &mut UserNamespace,
    ) -> Result<(), CallError> {
        let probed = self.probe(devices).await?;
        let mapper = self.choose_mapper(devices, &probed);
        let planned = &mut devices.mounts;
        for Probed {
            mount,
            found,
            facts,
        } in probed
        {
            let (path, source) = (mount.container_path.clone(), &mount.host_path);
            let refusal = |fault: &str, way_out: &str| {
                Refusal::failed_precondition(format!(
                    "its CDI devices' mount {path} ({source}) {fault}"
                ))
                .way_out(format!("{way_out}"))
                .into()
            };
            let install = "install cri-shim-oci and re-create the pod";
            match facts.route(mapper) {
                Route::IdMapped => planned.id_mapped.push(path),
                Route::Unmapped => planned.unmapped.push(path),
                Route::Reduced(what) => {
                    namespace.adjustments.losses.push(format!("{what} {path}"));
                    planned.unmapped.push(path);
                }
                Route::Layer => {
                    let layer = layer_for(
                        self.layers,
                        self.pod,
                        self.container,
                        &mount,
                        &found,
                        namespace,
                    )
                    .await?;
                    planned.layered.insert(path, layer);
                }
                Route::Closed if mapper == Mapper::Shim => {
                    return Err(refusal(
                        "cannot be id-mapped or served by a FUSE layer, and not all users may read it",
                        "open it to them, or move it to a filesystem such as ext4, xfs or btrfs",
                    ));
                }
                Route::Closed => {
                    let runtime = &self.pod.runtime.name;
                    let fault = format!(
                        "is closed to its user namespace, because {runtime} does not id-map it"
                    );
                    return Err(refusal(&fault, install));
                }
                Route::Unmappable => {
                    let runtime = &self.pod.runtime.name;
                    let fault = format!("cannot be id-mapped, which {runtime} would insist on");
                    return Err(refusal(&fault, install));
                }
            }
        }
        planned.by_wrapper = self.has_wrapper && !planned.is_empty();
        Ok(())
    }

    /// Leaves out a mount that the kernel could not be asked about: it is the runtime's to refuse.
    async fn probe(&self, devices: &Devices) -> Result<Vec<Probed>, CallError> {
        // Of several mounts at one path, the last counts.
        let by_path = devices
            .edits
            .mounts
            .iter()
            .map(|mount| (&mount.container_path, mount));
        let mut binds = Vec::from_iter(BTreeMap::from_iter(by_path).into_values());
        binds.retain(|mount| is_bind(mount));
        let mounts = Vec::from_iter(binds.iter().map(|mount| as_cri_mount(mount)));
        let findings = examine(self.pod, &Vec::from_iter(&mounts)).await?;

        let mut probed = Vec::new();
        for ((bind, mount), mut found) in binds.into_iter().zip(mounts).zip(findings) {
            if !bind.options.iter().any(|option| option == "rbind") {
                found.submounts.clear();
            }
            let below = || found.submounts.iter().map(|(_, verdict)| verdict);
            let verdicts = || below().chain([&found.verdict]);
            let is_known = !matches!(found.verdict, Verdict::Unknown(_));
            let Some(owner) = found.ownership.filter(|_| is_known) else {
                continue;
            };
            let facts = MountFacts {
                is_mappable: verdicts().all(|verdict| *verdict == Verdict::Mappable),
                takes_a_layer: found.takes_a_layer() && Path::new(cri_shim_fuse::DEVICE).exists(),
                is_read_only: mount.readonly,
                owner,
            };
            probed.push(Probed {
                mount,
                found,
                facts,
            });
        }
        Ok(probed)
    }

    /// Without the wrapper, it takes the devices from a runtime that would get a mount wrong, if
    /// the request's own fields can do better.
    fn choose_mapper(&self, devices: &mut Devices, probed: &[Probed]) -> Mapper {
        let runtime = &self.pod.runtime;
        if self.has_wrapper {
            return Mapper::Shim;
        }
        let is_runtimes = devices.injected_by == Injector::Runtime;
        let unaided = if is_runtimes && runtime.maps_cdi_mounts {
            Mapper::RuntimeMapsAll
        } else {
            Mapper::RuntimeMapsNone
        };
        let is_whole = |probed: &Probed| {
            matches!(
                probed.facts.route(unaided),
                Route::IdMapped | Route::Unmapped
            )
        };
        // A CRI mount has only its top id-mapped.
        let fields_can = runtime.id_mapped_mounts
            && probed
                .iter()
                .all(|probed| probed.found.submounts.is_empty())
            && cri_fields::check(&devices.edits).is_ok();
        if !fields_can || is_runtimes && probed.iter().all(is_whole) {
            return unaided;
        }
        devices.injected_by = Injector::CriFields;
        devices.likely_failure = None;
        Mapper::Shim
    }
}

fn cri_mounts(devices: &Devices) -> impl Iterator<Item = Mount> {
    let mounts = devices.edits.mounts.iter().map(as_cri_mount);
    let by_path = BTreeMap::from_iter(mounts.map(|mount| (mount.container_path.clone(), mount)));
    by_path.into_values()
}

/// A layer's containers are known by their CRI mounts, so the request gets one for each layer. The
/// devices' own mount then takes its place.
pub(super) fn name_layers(config: &mut Editor<ContainerConfig>, devices: &Devices) -> Edited {
    let through_layer = |mount: Mount| {
        let host_path = devices.mounts.layered.get(&mount.container_path)?.clone();
        Some(Mount { host_path, ..mount })
    };
    replace_mounts(
        config,
        cri_mounts(devices).filter_map(through_layer).collect(),
    )
}

/// For devices that are injected through the request's own fields.
pub(super) fn map_in_request(
    config: &mut Editor<ContainerConfig>,
    devices: &Devices,
    namespace: Option<&UserNamespace>,
) -> Edited {
    let Some(UserNamespace { mapping, .. }) = namespace else {
        return Ok(());
    };
    let mapped = cri_mounts(devices)
        .filter(|mount| devices.mounts.id_mapped.contains(&mount.container_path))
        .map(|mount| Mount {
            uid_mappings: id_mappings(&mapping.uids).collect(),
            gid_mappings: id_mappings(&mapping.gids).collect(),
            ..mount
        });
    replace_mounts(config, mapped.collect())?;
    name_layers(config, devices)
}
