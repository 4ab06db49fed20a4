//! A container's first process, as `/proc` shows it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};

use cri_shim_agent::cpu::CpuSet;
use cri_shim_agent::mountinfo::{self, Line};
use cri_shim_agent::userns::{IdSpan, id_map, layers};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat};
use nix::sys::stat::Mode;

/// Holds the process's `/proc` directory open, so that a reused pid cannot stand in for it.
pub(crate) struct Process(File);

impl Process {
    /// Opens `pid`, if it is in a cgroup of container `id`.
    pub(crate) fn open(pid: u32, id: &str) -> io::Result<Self> {
        let process = Self(File::open(format!("/proc/{pid}"))?);
        if !process.read("cgroup")?.contains(id) {
            return Err(io::Error::other(format!(
                "process {pid} is not the container's"
            )));
        }
        Ok(process)
    }

    /// Opens `pid`, if it runs and is in the same user namespace.
    pub(crate) fn peer(&self, pid: u32) -> Option<Self> {
        let other = Self(File::open(format!("/proc/{pid}")).ok()?);
        let user_namespace = |process: &Self| readlinkat(&process.0, "ns/user").ok();
        (other.is_alive() && user_namespace(&other)? == user_namespace(self)?).then_some(other)
    }

    fn open_entry(&self, name: &str, flags: OFlag) -> io::Result<OwnedFd> {
        Ok(openat(
            &self.0,
            name,
            flags | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?)
    }

    fn read_bytes(&self, name: &str) -> io::Result<Vec<u8>> {
        // These files state no size, and without room the reading would begin with 32 bytes.
        let mut bytes = Vec::with_capacity(8 << 10);
        File::from(self.open_entry(name, OFlag::O_RDONLY)?).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The text is lossy, because the name of a process or a cgroup need not be UTF-8.
    pub(crate) fn read(&self, name: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read_bytes(name)?).into_owned())
    }

    /// A process gives up its root before its mounts go, so this vouches for all earlier reads.
    /// It takes no descriptor, so a shortage of those does not pass for an exit.
    pub(crate) fn is_alive(&self) -> bool {
        readlinkat(&self.0, "root").is_ok()
    }

    pub(crate) fn has_changed_root(&self) -> bool {
        readlinkat(&self.0, "root").is_ok_and(|root| root != "/")
    }

    /// The lines of `uid_map` or `gid_map`.
    pub(crate) fn id_map(&self, name: &str) -> io::Result<Vec<IdSpan>> {
        id_map::parse(&self.read(name)?)
            .map_err(|line| io::Error::other(format!("{name} holds {line:?}")))
    }

    /// The host ids on the line `Uid` or `Gid` of its status.
    pub(crate) fn ids(&self, line: &str) -> io::Result<Vec<IdSpan>> {
        let span = |id: &str| {
            Ok(IdSpan {
                container: 0,
                host: id.parse().map_err(io::Error::other)?,
                count: 1,
            })
        };
        let ids = status_line(&self.read("status")?, line)?;
        let mut spans = ids
            .split_whitespace()
            .map(span)
            .collect::<io::Result<Vec<_>>>()?;
        spans.dedup();
        Ok(spans)
    }

    pub(crate) fn affinity(&self) -> io::Result<CpuSet> {
        affinity(&self.read("status")?)
    }

    pub(crate) fn parents_affinity(&self) -> io::Result<CpuSet> {
        let parent = status_line(&self.read("status")?, "PPid")?;
        affinity(&fs::read_to_string(format!("/proc/{parent}/status"))?)
    }

    /// A handle to `path` as the container sees it, links included; `None` if nothing is there.
    pub(crate) fn find(&self, path: &str) -> io::Result<Option<File>> {
        let root = self.open_entry("root", OFlag::O_PATH)?;
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        // A path with `..` fails with EAGAIN if any mount or rename happens on the node meanwhile.
        let mut attempts = (0..32).map(|_| openat2(&root, path, how));
        match attempts.find(|result| !matches!(result, Err(Errno::EAGAIN))) {
            Some(Ok(handle)) => Ok(Some(handle.into())),
            Some(Err(Errno::ENOENT | Errno::ENOTDIR)) => Ok(None),
            Some(Err(other)) => Err(other.into()),
            None => Err(Errno::EAGAIN.into()),
        }
    }

    /// `kind` is a name in `/proc/PID/ns`.
    pub(crate) fn namespace(&self, kind: &str) -> io::Result<OwnedFd> {
        self.open_entry(&format!("ns/{kind}"), OFlag::O_RDONLY)
    }

    pub(crate) fn mount_namespace(&self) -> io::Result<OwnedFd> {
        self.namespace("mnt")
    }

    /// The capabilities that it may ever have, one bit for each.
    pub(crate) fn bounding_capabilities(&self) -> io::Result<u64> {
        capabilities(&self.read("status")?, "CapBnd")
    }

    /// Whether it has a seccomp filter beyond those that it has inherited from the runtime.
    pub(crate) fn has_own_seccomp_filter(&self) -> io::Result<bool> {
        // A kernel without seccomp has no such line.
        let filters = |status: String| status_line(&status, "Seccomp_filters").ok();
        Ok(filters(self.read("status")?) != filters(fs::read_to_string("/proc/self/status")?))
    }

    pub(crate) fn mounts(&self) -> io::Result<MountTable> {
        self.read_bytes("mountinfo").map(MountTable)
    }
}

/// The effective capabilities of this process, one bit for each.
pub(crate) fn own_capabilities() -> io::Result<u64> {
    capabilities(&fs::read_to_string("/proc/self/status")?, "CapEff")
}

fn capabilities(status: &str, line: &str) -> io::Result<u64> {
    u64::from_str_radix(&status_line(status, line)?, 16).map_err(io::Error::other)
}

fn affinity(status: &str) -> io::Result<CpuSet> {
    status_line(status, "Cpus_allowed_list")?
        .parse()
        .map_err(io::Error::other)
}

fn status_line(status: &str, name: &str) -> io::Result<String> {
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let value = value.ok_or_else(|| io::Error::other(format!("its status has no {name}")))?;
    Ok(value.trim().to_owned())
}

pub(crate) struct MountTable(Vec<u8>);

impl MountTable {
    pub(crate) fn own() -> io::Result<Self> {
        fs::read("/proc/self/mountinfo").map(Self)
    }

    #[cfg(test)]
    pub(crate) fn of_text(text: &str) -> Self {
        Self(text.into())
    }

    pub(crate) fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        mountinfo::lines(&self.0)
    }

    /// The line of the mount that holds `file`.
    pub(crate) fn line_of(&self, file: &File) -> io::Result<Line<'_>> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        let id = mountinfo::mount_id(&info);
        let line = mountinfo::lines(&self.0).find(|line| Some(line.id) == id);
        line.ok_or_else(|| io::Error::other("its mount is not in mountinfo"))
    }

    pub(crate) fn options_of(&self, file: &File) -> io::Result<&str> {
        Ok(self.line_of(file)?.options)
    }

    pub(crate) fn is_id_mapped(&self, file: &File) -> io::Result<bool> {
        Ok(self.line_of(file)?.is_id_mapped())
    }

    /// The options of the filesystem that holds `file`, such as an overlay's directories.
    pub(crate) fn filesystem_options(&self, file: &File) -> io::Result<Vec<String>> {
        let options = self.line_of(file)?.filesystem_options();
        Ok(options.map(|option| option.display().to_string()).collect())
    }

    pub(crate) fn is_layer(&self, file: &File) -> io::Result<bool> {
        Ok(self.line_of(file)?.filesystem() == layers::FILESYSTEM)
    }
}
