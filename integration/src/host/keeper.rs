//! The two processes that own a node's namespaces and clean up after it.
//!
//! The test starts the *keeper*, which starts the *init* of a new PID namespace. Init exits when
//! its standard input closes, which happens however the test ends, and the kernel then kills
//! every process of the node and drops its mounts and network. The keeper, outside, removes what
//! remains: the directory and the cgroups. Both are the calling program, started again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, exit};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::wait;

const KEEPER: &str = "--node-keeper";
const INIT: &str = "--node-init";

/// Directories where runtimes write whatever their configuration says. Each node gets empty ones.
pub(super) const PRIVATE_DIRS: [&str; 2] = ["/run", "/var/lib"];

/// Must be the first call in `main` of a program that starts nodes.
pub fn take_over_if_keeper() {
    let mut args = env::args_os().skip(1);
    let outcome = match (args.next(), args.next()) {
        (Some(role), Some(dir)) if role == KEEPER => keep(Path::new(&dir)),
        (Some(role), None) if role == INIT => init(),
        _ => return,
    };
    if let Err(error) = &outcome {
        eprintln!("test node: {error:#}");
    }
    exit(outcome.is_err().into());
}

/// The keeper of the node in `dir`. It prints init's PID and `ready`, on two lines in any order.
pub(super) fn command(dir: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(KEEPER).arg(dir);
    command
}

/// Each directory that may be the top of a cgroup hierarchy.
pub fn hierarchies() -> impl Iterator<Item = PathBuf> {
    let root = Path::new("/sys/fs/cgroup");
    let v1 = fs::read_dir(root).into_iter().flatten().flatten();
    v1.map(|entry| entry.path()).chain([root.to_owned()])
}

/// The cgroups of the node in `dir`, one for each hierarchy. They share the directory's name.
pub(super) fn cgroups(dir: &Path) -> Vec<PathBuf> {
    let cgroups = hierarchies().filter_map(|hierarchy| Some(hierarchy.join(dir.file_name()?)));
    cgroups.filter(|cgroup| cgroup.is_dir()).collect()
}

fn keep(dir: &Path) -> Result<()> {
    let ran = run_init();
    wait::until("the cgroups to empty", Duration::from_secs(20), || {
        cgroups(dir).iter().try_for_each(|path| remove_cgroup(path))
    })?;
    fs::remove_dir_all(dir).with_context(|| format!("cannot remove {}", dir.display()))?;
    ran
}

fn run_init() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWPID).context("cannot create a PID namespace")?;
    let mut init = Command::new("/proc/self/exe").arg(INIT).spawn()?;
    // If nobody reads this, init's input is closed too, and it is about to exit.
    let _ = writeln!(io::stdout(), "{}", init.id());
    init.wait()?;
    Ok(())
}

/// A cgroup's files cannot be deleted; it goes with `rmdir`, children first.
fn remove_cgroup(cgroup: &Path) -> Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_cgroup(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup).with_context(|| format!("cannot remove {}", cgroup.display()))
}

fn init() -> Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)
        .context("cannot create mount, network and IPC namespaces")?;
    // Cut off from the machine's mounts, then shared within the node as under systemd.
    for propagation in [MsFlags::MS_PRIVATE, MsFlags::MS_SHARED] {
        mount(NONE, "/", NONE, MsFlags::MS_REC | propagation, NONE)?;
    }
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), NONE)?;
    for dir in PRIVATE_DIRS {
        let tmpfs = Some("tmpfs");
        mount(tmpfs, dir, tmpfs, MsFlags::empty(), Some("mode=755"))?;
    }
    thread::spawn(|| {
        loop {
            // Orphans, such as containerd's shims, become init's to reap.
            if nix::sys::wait::wait().is_err() {
                thread::sleep(Duration::from_millis(50));
            }
        }
    });
    writeln!(io::stdout(), "ready")?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
