//! Short stories of two pods on one volume. Each must end through two layers as it does directly.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::{FlockOperation, Mode, OFlags, XattrFlags, flock, inotify};
use rustix::io::{ReadWriteFlags, pwritev2};

use super::layer_rig::{self, FIRST_HOST_ID, Layer, as_user};
use crate::Suite;

pub(super) const OWNER: u32 = 1000;
const STRANGER: u32 = 1001;

pub(super) type Story = fn(&Pod, &Pod) -> Result<String>;

pub(super) fn register(suite: &mut Suite) {
    let stories: [(&str, Story); 17] = [
        ("a_renamed_file_is_not_overwritten", rename_away),
        ("a_removed_directory_stays_removed", remake_directory),
        ("a_change_shows_at_once", change_attributes),
        ("an_open_file_shows_new_data", read_on),
        ("xattrs_give_their_size", query_xattrs),
        ("f_setfl_applies", clear_append),
        ("the_offset_after_a_locked_append_is_the_end", locked_append),
        ("rwf_append_overwrites_nothing", append_by_flag),
        ("rwf_noappend_applies", overwrite_by_flag),
        ("a_write_is_below_when_it_returns", write_and_stay_open),
        ("a_lock_grows_through_another_descriptor", upgrade_lock),
        ("an_acl_denies_after_another_user_has_passed", deny_by_acl),
        ("a_closed_directory_cannot_be_watched", watch_closed),
        ("nor_can_what_is_only_unreadable", watch_unreadable),
        ("a_closed_directory_can_be_moved", move_closed),
        ("a_closed_fifo_cannot_be_opened", open_closed_fifo),
        ("a_handed_file_loses_its_set_id_bits", write_handed_file),
    ];
    for (name, story) in stories {
        let name = format!("userns::layer_cases::{name}");
        layer_rig::add(suite, name, move |top| compare(top, story));
    }
}

/// One pod's view of the volume.
pub(super) struct Pod {
    pub(super) root: PathBuf,
    pub(super) shift: u32,
}

impl Pod {
    fn user<T>(&self, id: u32, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<io::Result<T>> {
        as_user(self.shift, id, &[], || work(&self.root))
    }

    /// A step that has to succeed.
    fn owner<T>(&self, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        Ok(self.user(OWNER, work)??)
    }
}

pub(super) fn compare(top: &Path, story: Story) -> Result<()> {
    let volume = |name| -> Result<Pod> {
        let root = top.join(name);
        fs::create_dir(&root)?;
        fs::set_permissions(&root, Permissions::from_mode(0o777))?;
        Ok(Pod { root, shift: 0 })
    };
    let direct = volume("direct")?;
    let expected = story(&direct, &direct)?;

    // No file is passed through to another FUSE filesystem.
    volume("stacked")?;
    let lower = Layer::start(top.join("lower"), &top.join("stacked"), 0)?;
    for (name, source) in [("plain", &volume("below")?.root), ("cached", &lower.1)] {
        let layer = |shift| -> Result<(Pod, Layer)> {
            let layer = Layer::start(top.join(format!("{name}-{shift}")), source, shift)?;
            let root = layer.1.clone();
            Ok((Pod { root, shift }, layer))
        };
        let (one, other) = (layer(FIRST_HOST_ID)?, layer(2 * FIRST_HOST_ID)?);
        let actual = story(&one.0, &other.0)?;
        ensure!(
            actual == expected,
            "directly: {expected}\nthrough {name} layers: {actual}"
        );
    }
    Ok(())
}

fn errno<T>(result: io::Result<T>) -> Option<i32> {
    result.err().and_then(|error| error.raw_os_error())
}

fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let opened = rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(0o666));
    Ok(opened?.into())
}

