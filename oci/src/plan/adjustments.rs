//! The adjustments for a user namespace, in a container's OCI documents and in the kernel.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cri_shim_agent::plan::{Adjustments, TUN, Tun};
use cri_shim_agent::userns::IdMapping;
use serde_json::{Value, json};

use crate::Report;
use crate::json::{Malformed, array_at};
use crate::verify::Process;

pub(super) fn edit_config(planned: &Adjustments, config: &mut Value) -> Result<(), Malformed> {
    for path in &planned.with_submounts {
        let is_it = |mount: &&mut Value| {
            mount["destination"].as_str().map(Path::new) == Some(Path::new(path))
        };
        for mount in array_at(config, &["mounts"])?.iter_mut().filter(is_it) {
            let options = array_at(mount, &["options"])?;
            options.retain(|option| option != "idmap" && option != "ridmap");
            options.push("ridmap".into());
        }
    }
    if planned.tun == Some(Tun::ByWrapper) {
        let devices = array_at(config, &["linux", "devices"])?;
        if !devices.iter().any(|device| device["path"] == TUN) {
            devices.push(json!({
                "path": TUN, "type": "c", "major": 10, "minor": 200,
                "fileMode": 0o666, "uid": 0, "gid": 0,
            }));
        }
    }
    if let Some(name) = &planned.domain_name {
        config["domainname"] = json!(name);
    }
    if planned.fails_syncfs {
        super::seccomp::withdraw(config, "syncfs")?;
    }
    edit_process(planned, config, &["process"])
}

pub(super) fn edit_process(
    planned: &Adjustments,
    document: &mut Value,
    at: &[&str],
) -> Result<(), Malformed> {
    for (name, value) in &planned.rlimits {
        let rlimits = array_at(document, &[at, &["rlimits"]].concat())?;
        rlimits.retain(|limit| limit["type"] != *name);
        rlimits.push(json!({"type": name, "soft": value, "hard": value}));
    }
    Ok(())
}

pub(super) fn verify(
    planned: &Adjustments,
    process: &Process,
    mapping: &IdMapping,
    report: &mut Report,
) -> io::Result<()> {
    let is_pods = |uid| mapping.uids.iter().any(|span| span.has_host_id(uid));
    for (kind, paths) in [
        ("device", &planned.devices),
        ("image volume", &planned.image_volumes),
    ] {
        for path in paths {
            let found = process
                .find(path)?
                .map(|file| file.metadata())
                .transpose()?;
            if !found.is_some_and(|found| is_pods(found.uid())) {
                report.lacking.push(format!(
                    "its {kind} {path} does not belong to its user namespace"
                ));
            }
        }
    }
    if planned.tun.is_some() && process.find(TUN)?.is_none() {
        report.lacking.push(format!("it has no device {TUN}"));
    }
    Ok(())
}
