//! The node's mounts. They come from `/proc`, which unlike `statfs` answers without a filesystem's help.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cri_shim_agent::mountinfo::{self, Line};
use cri_shim_agent::userns::layers::below::MountBelow;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, open, statx};

pub(crate) const MOUNTINFO: &str = "/proc/self/mountinfo";

pub(crate) struct MountTable(pub(super) Vec<Mount>);

pub(super) struct Mount {
    pub(super) id: String,
    parent: String,
    pub(super) device: String,
    /// The directory of the filesystem that is mounted.
    pub(super) root: PathBuf,
    pub(super) point: PathBuf,
    /// The mount's options, such as `nosuid`, and its filesystem's `ro` or `rw`.
    options: String,
    /// A bind mount joins that of the mount which it is made from.
    pub(super) peer_group: Option<String>,
    pub(super) filesystem: String,
    pub(super) source: String,
    pub(super) is_id_mapped: bool,
}

impl MountTable {
    /// The paths are lossy, since they travel and are stored as JSON.
    pub(crate) fn read() -> io::Result<Self> {
        Ok(Self::parse(&String::from_utf8_lossy(&fs::read(MOUNTINFO)?)))
    }

    pub(super) fn parse(table: &str) -> Self {
        Self(mountinfo::lines(table.as_bytes()).map(Mount::new).collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    pub(super) fn mount_of(&self, file: &OwnedFd) -> io::Result<&Mount> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        let id = mountinfo::mount_id(&info);
        let mount = self.iter().find(|mount| Some(&*mount.id) == id);
        mount.ok_or_else(|| io::Error::other("its mount is not in mountinfo"))
    }

    /// `dir` has no link, no `.` or `..`, and no slash too many.
    pub(super) fn points_below<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a Path> {
        let points = self.0.iter().map(|mount| mount.point.as_path());
        // Both paths are plain, so their bytes rule most points out, far sooner than their components.
        let prefix = dir.as_os_str().as_encoded_bytes();
        let near =
            points.filter(move |point| point.as_os_str().as_encoded_bytes().starts_with(prefix));
        near.filter(move |&point| point != dir && point.starts_with(dir))
    }

    /// Where other mounts of the same filesystem show `path`, which is within `mount`.
    pub(super) fn other_paths(&self, mount: &Mount, path: &Path) -> Vec<PathBuf> {
        let others = self.others_showing(mount, path);
        others.map(|(_, path)| path).collect()
    }

    /// The same, each with its mount.
    pub(super) fn others_showing<'a>(
        &'a self,
        mount: &'a Mount,
        path: &Path,
    ) -> impl Iterator<Item = (&'a Mount, PathBuf)> + use<'a> {
        let in_filesystem = mount.in_filesystem(path);
        let others = self
            .0
            .iter()
            .filter(|other| other.device == mount.device && other.id != mount.id);
        others.filter_map(move |other| {
            let within = in_filesystem.strip_prefix(&other.root).ok()?;
            Some((other, other.point.iter().chain(within).collect()))
        })
    }

    /// The mount that holds `path`, and then those within `path`. It leaves out those that another
    /// hides, and those within that NFS makes and drops by itself.
    pub(super) fn visible_at(&self, path: &Path) -> Vec<&Mount> {
        let is_related = |m: &&Mount| m.point.starts_with(path) || path.starts_with(&m.point);
        let related = Vec::from_iter(self.0.iter().filter(is_related));
        // An automounter's own mount shows again whenever the real one has expired.
        let counts = |m: &&Mount| m.filesystem != "autofs" && m.is_visible(&related);
        let visible = related.iter().copied().filter(counts);
        let (holding, mut within): (Vec<_>, Vec<_>) =
            visible.partition(|mount| path.starts_with(&mount.point));
        within.retain(|mount| !self.is_automount(mount));
        within.sort_by_key(|mount| &mount.point);
        let holder = holding.into_iter().max_by_key(|mount| &mount.point);
        holder.into_iter().chain(within).collect()
    }

    /// [`Self::visible_at`], as a layer records it.
    pub(crate) fn below(&self, path: &Path) -> Vec<MountBelow> {
        let record = |mount: &Mount| MountBelow {
            point: mount.point.clone(),
            device: mount.device.clone(),
            root: mount.root.clone(),
        };
        self.visible_at(path).into_iter().map(record).collect()
    }

    /// The client mounts another filesystem of the server where a path crosses into it.
    pub(super) fn is_automount(&self, mount: &Mount) -> bool {
        let continues = |parent: &Mount| {
            parent.id == mount.parent
                && parent.is_nfs()
                && parent.in_filesystem(&mount.point) == mount.root
        };
        mount.is_nfs() && self.0.iter().any(continues)
    }

    /// Whether `path` is a directory or a program, on a mount that is `noexec`.
    pub(super) fn forbids_programs(&self, path: &Path) -> io::Result<bool> {
        let file = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if !self.mount_of(&file)?.has_option("noexec") {
            return Ok(false);
        }
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let mode = statx(&file, "", flags, StatxFlags::TYPE | StatxFlags::MODE)?.stx_mode;
        Ok(match FileType::from_raw_mode(mode.into()) {
            // The kernel's own filesystems hold no programs.
            FileType::Directory => !["proc", "sysfs", "cgroup", "cgroup2", "devtmpfs", "devpts"]
                .contains(&self.mount_of(&file)?.filesystem.as_str()),
            FileType::RegularFile => mode & 0o111 != 0,
            _ => false,
        })
    }
}

impl Mount {
    fn new(line: Line<'_>) -> Self {
        let access = line.filesystem_options().next().unwrap_or_default();
        let mut mount = Self {
            id: line.id.into(),
            parent: line.parent.into(),
            device: line.device.into(),
            root: line.root(),
            point: line.point(),
            options: format!("{},{}", line.options, access.display()),
            peer_group: line.peer_group.map(Into::into),
            filesystem: line.filesystem().into(),
            source: line.source().display().to_string(),
            is_id_mapped: line.is_id_mapped(),
        };
        // NFS gives `/` as the root of every mount, and the directory as part of the source.
        if let Some((_, directory)) = mount.source.split_once(":/").filter(|_| mount.is_nfs()) {
            mount.root = Path::new("/").join(directory);
        }
        mount
    }

    pub(super) fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|own| own == option)
    }

    fn is_nfs(&self) -> bool {
        matches!(&*self.filesystem, "nfs" | "nfs4")
    }

    fn in_filesystem(&self, path: &Path) -> PathBuf {
        (self.root).join(path.strip_prefix(&self.point).unwrap_or(path))
    }

    /// `all` holds at least the mounts at and above this one's point.
    fn is_visible(&self, all: &[&Self]) -> bool {
        let others = |of: &Self| {
            let id = of.id.clone();
            all.iter().filter(move |m| m.id != id && m.id != m.parent)
        };
        let is_covered = others(self).any(|m| m.parent == self.id && m.point == self.point);
        let is_hidden = |mount: &Self| {
            others(mount).any(|sibling| {
                sibling.parent == mount.parent
                    && sibling.point != mount.point
                    && mount.point.starts_with(&sibling.point)
            })
        };
        let parent = |mount: &&Self| all.iter().copied().find(|m| m.id == mount.parent);
        // The root may be its own parent.
        let mut chain = std::iter::successors(Some(self), parent).take(all.len());
        !is_covered && !chain.any(is_hidden)
    }
}
