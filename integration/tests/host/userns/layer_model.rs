//! The same seeded operations, by the same users, through a FUSE layer and directly.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fastrand::Rng;
use nix::libc::{EACCES, EISDIR, ENOTDIR, EPERM};
use rustix::fs::{Access, AtFlags, CWD, FlockOperation, Mode, OFlags, XattrFlags};

use super::layer_rig::{self, FIRST_HOST_ID, Layer, as_user};
use crate::Suite;

const SEEDS: u64 = 12;
const STEPS: usize = 500;
/// A uid, which is also its gid, and its other groups.
const USERS: [(u32, &[u32]); 3] = [(1000, &[2000]), (1000, &[]), (1001, &[2000])];
const MODES: [u32; 8] = [0o777, 0o777, 0o2777, 0o1777, 0o770, 0o755, 0o4776, 0o600];

pub(super) fn register(suite: &mut Suite) {
    // No file is passed through to another FUSE filesystem.
    for (name, is_stacked) in [("passed_through", false), ("cached", true)] {
        let name = format!("userns::layer_model::{name}");
        layer_rig::add(suite, name, move |top| compare(top, is_stacked));
    }
}

fn compare(top: &Path, is_stacked: bool) -> Result<()> {
    let (direct, below) = (top.join("direct"), top.join("below"));
    for dir in (0..SEEDS).flat_map(|seed| [&direct, &below].map(|side| side.join(seed.to_string())))
    {
        fs::create_dir_all(&dir)?;
        fs::set_permissions(&dir, Permissions::from_mode(0o777))?;
    }
    let lower = is_stacked
        .then(|| Layer::start(top.join("lower"), &below, 0))
        .transpose()?;
    let layer = Layer::start(
        top.join("layer"),
        lower.as_ref().map_or(&below, |lower| &lower.1),
        FIRST_HOST_ID,
    )?;

    let mut successes = 0;
    for seed in 0..SEEDS {
        let side = |root: &Path, shift| Side {
            root: root.join(seed.to_string()),
            shift,
            random: Rng::with_seed(seed),
            files: Default::default(),
        };
        let (mut expected, mut actual, mut story) = (
            side(&direct, 0),
            side(&layer.1, FIRST_HOST_ID),
            String::new(),
        );
        for _ in 0..STEPS {
            let (expected, actual) = (expected.step()?, actual.step()?);
            ensure!(
                expected == actual,
                "seed {seed}:\n{story}directly {expected}\nthrough the layer {actual}"
            );
            successes += usize::from(expected.contains("=> Ok"));
            story += &(expected + "\n");
        }
        ensure!(
            tree(&direct.join(seed.to_string()))? == tree(&below.join(seed.to_string()))?,
            "seed {seed}: the files below differ"
        );
    }
    ensure!(
        successes > STEPS * 3,
        "only {successes} operations succeeded"
    );
    Ok(())
}

/// Every name, owner, mode and content.
fn tree(dir: &Path) -> io::Result<Vec<String>> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(dir)? {
        let (path, found) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        let content = match found.file_type() {
            kind if kind.is_dir() => tree(&path)?.concat(),
            kind if kind.is_file() => fs::read_to_string(&path)?,
            _ => String::new(),
        };
        lines.push(format!(
            "{:?} {}:{} {:o} [{content}]",
            path.file_name(),
            found.uid(),
            found.gid(),
            found.mode()
        ));
    }
    lines.sort();
    Ok(lines)
}

struct Side {
    root: PathBuf,
    shift: u32,
    random: Rng,
    /// For each user, since a write clears set-id bits according to who has opened the file.
    files: [[Option<File>; 2]; USERS.len()],
}

impl Side {
    fn name(&mut self) -> String {
        let depth = [1, 1, 2][self.random.usize(..3)];
        Vec::from_iter((0..depth).map(|_| ["a", "b", "c", "d"][self.random.usize(..4)])).join("/")
    }

    fn step(&mut self) -> Result<String> {
        let user = self.random.usize(..USERS.len());
        let (id, groups) = USERS[user];
        let names = [self.name(), self.name()];
        let slot = self.random.usize(..2);
        let (what, result) = as_user(self.shift, id, groups, || self.operate(&names, user, slot))?;
        // Where a removal is both forbidden and of the wrong type, POSIX allows either error.
        let removes = ["rmdir", "unlink", "rename"]
            .iter()
            .any(|verb| what.starts_with(verb));
        let result = result.map_err(|error| match error.raw_os_error() {
            Some(EPERM | ENOTDIR | EISDIR) if removes => io::Error::from_raw_os_error(EACCES),
            _ => error,
        });
        Ok(format!(
            "user {user}: {what} {names:?} slot {slot} => {:?}",
            result.map_err(|error| error.raw_os_error())
        ))
    }

