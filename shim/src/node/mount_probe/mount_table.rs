//! The node's mounts. From `/proc`, which unlike `statfs` answers without a filesystem's help.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) struct MountTable(Vec<Mount>);

pub(super) struct Mount {
    id: String,
    device: String,
    /// The directory of the filesystem that is mounted.
    root: PathBuf,
    pub(super) point: PathBuf,
    pub(super) filesystem: String,
    pub(super) is_id_mapped: bool,
}

impl MountTable {
    pub(super) fn read() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        let table = String::from_utf8_lossy(&table);
        Ok(Self(table.lines().filter_map(Mount::parse).collect()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    pub(super) fn mount_of(&self, file: &OwnedFd) -> io::Result<&Mount> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        let mount = self
            .0
            .iter()
            .find(|mount| Some(&*mount.id) == id.map(str::trim));
        mount.ok_or_else(|| io::Error::other("its mount is not in mountinfo"))
    }

    pub(super) fn points_below<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a Path> {
        let points = self.0.iter().map(|mount| mount.point.as_path());
        points.filter(move |&point| point != dir && point.starts_with(dir))
    }

    /// Where other mounts of the same filesystem show `path`, which is within `mount`.
    pub(super) fn other_paths(&self, mount: &Mount, path: &Path) -> Vec<PathBuf> {
        let in_filesystem = mount
            .root
            .join(path.strip_prefix(&mount.point).unwrap_or(path));
        let others = self
            .0
            .iter()
            .filter(|other| other.device == mount.device && other.id != mount.id);
        let shown = |other: &Mount| {
            Some(
                other
                    .point
                    .join(in_filesystem.strip_prefix(&other.root).ok()?),
            )
        };
        others.filter_map(shown).collect()
    }
}

impl Mount {
    fn parse(line: &str) -> Option<Self> {
        let (mount, superblock) = line.split_once(" - ")?;
        let [id, _, device, root, point, options, ..] = Vec::from_iter(mount.split(' '))[..] else {
            return None;
        };
        Some(Self {
            id: id.into(),
            device: device.into(),
            root: unescape(root),
            point: unescape(point),
            filesystem: superblock.split(' ').next()?.into(),
            is_id_mapped: options.contains("idmapped"),
        })
    }
}

fn unescape(path: &str) -> PathBuf {
    let escapes = [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ];
    let replace = |path: String, (escape, plain)| path.replace(escape, plain);
    escapes.into_iter().fold(path.into(), replace).into()
}