fn chmod(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn rename_away(one: &Pod, other: &Pod) -> Result<String> {
    one.owner(|root| fs::write(root.join("out"), "first"))?;
    other.owner(|root| fs::rename(root.join("out"), root.join("done")))?;
    one.owner(|root| {
        fs::read_dir(root)?.try_for_each(|entry| entry?.metadata().map(drop))?;
        fs::write(root.join("out"), "second")
    })?;
    let read = |name| other.user(OWNER, |root| fs::read_to_string(root.join(name)));
    Ok(format!("{:?} {:?}", read("done")?, read("out")?))
}

fn remake_directory(one: &Pod, other: &Pod) -> Result<String> {
    let old = one.owner(|root| {
        fs::create_dir(root.join("work"))?;
        File::open(root.join("work"))
    })?;
    other.owner(|root| {
        fs::remove_dir(root.join("work"))?;
        fs::create_dir(root.join("work"))?;
        fs::write(root.join("work/new"), "")
    })?;
    let by_path = one.user(OWNER, |root| root.join("work/new").metadata())?;
    let in_old = one.user(OWNER, |_| {
        Ok(rustix::fs::openat(
            old,
            "new",
            OFlags::RDONLY,
            Mode::empty(),
        )?)
    })?;
    Ok(format!("{:?} {:?}", errno(by_path), errno(in_old)))
}

fn change_attributes(one: &Pod, other: &Pod) -> Result<String> {
    let describe = |root: &Path| {
        let found = root.join("file").metadata()?;
        Ok((found.len(), found.permissions().mode()))
    };
    one.owner(|root| fs::write(root.join("file"), "short"))?;
    one.owner(describe)?;
    other.owner(|root| {
        fs::write(root.join("file"), "much longer")?;
        chmod(&root.join("file"), 0o604)
    })?;
    Ok(format!("{:?}", one.owner(describe)?))
}

fn read_on(one: &Pod, other: &Pod) -> Result<String> {
    other.owner(|root| fs::write(root.join("log"), "first\n"))?;
    let mut log = one.owner(|root| File::open(root.join("log")))?;
    let mut text = String::new();
    for (pod, line) in [(other, "second\n"), (one, "third\n")] {
        one.owner(|_| log.read_to_string(&mut text))?;
        pod.owner(|root| {
            open(&root.join("log"), OFlags::WRONLY | OFlags::APPEND)?.write_all(line.as_bytes())
        })?;
    }
    one.owner(|_| log.read_to_string(&mut text))?;
    Ok(text)
}

fn query_xattrs(one: &Pod, _: &Pod) -> Result<String> {
    one.owner(|root| {
        let file = root.join("file");
        fs::write(&file, "")?;
        rustix::fs::setxattr(&file, "user.note", b"value", XattrFlags::empty())?;
        let length = rustix::fs::getxattr_query(&file, "user.note")?;
        Ok(format!("{length} {}", rustix::fs::listxattr_query(&file)?))
    })
}

fn clear_append(one: &Pod, _: &Pod) -> Result<String> {
    one.owner(|root| {
        let path = root.join("file");
        let file = open(&path, OFlags::RDWR | OFlags::CREATE | OFlags::APPEND)?;
        for (flags, text) in [
            (OFlags::APPEND, "aaaa"),
            (OFlags::empty(), "b"),
            (OFlags::APPEND, "c"),
        ] {
            rustix::fs::fcntl_setfl(&file, flags)?;
            file.write_all_at(text.as_bytes(), 0)?;
        }
        fs::read_to_string(path)
    })
}

fn locked_append(one: &Pod, other: &Pod) -> Result<String> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
    let log = |pod: &Pod| pod.owner(|root| open(&root.join("log"), flags));
    let (mut logs, mut offsets) = ([log(one)?, log(other)?], Vec::new());
    for turn in [0, 1, 0, 1] {
        let log = &mut logs[turn];
        offsets.push([one, other][turn].owner(|_| {
            flock(&*log, FlockOperation::LockExclusive)?;
            log.write_all(b"record")?;
            flock(&*log, FlockOperation::Unlock)?;
            log.stream_position()
        })?);
    }
    Ok(format!("{offsets:?}"))
}

