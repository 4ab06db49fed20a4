//! A container's first process, as `/proc` shows it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};

use cri_shim_agent::cpu::CpuSet;
use cri_shim_agent::userns::{IdSpan, layers};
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

    fn open_entry(&self, name: &str, flags: OFlag) -> io::Result<OwnedFd> {
        Ok(openat(
            &self.0,
            name,
            flags | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?)
    }

    fn read(&self, name: &str) -> io::Result<String> {
        // These files state no size, and without room the reading would begin with 32 bytes.
        let mut bytes = Vec::with_capacity(8 << 10);
        File::from(self.open_entry(name, OFlag::O_RDONLY)?).read_to_end(&mut bytes)?;
        // Lossy, because mountinfo holds paths, which need not be UTF-8.
        Ok(String::from_utf8_lossy(&bytes).into_owned())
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
        let span = |line: &str| {
            let numbers: Result<Vec<u32>, _> = line.split_whitespace().map(str::parse).collect();
            match numbers.as_deref() {
                Ok(&[container, host, count]) => Ok(IdSpan {
                    container,
                    host,
                    count,
                }),
                _ => Err(io::Error::other(format!("{name} holds {line:?}"))),
            }
        };
        self.read(name)?.lines().map(span).collect()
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

    pub(crate) fn mount_namespace(&self) -> io::Result<OwnedFd> {
        self.open_entry("ns/mnt", OFlag::O_RDONLY)
    }

    pub(crate) fn mounts(&self) -> io::Result<MountTable> {
        self.read("mountinfo").map(MountTable)
    }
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

pub(crate) struct MountTable(String);

impl MountTable {
    pub(crate) fn own() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        Ok(Self(String::from_utf8_lossy(&table).into_owned()))
    }

    /// The line of the mount that holds `file`.
    fn line_of(&self, file: &File) -> io::Result<&str> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        let mount_id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        let line = self
            .0
            .lines()
            .find(|line| line.split(' ').next() == mount_id.map(str::trim));
        line.ok_or_else(|| io::Error::other("its mount is not in mountinfo"))
    }

    pub(crate) fn options_of(&self, file: &File) -> io::Result<&str> {
        Ok(self.line_of(file)?.split(' ').nth(5).unwrap_or_default())
    }

    pub(crate) fn is_id_mapped(&self, file: &File) -> io::Result<bool> {
        let options = self.options_of(file)?;
        Ok(options.split(',').any(|option| option == "idmapped"))
    }

    /// Those of the filesystem that holds `file`, such as an overlay's directories.
    pub(crate) fn filesystem_options(&self, file: &File) -> io::Result<Vec<String>> {
        let options = self.line_of(file)?.rsplit(' ').next().unwrap_or_default();
        let unescaped = options
            .split(',')
            .map(|option| option.replace("\\040", " "));
        Ok(unescaped.collect())
    }

    pub(crate) fn is_layer(&self, file: &File) -> io::Result<bool> {
        let superblock = self.line_of(file)?.split(" - ").nth(1).unwrap_or_default();
        Ok(superblock.split(' ').next() == Some(layers::FILESYSTEM))
    }
}
