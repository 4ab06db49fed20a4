//! Read-only mounts that a container cannot make writable, whatever its capabilities.
//!
//! An OCI runtime sets the read-only flag from within the pod's user namespace, so `SYS_ADMIN` in
//! any of the pod's containers can clear it again. The kernel locks the flag only when it copies a
//! mount from one user namespace to another, and a bind mount inherits that lock. So `create` binds
//! each source read-only, passes the binds through a user namespace, and gives the OCI runtime
//! those as its sources.
//!
//! They are mounted only in the OCI runtime's own mount namespace, which ends with it. The node
//! never sees them, and nothing has to unmount them.

mod mount_info;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cri_shim_agent::plan::UserNamespace;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{chroot, fchdir};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use serde_json::Value;

use crate::json::{Malformed, array_at};
use crate::verify::Process;

/// The argument with which the wrapper runs [`hold_namespaces`].
pub(super) const HOLD_NAMESPACES: &str = "--cri-shim-hold-namespaces";
/// The directory in the bundle that holds the new sources.
const SOURCES: &str = "cri-shim-read-only";

/// The read-only bind mounts of one `config.json`.
#[derive(Default)]
pub(super) struct Binds {
    dir: PathBuf,
    binds: Vec<Bind>,
}

struct Bind {
    source: PathBuf,
    /// What `config.json` now names in place of the source.
    locked: PathBuf,
    /// The filesystems that are mounted below the source come along.
    has_submounts: bool,
    /// They are read-only too, and later ones do not appear.
    covers_submounts: bool,
}

/// Points each read-only bind mount of `config` at a source that [`Binds::lock`] will make. `bundle`
/// has no links.
pub(super) fn take(
    config: &mut Value,
    planned: &UserNamespace,
    bundle: &Path,
) -> Result<Binds, Malformed> {
    let dir = bundle.join(SOURCES);
    let mut binds = Vec::new();
    for mount in array_at(config, &["mounts"])? {
        let options = mount["options"].as_array().cloned().unwrap_or_default();
        let has = |name: &str| options.iter().any(|option| option == name);
        let is_bind = mount["type"] == "bind" || has("bind") || has("rbind");
        let last_access = options.iter().rfind(|name| *name == "ro" || *name == "rw");
        let is_read_only = has("rro") || last_access.is_some_and(|name| name == "ro");
        let Some(source) = mount["source"].as_str().filter(|_| is_bind && is_read_only) else {
            continue;
        };
        let destination = Path::new("/").join(mount["destination"].as_str().unwrap_or_default());
        let is_here = |path: &String| Path::new("/").join(path) == destination;
        let bind = Bind {
            source: bundle.join(source),
            locked: dir.join(binds.len().to_string()),
            has_submounts: has("rbind"),
            covers_submounts: has("rro") || planned.unmapped.iter().any(is_here),
        };
        mount["source"] = bind.locked.to_string_lossy().into();
        binds.push(bind);
    }
    Ok(Binds { dir, binds })
}

impl Binds {
    /// Moves this thread, and so the OCI runtime that it becomes, into a mount namespace that has
    /// the new sources.
    pub(super) fn lock(&self) -> io::Result<()> {
        if self.binds.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&self.dir)?;
        // This comes first so that mountinfo lists the sources last, since runc takes the first
        // cgroup mount there.
        unshare(CloneFlags::CLONE_NEWNS)?;
        let sources = in_own_thread(|| self.locked_sources())?;
        // Only the bundle's mount stops propagating to the node, so hooks work as before.
        let mut attempts = self
            .dir
            .ancestors()
            .map(|dir| change(dir, MsFlags::MS_SLAVE));
        let at_mount_point = attempts.find(|outcome| *outcome != Err(Errno::EINVAL));
        at_mount_point.unwrap_or(Err(Errno::EINVAL))?;
        attach(&sources, &self.dir)
    }

    /// Returns them as one detached tree. It leaves this thread in another mount namespace.
    fn locked_sources(&self) -> io::Result<OwnedFd> {
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
        change(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SLAVE)?;
        // They are all copied first, since one of them may hold the bundle.
        let copy = |bind: &Bind| {
            detached_copy(&bind.source, bind.has_submounts).map_err(about(&bind.source))
        };
        let copies = self
            .binds
            .iter()
            .map(copy)
            .collect::<io::Result<Vec<_>>>()?;
        let name = Some("cri-shim");
        let tmpfs = Some("tmpfs");
        let options = Some("mode=0711");
        mount(name, &self.dir, tmpfs, MsFlags::empty(), options)?;
        for (bind, copy) in self.binds.iter().zip(copies) {
            bind.attach(copy.into()).map_err(about(&bind.source))?;
        }
        let mounts = mount_info::visible_mounts_below(&self.dir)?;
        for bind in &self.binds {
            bind.make_read_only(&mounts).map_err(about(&bind.source))?;
        }
        setns(copy_into_user_namespace()?, CloneFlags::CLONE_NEWNS)?;
        detached_copy(&self.dir, true)
    }
}