fn append_by_flag(one: &Pod, other: &Pod) -> Result<String> {
    let log = |pod: &Pod| pod.owner(|root| open(&root.join("log"), OFlags::RDWR | OFlags::CREATE));
    let logs = [log(one)?, log(other)?];
    one.owner(|_| logs[0].write_all_at(b"head", 0))?;
    for (turn, record) in [(1, "a"), (0, "b"), (1, "c"), (0, "d")] {
        let record = [IoSlice::new(record.as_bytes())];
        let append = |_: &Path| Ok(pwritev2(&logs[turn], &record, 0, ReadWriteFlags::APPEND)?);
        [one, other][turn].owner(append)?;
    }
    one.owner(|root| fs::read_to_string(root.join("log")))
}

/// Linux before 6.9 refuses the flag on every filesystem.
fn overwrite_by_flag(one: &Pod, other: &Pod) -> Result<String> {
    let no_append = ReadWriteFlags::from_bits_retain(libc::RWF_NOAPPEND.cast_unsigned());
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND;
    let log = |pod: &Pod| pod.owner(|root| open(&root.join("log"), flags));
    let (logs, mut errors) = ([log(one)?, log(other)?], Vec::new());
    for (offset, record) in [(1, "a"), (8, "b"), (0, "c")] {
        one.owner(|_| (&logs[0]).write_all(b"...."))?;
        other.owner(|_| (&logs[1]).write_all(b"--"))?;
        let record = [IoSlice::new(record.as_bytes())];
        let overwrite = |_: &Path| Ok(pwritev2(&logs[0], &record, offset, no_append)?);
        errors.push(errno(one.user(OWNER, overwrite)?));
    }
    let text = one.owner(|root| fs::read_to_string(root.join("log")))?;
    Ok(format!("{errors:?} {text}"))
}

fn write_and_stay_open(one: &Pod, other: &Pod) -> Result<String> {
    let file = one.owner(|root| open(&root.join("file"), OFlags::RDWR | OFlags::CREATE))?;
    one.owner(|_| file.write_all_at(b"written", 0))?;
    other.owner(|root| fs::read_to_string(root.join("file")))
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind.try_into().unwrap_or_default(),
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

/// As sqlite does with two connections in one process.
fn upgrade_lock(one: &Pod, other: &Pod) -> Result<String> {
    one.owner(|root| fs::write(root.join("db"), ""))?;
    let rival = other.owner(|root| open(&root.join("db"), OFlags::RDWR))?;
    let (mut kept, mut seen) = (Vec::new(), Vec::new());
    for (flags, kind) in [
        (OFlags::RDONLY, libc::F_RDLCK),
        (OFlags::RDWR, libc::F_WRLCK),
        (OFlags::RDONLY, libc::F_RDLCK),
        (OFlags::RDONLY, libc::F_UNLCK),
    ] {
        let file = one.owner(|root| open(&root.join("db"), flags))?;
        one.owner(|_| Ok(fcntl(&file, FcntlArg::F_SETLK(&whole_file(kind)))?))?;
        kept.push(file);
        let mut found = whole_file(libc::F_WRLCK);
        other.owner(|_| Ok(fcntl(&rival, FcntlArg::F_OFD_GETLK(&mut found))?))?;
        seen.push(found.l_type);
    }
    Ok(format!("{seen:?}"))
}

fn acl_against_stranger(pod: &Pod) -> Vec<u8> {
    // The owner, a named user without rights, the group, the mask and the others.
    let entries = [(1, 7), (2, 0), (4, 5), (0x10, 5), (0x20, 5)];
    let mut acl = Vec::from(2_u32.to_le_bytes());
    for (tag, rights) in entries {
        acl.extend([tag, 0, rights, 0]);
        acl.extend((STRANGER + pod.shift).to_le_bytes());
    }
    acl
}

fn deny_by_acl(one: &Pod, _: &Pod) -> Result<String> {
    let acl = acl_against_stranger(one);
    one.owner(|root| {
        let dir = root.join("dir");
        fs::create_dir(&dir)?;
        rustix::fs::setxattr(&dir, "system.posix_acl_access", &acl, XattrFlags::empty())?;
        fs::write(dir.join("file"), "")?;
        dir.join("file").metadata()
    })?;
    let seen = one.user(STRANGER, |root| root.join("dir/file").metadata())?;
    Ok(format!("{:?}", errno(seen)))
}

fn make_closed(pod: &Pod) -> Result<()> {
    pod.owner(|root| {
        fs::create_dir(root.join("closed"))?;
        chmod(&root.join("closed"), 0o700)
    })
}

fn watch(path: &Path) -> io::Result<OwnedFd> {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&watcher, path, inotify::WatchFlags::CREATE)?;
    Ok(watcher)
}

