//! A container's user namespace and id-mapped volumes, in its OCI documents and in the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use cri_shim_agent::plan::UserNamespace;
use cri_shim_agent::text::joined;
use cri_shim_agent::userns::{IdMapping, IdSpan, host_id};
use nix::sys::stat::{SFlag, fstat};
use serde_json::{Value, json};

use super::{Applied, Target, adjustments, privileged};
use crate::json::{Malformed, array_at, object_at};
use crate::verify::{Cgroup, Process};
use crate::{Report, RuntimeId};

/// In the error for a container that the runtime would put outside its pod's user namespace.
pub const LOST_USER_NAMESPACE: &str = "the runtime has lost its pod's user namespace";

/// Files that containerd binds into every container. Its 2.x maps them; 1.7 does not.
const SANDBOX_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

/// Whether this `config.json` puts its container into the planned user namespace.
pub fn is_in_config(planned: &UserNamespace, config: &Value) -> bool {
    let linux = &config["linux"];
    let mut namespaces = linux["namespaces"].as_array().into_iter().flatten();
    let Some(user) = namespaces.find(|namespace| namespace["type"] == "user") else {
        return false;
    };
    let agrees = |key: &str, spans| match &linux[key] {
        // One that is joined has its ids already.
        Value::Null => user["path"].is_string(),
        stated => *stated == oci_mappings(spans),
    };
    agrees("uidMappings", &planned.mapping.uids) && agrees("gidMappings", &planned.mapping.gids)
}

impl Applied for UserNamespace {
    fn edit_config(&self, config: &mut Value, target: &Target<'_>) -> Result<(), Malformed> {
        if self.mounts_by_wrapper {
            map_mounts(config, self, target.id)?;
        }
        if self.unmaps_image_volumes {
            unmap_image_volumes(config, &self.mapping, target.id)?;
        }
        if self.is_repaired() {
            super::runtime_files::hand_over(config, self);
        }
        if let Some(planned) = &self.privileged {
            privileged::edit_config(planned, config)?;
        }
        adjustments::edit_config(&self.adjustments, config)
    }

    fn edit_update(&self, resources: &mut Value) -> Result<(), Malformed> {
        // crun would replace the rules with the runtime's own copy, which lacks the wrapper's.
        if self.privileged.is_some() {
            object_at(resources, &[])?.remove("devices");
        }
        Ok(())
    }

    fn edit_process(&self, process: &mut Value) -> Result<(), Malformed> {
        if self.privileged.is_some() {
            privileged::edit_process(process, &[])?;
        }
        adjustments::edit_process(&self.adjustments, process, &[])
    }

    fn prepare_to_exec(&self) -> io::Result<()> {
        give_pipe_to_root(io::stdin().as_fd(), &self.mapping)?;
        give_pipe_to_root(io::stdout().as_fd(), &self.mapping)?;
        give_pipe_to_root(io::stderr().as_fd(), &self.mapping)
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
        let mapping = &self.mapping;
        for (name, own, allowed) in [
            ("uid_map", "Uid", &mapping.uids),
            ("gid_map", "Gid", &mapping.gids),
        ] {
            // Within, not equal: the container may since have entered a namespace of its own.
            let within = |span: &IdSpan| {
                allowed
                    .iter()
                    .any(|a| a.host <= span.host && span.host_end() <= a.host_end())
            };
            let mut held = process.id_map(name)?;
            if held.is_empty() {
                // A namespace that is not mapped yet shows nothing, so the process's own ids decide.
                held = process.ids(own)?;
            }
            if !held.iter().all(within) {
                report.unisolated.push(format!(
                    "its {name} has host ids {} in place of {}",
                    joined(held, ", "),
                    joined(allowed, ", "),
                ));
            }
        }
        adjustments::verify(&self.adjustments, process, mapping, report)?;
        let mounts = process.mounts()?;
        for path in &self.layered {
            let served = process.find(path)?.map(|file| mounts.is_layer(&file));
            if served.transpose()? != Some(true) {
                report.lacking.push(format!(
                    "its volume {path} does not come through its FUSE layer"
                ));
            }
        }
        for path in self.mounts.iter().map(|mount| &mount.path) {
            let mapped = process.find(path)?.map(|file| mounts.is_id_mapped(&file));
            if mapped.transpose()? != Some(true) {
                report.lacking.push(format!(
                    "its volume {path} is not id-mapped, which takes runc 1.2 or crun 1.9"
                ));
            }
        }
        Ok(())
    }
}

fn map_mounts(config: &mut Value, plan: &UserNamespace, id: &RuntimeId) -> Result<(), Malformed> {
    for mount in array_at(config, &["mounts"])? {
        let Value::Object(mount) = mount else {
            return Err(Malformed::new(&["mounts"], "a list of objects"));
        };
        let text = |key| mount.get(key).and_then(Value::as_str).unwrap_or_default();
        let destination = Path::new(text("destination"));
        if plan
            .unmapped
            .iter()
            .chain(&plan.layered)
            .any(|path| destination == Path::new(path))
        {
            continue;
        }
        let planned = plan
            .mounts
            .iter()
            .find(|m| destination == Path::new(&m.path));
        let source = text("source");
        let made_by_runtime = SANDBOX_FILES.iter().any(|f| destination == Path::new(f))
            || (is_image_volume(source, id) && !is_shifted(source, &plan.mapping.uids));
        let mapping = match planned {
            Some(planned) => &planned.mapping,
            None if made_by_runtime => &plan.mapping,
            None => continue,
        };
        mount.insert("uidMappings".into(), oci_mappings(&mapping.uids));
        mount.insert("gidMappings".into(), oci_mappings(&mapping.gids));
    }
    Ok(())
}

fn unmap_image_volumes(
    config: &mut Value,
    mapping: &IdMapping,
    id: &RuntimeId,
) -> Result<(), Malformed> {
    for mount in array_at(config, &["mounts"])?
        .iter_mut()
        .filter_map(Value::as_object_mut)
    {
        let source = mount
            .get("source")
            .and_then(Value::as_str)
            .unwrap_or_default();
        if is_image_volume(source, id) && is_shifted(source, &mapping.uids) {
            mount.retain(|key, _| key != "uidMappings" && key != "gidMappings");
        }
    }
    Ok(())
}

fn is_image_volume(source: &str, id: &RuntimeId) -> bool {
    source.contains(&format!("/containers/{id}/volumes/"))
}

/// Before 2.1.5, containerd fills an image's volume from a shifted view of the image, owners included.
/// Mapped on top of that, the files would belong to nobody.
fn is_shifted(source: &str, uids: &[IdSpan]) -> bool {
    let owner = Path::new(source).metadata().map(|file| file.uid());
    owner.is_ok_and(|uid| uids.iter().any(|span| span.has_host_id(uid)))
}

fn oci_mappings(spans: &[IdSpan]) -> Value {
    let mapping = |span: &IdSpan| json!({"containerID": span.container, "hostID": span.host, "size": span.count});
    spans.iter().map(mapping).collect()
}

/// Our standard streams are the container's. It can reopen `/dev/stdout` only if it owns the pipe.
fn give_pipe_to_root(stream: BorrowedFd<'_>, mapping: &IdMapping) -> io::Result<()> {
    // Anything but a pipe is shared with the host, as /dev/null is.
    let file = fstat(stream)?;
    if SFlag::from_bits_truncate(file.st_mode) & SFlag::S_IFMT == SFlag::S_IFIFO && file.st_uid == 0
    {
        fchown(stream, host_id(&mapping.uids, 0), host_id(&mapping.gids, 0))?;
    }
    Ok(())
}