impl Bind {
    fn attach(&self, copy: File) -> io::Result<()> {
        if copy.metadata()?.is_dir() {
            fs::create_dir(&self.locked)?;
        } else {
            File::create_new(&self.locked)?;
        }
        attach(&copy.into(), &self.locked)?;
        if self.covers_submounts {
            change(&self.locked, MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
        }
        Ok(())
    }

    fn make_read_only(&self, mounts: &mount_info::Mounts) -> io::Result<()> {
        let flags = mounts.get(&self.locked).ok_or(Errno::ENOENT)?;
        remount(&self.locked, *flags | MsFlags::MS_RDONLY)?;
        if !self.covers_submounts {
            return Ok(());
        }
        for (point, flags) in mounts.iter().filter(|(at, _)| at.starts_with(&self.locked)) {
            match remount(point, *flags | MsFlags::MS_RDONLY) {
                // Another mount hides it, and the lock keeps that one in place.
                Ok(()) | Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EINVAL) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// Returns a copy of this thread's mount namespace that belongs to a new user namespace. That takes
/// another process, since the one that enters a user namespace can never leave it.
fn copy_into_user_namespace() -> io::Result<File> {
    let mut holder = Command::new("/proc/self/exe")
        .arg(HOLD_NAMESPACES)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let ready = holder.stdout.as_mut().map(|out| out.read_exact(&mut [0]));
    let namespace = File::open(format!("/proc/{}/ns/mnt", holder.id()));
    let output = holder.wait_with_output()?;
    if !matches!(ready, Some(Ok(()))) {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!(
            "cannot make a user namespace: {}",
            reason.trim()
        )));
    }
    namespace
}

/// The other process of [`copy_into_user_namespace`]. It stays until its standard input closes.
pub(super) fn hold_namespaces() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
    writeln!(io::stdout())?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}

/// The container must be created, and have run no code. `mountinfo` does not show a lock, so this
/// tries what the container could try, and fails unless the kernel refuses.
pub(super) fn verify(planned: &UserNamespace, process: &Process) -> io::Result<()> {
    let table = process.mounts()?;
    let mapped = planned.mounts.iter().map(|mount| &mount.path);
    let mut read_only = Vec::new();
    for path in mapped.chain(&planned.unmapped).chain(&planned.layered) {
        if let Some(file) = process.find(path)? {
            let flags = mount_info::flags(table.options_of(&file)?);
            read_only.extend(flags.contains(MsFlags::MS_RDONLY).then_some((path, flags)));
        }
    }
    if read_only.is_empty() {
        return Ok(());
    }
    let root = process.find("/")?.ok_or(io::ErrorKind::NotFound)?;
    in_own_thread(|| {
        unshare(CloneFlags::CLONE_FS)?;
        setns(process.mount_namespace()?, CloneFlags::CLONE_NEWNS)?;
        fchdir(&root)?;
        chroot(".")?;
        for (path, flags) in read_only {
            let path = Path::new(path);
            match remount(path, flags - MsFlags::MS_RDONLY) {
                Err(Errno::EPERM) => {}
                Ok(()) => return Err(about(path)(io::Error::other("it can be made writable"))),
                Err(error) => return Err(about(path)(error.into())),
            }
        }
        Ok(())
    })
}

/// The namespaces that `work` enters must not be those of the OCI runtime that follows.
pub(super) fn in_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn detached_copy(path: &Path, with_submounts: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, with_submounts);
    Ok(open_tree(CWD, path, flags)?)
}

fn attach(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    Ok(move_mount(tree, "", CWD, target, flags)?)
}

fn remount(point: &Path, flags: MsFlags) -> nix::Result<()> {
    change(point, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | flags)
}

fn change(point: &Path, flags: MsFlags) -> nix::Result<()> {
    let none = None::<&str>;
    mount(none, point, none, flags, none)
}

pub(super) fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_read_only_bind_gets_a_new_source_and_no_other_mount_does() {
        let planned = json!({
            "uids": [], "gids": [], "assigned": true, "mounts": [], "mounts_by_wrapper": false,
            "unmapped": ["node/"],
        });
        let planned = serde_json::from_value(planned).unwrap();
        let mut config = json!({"mounts": [
            {"destination": "/sys", "source": "sysfs", "type": "sysfs", "options": ["ro"]},
            {"destination": "/a", "source": "/a", "options": ["rbind", "ro", "rw"]},
            {"destination": "/b", "source": "/b", "options": ["rbind", "ro"]},
            {"destination": "/c", "source": "/c", "options": ["rbind", "rro"]},
            {"destination": "/node", "source": "/d", "type": "bind", "options": ["ro"]},
        ]});
        let taken = take(&mut config, &planned, Path::new("/bundle")).unwrap();
        let found = taken.binds.iter().map(|bind| {
            let source = bind.source.to_str().unwrap();
            (source, bind.has_submounts, bind.covers_submounts)
        });
        assert_eq!(
            Vec::from_iter(found),
            [("/b", true, false), ("/c", true, true), ("/d", false, true)]
        );
        assert_eq!(config["mounts"][1]["source"], "/a");
        assert_eq!(
            config["mounts"][3]["source"],
            "/bundle/cri-shim-read-only/1"
        );
    }
}
