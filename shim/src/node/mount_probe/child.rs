//! The probe's own process. It id-maps a detached copy of each mount, as the OCI runtime will,
//! and drops the copy: nothing is ever mounted, and no file is read.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::thread;

use anyhow::{Context, Result};
use composefs_ioctls::mount::mount_setattr_idmap;
use cri_shim_agent::facts::{Finding, Verdict};
use cri_shim_agent::userns::high_ids::Ownership;
use cri_shim_agent::userns::layers::uploads_by_process;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};

use super::mount_table::{Mount, MountTable};
use super::recent_table::RecentTable;
use super::{COMMAND, Request, origin, source};

/// Linux has this id from 6.8. Unlike the older id, it is never used for a second mount.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
const MOST_REMEMBERED: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// Enter a new user namespace, and stay until standard input closes
    #[arg(long)]
    hold_namespace: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut out = io::stdout();
    if args.hold_namespace {
        // The prober reports the failure, once, when it finds no namespace.
        if unshare(CloneFlags::CLONE_NEWUSER).is_ok() {
            writeln!(out)?;
            io::copy(&mut io::stdin(), &mut io::sink())?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let namespace = user_namespace();
    writeln!(out)?;
    let mut mappable = HashSet::new();
    let mut recent = None;
    for line in io::stdin().lines() {
        let Request { paths, only_hangs } = serde_json::from_str(&line?)?;
        if only_hangs {
            for path in paths {
                let mut found = Finding::as_written(&path);
                found.ownership = ownership(&path);
                writeln!(out, "{}", serde_json::to_string(&found)?)?;
            }
            continue;
        }
        let renewed = RecentTable::renew(recent.take())?;
        let table = &recent.insert(renewed).table;
        let mut verdict_on = |path: &Path| match &namespace {
            Ok(namespace) => recall_or_probe(path, namespace, &mut mappable)
                .unwrap_or_else(|error| Verdict::Unknown(error.to_string())),
            Err(error) => Verdict::Unknown(format!("{error:#}")),
        };
        for path in paths {
            let verdict = verdict_on(&path);
            let source = source::of(&path, table).map_err(|error| error.to_string());
            let mut submounts = Vec::new();
            if let Ok(source) = &source {
                for point in table.points_below(&source.real) {
                    submounts.push((point.into(), verdict_on(point)));
                    // The rest would not change the answer.
                    if submounts
                        .last()
                        .is_some_and(|(_, verdict)| !verdict.can_be_shifted())
                    {
                        break;
                    }
                }
            }
            let mut found = Finding {
                forbids_programs: table.forbids_programs(&path).unwrap_or_default(),
                verdict,
                origin: Err(String::new()),
                ownership: ownership(&path),
                submounts,
                source,
            };
            add_origin(&mut found)?;
            writeln!(out, "{}", serde_json::to_string(&found)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Finds what a FUSE layer would serve, if the kernel will not map the path.
fn add_origin(found: &mut Finding) -> io::Result<()> {
    let is_unmappable = found.verdict.takes_a_layer() || found.takes_a_layer();
    let Some(source) = found.source.as_ref().ok().filter(|_| is_unmappable) else {
        return Ok(());
    };
    // The table is read again, since an automounter may have mounted it just now.
    let table = &MountTable::read()?;
    let mut writable = table.visible_at(&source.real);
    writable.retain(|mount| !mount.has_option("ro"));
    let name = |mount: &Mount| uploads_by_process(&mount.filesystem, &mount.source);
    match writable.into_iter().find_map(name) {
        Some(name) => found.verdict = Verdict::UploadsByProcess(name.into()),
        None => found.origin = origin::of(&source.real, table).map_err(|error| error.to_string()),
    }
    Ok(())
}

fn ownership(path: &Path) -> Option<Ownership> {
    // A file server is asked, since the owner may just have been changed to end a refusal.
    let wanted = StatxFlags::UID | StatxFlags::GID | StatxFlags::MODE | StatxFlags::TYPE;
    let found = statx(CWD, path, AtFlags::empty(), wanted).ok()?;
    Some(Ownership {
        uid: found.stx_uid,
        gid: found.stx_gid,
        mode: found.stx_mode.into(),
    })
}

/// The namespace is made by another process, since the one that enters it loses its powers over the node's mounts.
fn user_namespace() -> Result<File> {
    let mut holder = Command::new("/proc/self/exe")
        .args([COMMAND, "--hold-namespace"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let dir = PathBuf::from(format!("/proc/{}", holder.id()));
    let mut open = || -> Result<File> {
        let ready = holder.stdout.as_mut().context("no pipe")?;
        ready
            .read_exact(&mut [0])
            .ok()
            .context("it is not allowed")?;
        for (name, text) in [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("0 {} 1", nix::unistd::geteuid())),
            ("gid_map", format!("0 {} 1", nix::unistd::getegid())),
        ] {
            fs::write(dir.join(name), text).context(name)?;
        }
        Ok(File::open(dir.join("ns/user"))?)
    };
    let namespace = open().context("cannot make a user namespace");
    holder.wait()?;
    namespace
}

/// A yes is remembered for the mount. The path is looked up each time: it may lead elsewhere by
/// now, or hang.
fn recall_or_probe(
    path: &Path,
    namespace: &File,
    mappable: &mut HashSet<u64>,
) -> io::Result<Verdict> {
    let file = open(path)?;
    let mount = mount_id(&file);
    if mount.is_some_and(|mount| mappable.contains(&mount)) {
        return Ok(Verdict::Mappable);
    }
    let verdict = probe(&file, namespace)?;
    if mappable.len() >= MOST_REMEMBERED {
        mappable.clear();
    }
    mappable.extend(mount.filter(|_| verdict == Verdict::Mappable));
    Ok(verdict)
}

fn mount_id(file: &OwnedFd) -> Option<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = statx(file, "", flags, UNIQUE_MOUNT_ID).ok()?;
    (found.stx_mask & UNIQUE_MOUNT_ID.bits() != 0).then_some(found.stx_mnt_id)
}

fn probe(file: &OwnedFd, namespace: &File) -> io::Result<Verdict> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let copy = match open_tree(file, "", flags) {
        Err(Errno::NOSYS) => return Ok(Verdict::KernelTooOld),
        copy => copy?,
    };
    let mapped = mount_setattr_idmap(&copy, namespace);
    // Dropping it waits for all CPUs, which the answer need not. Without a thread it is dropped here.
    let _ = thread::Builder::new().spawn(move || drop(copy));
    let Err(error) = mapped else {
        return Ok(Verdict::Mappable);
    };
    let table = MountTable::read()?;
    match (Errno::from_io_error(&error), table.mount_of(file).ok()) {
        (Some(Errno::NOSYS), _) => Ok(Verdict::KernelTooOld),
        (Some(Errno::INVAL), mount) => {
            let filesystem = mount.map_or("unknown".into(), |mount| mount.filesystem.clone());
            Ok(Verdict::Unsupported(filesystem))
        }
        (Some(Errno::PERM), Some(mount)) if mount.is_id_mapped => Ok(Verdict::AlreadyMapped),
        _ => Err(error),
    }
}

pub(super) fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}