fn watch_unreadable(one: &Pod, _: &Pod) -> Result<String> {
    let acl = acl_against_stranger(one);
    one.owner(|root| {
        fs::create_dir_all(root.join("homes/open"))?;
        chmod(&root.join("homes/open"), 0o755)?;
        chmod(&root.join("homes"), 0o711)?;
        let file = root.join("file");
        fs::write(&file, "")?;
        let name = "system.posix_acl_access";
        Ok(rustix::fs::setxattr(
            &file,
            name,
            &acl,
            XattrFlags::empty(),
        )?)
    })?;
    let mut errors = Vec::new();
    for path in ["homes", "homes/.", "homes/open", "file"] {
        errors.push(errno(one.user(STRANGER, |root| watch(&root.join(path)))?));
    }
    Ok(format!("{errors:?}"))
}

fn watch_closed(one: &Pod, _: &Pod) -> Result<String> {
    make_closed(one)?;
    let by_descriptor = |root: &Path| {
        let held = open(&root.join("closed"), OFlags::PATH)?;
        watch(format!("/proc/self/fd/{}", held.as_raw_fd()).as_ref())
    };
    let by_name = |root: &Path| watch(&root.join("closed"));
    one.owner(|root| {
        fs::write(root.join("file"), "").and_then(|()| chmod(&root.join("file"), 0o600))
    })?;
    let of_file = one.user(STRANGER, |root| watch(&root.join("file")))?;
    let refusals = [errno(one.user(STRANGER, by_name)?), errno(of_file)];
    let watchers = [
        one.user(OWNER, by_name)?,
        one.user(STRANGER, by_descriptor)?,
    ];
    one.owner(|root| fs::write(root.join("closed/secret"), ""))?;
    let has_heard = watchers.map(|watcher| {
        watcher.is_ok_and(|watcher| rustix::io::read(watcher, &mut [0; 256]).is_ok())
    });
    Ok(format!("{refusals:?} {has_heard:?}"))
}

fn move_closed(one: &Pod, _: &Pod) -> Result<String> {
    make_closed(one)?;
    let mode = one.user(STRANGER, |root| {
        fs::rename(root.join("closed"), root.join("moved"))?;
        let mode = root.join("moved").metadata()?.permissions().mode();
        fs::remove_dir(root.join("moved")).map(|()| mode)
    })?;
    Ok(format!("{mode:?}"))
}

fn open_closed_fifo(one: &Pod, _: &Pod) -> Result<String> {
    let mode = Mode::from_raw_mode(0o600);
    one.owner(|root| {
        Ok(rustix::fs::mkfifoat(
            rustix::fs::CWD,
            root.join("pipe"),
            mode,
        )?)
    })?;
    let open = |user| one.user(user, |root| open(&root.join("pipe"), OFlags::RDWR));
    Ok(format!("{:?}", [open(OWNER)?, open(STRANGER)?].map(errno)))
}

/// The node's root opens it, as a runtime does before it gives up its rights.
fn write_handed_file(one: &Pod, _: &Pod) -> Result<String> {
    let path = one.root.join("program");
    one.owner(|_| fs::write(&path, "").and_then(|()| chmod(&path, 0o4777)))?;
    let mut file = open(&path, OFlags::WRONLY)?;
    one.user(STRANGER, |_| file.write_all(b"changed"))??;
    Ok(format!("{:o}", path.metadata()?.permissions().mode()))
}