    fn operate(
        &mut self,
        names: &[String; 2],
        user: usize,
        slot: usize,
    ) -> (String, io::Result<String>) {
        let ([path, other], random, shift) = (
            names.each_ref().map(|name| self.root.join(name)),
            &mut self.random,
            self.shift,
        );
        let (mode, offset, text) = (
            MODES[random.usize(..MODES.len())],
            random.u64(..6000),
            random
                .alphanumeric()
                .to_string()
                .repeat(random.usize(1..3000)),
        );
        let mut flags =
            [OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR, OFlags::RDWR][random.usize(..4)];
        for (flag, odds) in [
            (OFlags::CREATE, 2),
            (OFlags::EXCL, 6),
            (OFlags::APPEND, 4),
            (OFlags::TRUNC, 6),
        ] {
            flags.set(flag, random.u8(..odds) == 0);
        }
        let describe = |found: fs::Metadata| {
            let size = if found.is_dir() { 0 } else { found.len() };
            format!(
                "{}:{} {:o} {} {size}",
                found.uid().saturating_sub(shift),
                found.gid().saturating_sub(shift),
                found.mode(),
                found.nlink()
            )
        };
        let digest = |bytes: Vec<u8>| {
            Vec::from_iter(
                bytes
                    .chunk_by(|a, b| a == b)
                    .map(|run| format!("{}x{}", run[0], run.len())),
            )
            .join(" ")
        };
        let done = |result: io::Result<()>| result.map(|()| String::new());
        let sys = |result: rustix::io::Result<()>| done(result.map_err(Into::into));
        let operation = random.u8(..24);
        let file = &mut self.files[user][slot];
        let (what, result) = match (operation, file.as_mut()) {
            (0, _) => (
                "chmod",
                done(fs::set_permissions(&path, Permissions::from_mode(mode))),
            ),
            (1, _) => (
                "mkdir",
                sys(rustix::fs::mkdir(&path, Mode::from_raw_mode(mode))),
            ),
            (2, _) => ("rmdir", done(fs::remove_dir(&path))),
            (3, _) => ("unlink", done(fs::remove_file(&path))),
            (4, _) => ("rename", done(fs::rename(&path, &other))),
            (5, _) if path.is_file() => ("link", done(fs::hard_link(&path, &other))),
            (6, _) if offset < 2000 => ("symlink", done(symlink(&names[1], &path))),
            (6, _) => (
                "readlink",
                fs::read_link(&path).map(|target| target.display().to_string()),
            ),
            (7, _) => ("chgrp", done(chown(&path, None, Some(2000 + shift)))),
            (5 | 8, _) => ("stat", path.symlink_metadata().map(describe)),
            (9, _) => ("read", fs::read(&path).map(digest)),
            (10, _) => (
                "list",
                fs::read_dir(&path).map(|entries| {
                    format!(
                        "{:?}",
                        std::collections::BTreeSet::from_iter(
                            entries.flatten().map(|entry| entry.file_name())
                        )
                    )
                }),
            ),
            (11, _) => (
                "access",
                sys(rustix::fs::accessat(
                    CWD,
                    &path,
                    Access::WRITE_OK,
                    AtFlags::EACCESS,
                )),
            ),
            (12, _) => (
                "setxattr",
                sys(rustix::fs::setxattr(
                    &path,
                    "user.note",
                    &text.as_bytes()[..1],
                    XattrFlags::empty(),
                )),
            ),
            (13, _) => {
                let mut value = [0; 1];
                (
                    "getxattr",
                    sys(rustix::fs::getxattr(&path, "user.note", &mut value[..]).map(drop))
                        .map(|_| digest(value.into())),
                )
            }
            (14 | 15, _) | (_, None) => {
                let opened =
                    rustix::fs::open(&path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode));
                (
                    "open",
                    sys(opened.map(|opened| *file = Some(opened.into()))),
                )
            }
            (16 | 17, Some(file)) => ("write", done(file.write_all(text.as_bytes()))),
            (18, Some(file)) => ("pwrite", done(file.write_all_at(text.as_bytes(), offset))),
            (19, Some(file)) => {
                let mut bytes = vec![0; 5000];
                (
                    "pread",
                    file.read_at(&mut bytes, offset)
                        .map(|length| digest(bytes[..length].into())),
                )
            }
            (20, Some(file)) => ("ftruncate", done(file.set_len(offset))),
            (21, Some(file)) => ("fstat", file.metadata().map(describe)),
            (22, Some(file)) if file.metadata().is_ok_and(|found| found.is_file()) => (
                "flock",
                sys(rustix::fs::flock(
                    file,
                    FlockOperation::NonBlockingLockExclusive,
                )),
            ),
            (_, Some(file)) => ("fsync", done(file.sync_all())),
        };
        (
            format!("{what} {mode:o} {:o} {offset} {}", flags.bits(), text.len()),
            result,
        )
    }
}
