//! Hands a container's cgroups to its pod's root, without the files that hold its limits.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cri_shim_agent::mountinfo::Line;
use cri_shim_agent::plan::CGROUP_MOUNT;

use crate::RuntimeId;
use crate::verify::{MountTable, Process};
use crate::wrapper::read_only::about;

/// The kernel's list of the files that the manager of a v2 cgroup must own.
const V2_DELEGATED: &str = "/sys/kernel/cgroup/delegate";
const V1_DELEGATED: &str = "cgroup.procs tasks";
const MAX_DESCENDANTS: &str = "cgroup.max.descendants";

/// A container's cgroup in each hierarchy that the node has mounted.
pub(super) struct Cgroups(Vec<Cgroup>);

struct Cgroup {
    /// It is empty in the v2 hierarchy.
    controllers: String,
    /// The hierarchy's filesystem, as mountinfo numbers it.
    device: String,
    /// Within the hierarchy.
    path: PathBuf,
    /// Among the node's mounts.
    dir: PathBuf,
    /// It is false in a v1 hierarchy that the OCI runtime does not manage, such as `misc`.
    is_own: bool,
}

impl Cgroups {
    pub(super) fn of(process: &Process, id: &RuntimeId) -> io::Result<Self> {
        let table = MountTable::own()?;
        let mounts = Vec::from_iter(table.lines().filter(is_cgroup));
        let membership = process.read("cgroup")?;
        let cgroups = membership
            .lines()
            .filter_map(|line| Cgroup::of(line, &mounts, id));
        Ok(Self(cgroups.collect()))
    }

    /// Each cgroup filesystem that the container has must begin at its own cgroup.
    pub(super) fn verify_mounts(&self, mounts: &MountTable) -> io::Result<()> {
        let mut has_own = false;
        for mount in mounts.lines().filter(is_cgroup) {
            let is_it = |own: &&Cgroup| own.device == mount.device && own.path == mount.root();
            let Some(cgroup) = self.0.iter().find(is_it) else {
                let point = mount.point();
                return Err(io::Error::other(format!(
                    "its {} shows the node's cgroups; remove that mount",
                    point.display()
                )));
            };
            has_own |= cgroup.is_own && mount.options.starts_with("rw");
        }
        if !has_own {
            return Err(io::Error::other(format!(
                "it cannot write to its {CGROUP_MOUNT}"
            )));
        }
        Ok(())
    }

    /// `root` is the host's uid and gid of the pod's root.
    pub(super) fn delegate(&self, root: (u32, u32), max_cgroups: Option<u32>) -> io::Result<()> {
        let mut own = self.0.iter().filter(|cgroup| cgroup.is_own);
        own.try_for_each(|cgroup| {
            cgroup
                .delegate(root, max_cgroups)
                .map_err(about(&cgroup.dir))
        })
    }

    /// The directory of the cgroup that decides which devices the container may open.
    pub(super) fn of_devices(&self) -> io::Result<&Path> {
        let with = |controllers| {
            self.0
                .iter()
                .find(|c| c.is_own && c.controllers == controllers)
        };
        let cgroup = with("devices").or_else(|| with(""));
        let cgroup = cgroup.ok_or_else(|| io::Error::other("it has no device cgroup"))?;
        Ok(&cgroup.dir)
    }
}

impl Cgroup {
    /// `line` is one of `/proc/PID/cgroup`, and `mounts` are the node's.
    fn of(line: &str, mounts: &[Line<'_>], id: &RuntimeId) -> Option<Self> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_its_hierarchy = |mount: &&Line<'_>| match controllers.split(',').next() {
            None | Some("") => mount.filesystem() == "cgroup2",
            Some(first) => mount.filesystem_options().any(|option| option == first),
        };
        let mut usual = mounts
            .iter()
            .filter(|m| m.point().starts_with(CGROUP_MOUNT));
        let mount = usual.rfind(is_its_hierarchy)?;
        Some(Self {
            controllers: controllers.into(),
            device: mount.device.into(),
            path: path.into(),
            dir: mount
                .point()
                .join(Path::new(path).strip_prefix(mount.root()).ok()?),
            is_own: path.contains(id.as_str()),
        })
    }

    fn delegate(&self, (uid, gid): (u32, u32), max_cgroups: Option<u32>) -> io::Result<()> {
        let is_v2 = self.controllers.is_empty();
        if let Some(most) = max_cgroups.filter(|_| is_v2) {
            fs::write(self.dir.join(MAX_DESCENDANTS), most.to_string())?;
        }
        let delegated = if is_v2 {
            fs::read_to_string(V2_DELEGATED)?
        } else {
            V1_DELEGATED.into()
        };
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let file = entry.metadata()?;
            if delegated.split_whitespace().any(|listed| name == listed) {
                chown(entry.path(), Some(uid), Some(gid))?;
            } else if file.uid() != 0 || is_writable_by_others(&name, file.mode()) {
                let name = name.display();
                return Err(io::Error::other(format!("its pod could write to {name}")));
            }
        }
        chown(&self.dir, Some(uid), Some(gid))
    }
}

/// cgroup v1 lets anybody register for the memory events that they may read.
fn is_writable_by_others(name: &std::ffi::OsStr, mode: u32) -> bool {
    mode & 0o022 != 0 && name != "cgroup.event_control"
}

fn is_cgroup(mount: &Line<'_>) -> bool {
    matches!(&*mount.filesystem(), "cgroup" | "cgroup2")
}

#[cfg(test)]
mod tests {
    use cri_shim_agent::mountinfo;

    use super::*;

    const NODE: &str = "\
1 0 0:30 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
2 0 0:31 / /sys/fs/cgroup/misc rw - cgroup cgroup rw,misc
3 0 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
4 0 0:32 / /run/other rw - cgroup2 cgroup2 rw
";

    fn cgroups() -> Cgroups {
        let mounts = Vec::from_iter(mountinfo::lines(NODE.as_bytes()));
        let id = "c1".parse().unwrap();
        let lines = [
            "3:pids:/pod/c1",
            "2:cpu,cpuacct:/pod/c1",
            "1:misc:/",
            "0::/pod/c1",
        ];
        let found = lines
            .iter()
            .filter_map(|line| Cgroup::of(line, &mounts, &id));
        Cgroups(found.collect())
    }

    #[test]
    fn a_cgroup_that_the_container_shares_is_not_its_own() {
        let found = cgroups().0.into_iter().map(|c| (c.dir, c.is_own));
        assert_eq!(
            Vec::from_iter(found),
            [
                ("/sys/fs/cgroup/cpu,cpuacct/pod/c1".into(), true),
                ("/sys/fs/cgroup/misc".into(), false),
                ("/sys/fs/cgroup/unified/pod/c1".into(), true),
            ]
        );
    }

    #[test]
    fn a_mount_must_begin_at_its_cgroup_and_be_writable() {
        let own = "1 0 0:32 /pod/c1 /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
        let nodes = format!("{own}2 0 0:32 / /host ro - cgroup2 cgroup2 rw\n");
        let verify = |table: &str| cgroups().verify_mounts(&MountTable::of_text(table));
        verify(own).unwrap();
        let refusal = |table: &str| verify(table).unwrap_err().to_string();
        assert!(refusal(&nodes).starts_with("its /host shows the node's cgroups"));
        assert!(refusal(&own.replacen("rw", "ro", 1)).starts_with("it cannot write"));
    }
}
