//! The part of a plan that gives a container its CDI devices.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{fmt, io};

use cri_shim_agent::devices::Injector;
use cri_shim_agent::text::joined;
use cri_shim_cdi::{ContainerEdits, DeviceName, NodeKind};
use nix::sys::stat::{major, minor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Applied, Part, Target};
use crate::json::{Malformed, object_at};
use crate::verify::{Cgroup, Process};
use crate::{Report, cdi_edits};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Devices {
    pub names: Vec<DeviceName>,
    pub injected_by: Injector,
    pub edits: ContainerEdits,
    /// Why the runtime may fail to inject them; added to its error if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
    #[serde(default, skip_serializing_if = "MountMapping::is_empty")]
    pub mounts: MountMapping,
}

/// How the devices' bind mounts reach a container in a user namespace, by their paths in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MountMapping {
    pub id_mapped: Vec<String>,
    /// Their files show as nobody's, and the container may do what all users may.
    pub unmapped: Vec<String>,
    /// With the mount of the FUSE layer that takes the place of each one's source.
    pub layered: BTreeMap<String, String>,
    /// The wrapper makes them so, whoever injects them.
    pub by_wrapper: bool,
}

impl MountMapping {
    pub fn is_empty(&self) -> bool {
        self.id_mapped.is_empty() && self.unmapped.is_empty() && self.layered.is_empty()
    }
}

impl Devices {
    fn wrapper_injects(&self) -> bool {
        self.injected_by == Injector::Wrapper
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let injector = match self.injected_by {
            Injector::Runtime => "the runtime",
            Injector::Wrapper => "the wrapper",
            Injector::CriFields => "CRI fields",
        };
        write!(f, "devices {} (by {injector})", joined(&self.names, ", "))?;
        // A driver may have a hundred libraries, so they are only counted.
        for (count, how) in [
            (self.mounts.id_mapped.len(), "id-mapped"),
            (self.mounts.unmapped.len(), "unmapped"),
            (self.mounts.layered.len(), "through a FUSE layer"),
        ] {
            if count > 0 {
                write!(f, ", {count} of their mounts {how}")?;
            }
        }
        Ok(())
    }
}

impl Part for Devices {
    fn name(&self) -> &'static str {
        "cdi"
    }

    fn fits_format_1(&self) -> bool {
        self.mounts.is_empty()
    }

    fn is_edit(&self) -> bool {
        self.injected_by != Injector::Runtime || self.needs_wrapper()
    }

    fn is_counted(&self) -> bool {
        true
    }

    fn needs_wrapper(&self) -> bool {
        self.wrapper_injects() || self.mounts.by_wrapper
    }
}

impl Applied for Devices {
    fn edit_config(&self, config: &mut Value, _: &Target<'_>) -> Result<(), Malformed> {
        if self.wrapper_injects() {
            cdi_edits::apply(config, &self.edits)?;
        }
        if self.mounts.by_wrapper {
            cdi_edits::remap(config, &self.edits.mounts, &self.mounts)?;
        }
        Ok(())
    }

    fn edit_update(&self, resources: &mut Value) -> Result<(), Malformed> {
        if self.wrapper_injects() {
            // crun would replace the device rules with this list, which lacks ours.
            object_at(resources, &[])?.remove("devices");
        }
        Ok(())
    }

    fn edit_process(&self, process: &mut Value) -> Result<(), Malformed> {
        if self.wrapper_injects() {
            cdi_edits::apply_to_process(process, &self.edits)?;
        }
        Ok(())
    }

    fn shows_in_process(&self) -> bool {
        true
    }

    fn verify_process(
        &self,
        process: &Process,
        _: &Cgroup<'_>,
        report: &mut Report,
    ) -> io::Result<()> {
        let edits = &self.edits;
        // Of several nodes at one path, the last is the one that is made.
        let nodes: BTreeMap<_, _> = edits
            .device_nodes
            .iter()
            .map(|node| (&node.path, node))
            .collect();
        for (path, node) in nodes {
            let Some(file) = process.find(path)? else {
                report.lacking.push(format!("it has no device {path}"));
                continue;
            };
            let found = file.metadata()?;
            let numbers = [major(found.rdev()), minor(found.rdev())].map(i128::from);
            let planned = [node.major, node.minor].map(|n| i128::from(n.unwrap_or_default()));
            let same = match node.kind {
                Some(NodeKind::Fifo) => found.file_type().is_fifo(),
                Some(NodeKind::Block) => found.file_type().is_block_device() && numbers == planned,
                _ => found.file_type().is_char_device() && numbers == planned,
            };
            if !same {
                let [major, minor] = planned;
                report
                    .lacking
                    .push(format!("its {path} is not device {major}:{minor}"));
            }
        }
        let table = (!self.mounts.is_empty())
            .then(|| process.mounts())
            .transpose()?;
        for path in edits.mounts.iter().map(|mount| &mount.container_path) {
            let Some(file) = process.find(path)? else {
                report.lacking.push(format!("it has no mount {path}"));
                continue;
            };
            let Some(table) = &table else {
                continue;
            };
            if self.mounts.id_mapped.contains(path) && !table.is_id_mapped(&file)? {
                report.lacking.push(format!(
                    "its devices' mount {path} is not id-mapped, which takes runc 1.2 or crun 1.9"
                ));
            }
            if self.mounts.layered.contains_key(path) && !table.is_layer(&file)? {
                report.lacking.push(format!(
                    "its devices' mount {path} does not come through its FUSE layer"
                ));
            }
        }
        Ok(())
    }
}
