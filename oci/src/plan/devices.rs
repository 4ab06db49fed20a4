//! A container's CDI devices, in its OCI documents and in the kernel.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use cri_shim_agent::plan::Devices;
use cri_shim_cdi::NodeKind;
use nix::sys::stat::{major, minor};
use serde_json::Value;

use super::{Applied, Target};
use crate::json::{Malformed, object_at};
use crate::verify::{Cgroup, Process};
use crate::{Report, cdi_edits};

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
