//! What a runtime makes for a container as the node's root, and forgets to hand to its user namespace.
//!
//! The container runs without these repairs as it would without the wrapper, so a failure is no
//! reason to refuse it.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use cri_shim_agent::plan::UserNamespace;
use cri_shim_agent::userns::{IdMapping, IdSpan, host_id};
use nix::mount::{MsFlags, mount};
use serde_json::Value;

pub(super) fn hand_over(config: &Value, plan: &UserNamespace) {
    if let Some(shm) = own_shm(config, plan) {
        let IdMapping { uids, gids } = &plan.mapping;
        let _ = lchown(shm, host_id(uids, 0), host_id(gids, 0));
        // runc takes `noexec` off for a plain pod. In a user namespace the kernel locks that flag.
        let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        let none = None::<&str>;
        let _ = mount(none, shm, none, flags, none);
    }
    if let Some(root) = config["root"]["path"].as_str() {
        shift_new_directories(Path::new(root), &plan.mapping);
    }
}

/// The source of `/dev/shm`, if that is the tmpfs which the runtime has made for this pod.
fn own_shm<'a>(config: &'a Value, plan: &UserNamespace) -> Option<&'a str> {
    let mapped = plan.mounts.iter().map(|mount| &mount.path);
    let mut requested = mapped.chain(&plan.unmapped).chain(&plan.layered);
    if requested.any(|path| Path::new(path) == Path::new("/dev/shm")) {
        return None;
    }
    // The sandbox's id is the runtime's own annotation, which a pod cannot set.
    let sandbox = |key: &str| config["annotations"][key].as_str().unwrap_or_default();
    let endings = [
        format!("/sandboxes/{}/shm", sandbox("io.kubernetes.cri.sandbox-id")),
        format!("/{}/userdata/shm", sandbox("io.kubernetes.cri-o.SandboxID")),
    ];
    (config["mounts"].as_array()?.iter())
        .filter(|mount| mount["destination"] == "/dev/shm")
        .filter_map(|mount| mount["source"].as_str())
        .find(|source| endings.iter().any(|ending| source.ends_with(ending)))
}

/// CRI-O makes the working directory and each `VOLUME` that the image lacks, and gives them the
/// container's ids as if those were the node's. Before the start, the overlay's upper directory
/// holds only what CRI-O has written.
fn shift_new_directories(root: &Path, mapping: &IdMapping) {
    if !root.is_absolute() || !root.ends_with("merged") {
        return;
    }
    let upper = root.with_file_name("diff");
    let mut unvisited = vec![PathBuf::new()];
    while let Some(parent) = unvisited.pop() {
        let entries = fs::read_dir(upper.join(&parent)).into_iter().flatten();
        for entry in entries.flatten() {
            // This does not follow a link, so no path leaves the container's root.
            let Some(found) = entry.metadata().ok().filter(fs::Metadata::is_dir) else {
                continue;
            };
            let directory = parent.join(entry.file_name());
            let uid = shifted(&mapping.uids, found.uid());
            let gid = shifted(&mapping.gids, found.gid());
            if uid.or(gid).is_some() {
                let _ = lchown(root.join(&directory), uid, gid);
            }
            unvisited.push(directory);
        }
    }
}

/// `None` for an id that is the pod's already.
fn shifted(spans: &[IdSpan], id: u32) -> Option<u32> {
    host_id(spans, id).filter(|_| !spans.iter().any(|span| span.has_host_id(id)))
}
