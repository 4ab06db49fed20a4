//! A volume that the kernel cannot id-map comes through a FUSE layer. ramfs stands for NFS here;
//! the guest has the real thing.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, SECRET};
use cri_shim_integration::layer::stub::Stub;
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::shared_volume::file_user;
use cri_shim_integration::{tools, wait};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::volumes::mount_new;
use super::{AGENTS, id, isolated_pod};
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

const PATIENCE: Duration = Duration::from_secs(30);
const NONE: Option<&str> = None;

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(files_keep_their_owners, &all);
    suite.add(a_user_gains_no_right, &[V2]);
    suite.add(there_is_no_way_out_or_in, &[V2]);
    suite.add(the_mounts_restrictions_are_kept, &[V2]);
    suite.add(fsync_and_close_return_the_errors_below, &[V2]);
    let wrapped = V1_7.with_wrapper();
    suite.add(
        syncfs_fails_with_the_wrapper,
        &[wrapped, wrapped.with_crun(), CRIO.with_wrapper()],
    );
    suite.add(syncfs_is_named_as_a_loss_without_it, &[V2]);
    suite.add(locks_reach_the_filesystem_below, &[V2]);
    suite.add(a_long_walk_does_not_fill_it, &[V2]);
}

/// With root's `secret`, and 999's `rows` in a directory of its own.
pub(crate) fn share(node: &mut Node) -> Result<PathBuf> {
    node.set_policy(POOL_POLICY)?;
    let (share, secret) = (
        mount_new(node, node.path("share"), "ramfs", "mode=777")?,
        fixtures::volume(node)?.join("secret"),
    );
    node.enter(|| {
        fs::copy(secret, share.join("secret"))?;
        fs::create_dir(share.join("db"))?;
        fs::write(share.join("db/rows"), "old\n")?;
        fs::set_permissions(share.join("db"), Permissions::from_mode(0o700))?;
        Ok(["db", "db/rows"]
            .iter()
            .try_for_each(|name| chown(share.join(name), Some(999), Some(998)))?)
    })?;
    Ok(share)
}

pub(crate) fn app(name: &str, share: &Path, user: u32) -> Container {
    Container::new(name)
        .mount(share, "/data")
        .security("run_as_user", id(user))
        .security("run_as_group", id(user))
}

/// Runs a script as the node's root.
pub(super) fn on_node(node: &Node, script: &str) -> Result<String> {
    node.run(&tools::busybox()?, &["sh", "-c", script])
}

/// The pid and the directory of each of the shim's layers.
pub(crate) fn layers(node: &Node) -> Result<Vec<(String, PathBuf)>> {
    node.enter(|| {
        let layer = |process: fs::DirEntry| {
            let line = fs::read_to_string(process.path().join("cmdline")).ok()?;
            let dir = line
                .strip_prefix("cri-shim\0serve-volume\0")?
                .trim_end_matches('\0');
            // With further arguments it only mounts or unmounts, and ends by itself.
            if dir.contains('\0') {
                return None;
            }
            Some((process.file_name().into_string().ok()?, dir.into()))
        };
        Ok(fs::read_dir("/proc")?.flatten().filter_map(layer).collect())
    })
}

fn files_keep_their_owners(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let (shim, script) = (
        node.shim(),
        "stat -c %u:%g /data/db/rows; cat /data/db/rows; echo new > /data/db/$(hostname)",
    );
    let ours = shim.launch(
        &isolated_pod(),
        &app("app", &share, 999).mount(&share.join("secret"), "/single"),
    )?;
    let kubelets = Container::new("app")
        .user_namespace_with_volume(AGENTS, &share)
        .security("run_as_user", id(999));
    let kubelets = shim.launch(&Pod::new("other").user_namespace(AGENTS), &kubelets)?;
    for (id, name, gid) in [(&ours, "web", 999), (&kubelets, "other", 0)] {
        assert_ne!(shim.uid_range(id)?.0, 0);
        assert_eq!(shim.exec(id, script)?, "999:998\nold");
        let made = node.enter(|| Ok(share.join("db").join(name).metadata()?))?;
        assert_eq!((made.uid(), made.gid(), made.len()), (999, gid, 4));
    }
    assert_eq!(
        shim.exec(&ours, "stat -c '%u %F' /single")?,
        "0 regular file"
    );
    assert_eq!(
        shim.exec(&ours, "cp /bin/busybox /data/db/echo && /data/db/echo runs")?,
        "runs"
    );

    let status = report(node, &["status"])?;
    for container in status["containers"].as_array().context("no list")? {
        assert_eq!(container["plan"]["user_namespace"]["layered"][0], "/data");
    }
    assert_eq!(status["pods_that_would_be_refused"], serde_json::json!([]));
    assert_eq!(
        node.read("/proc/1/mountinfo")?
            .matches(" - fuse.cri-shim ")
            .count(),
        3,
        "status has started one"
    );
    Ok(())
}

fn a_user_gains_no_right(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let (shim, inner) = (node.shim(), fixtures::volume(node)?);
    let sandbox = shim.run_pod(&isolated_pod())?;
    let nesting = |app: Container| app.mount(&inner, "/data/db/nested");
    let root = shim.launch_in(&sandbox, &nesting(app("root", &share, 0)))?;
    let stranger = shim.launch_in(&sandbox, &app("stranger", &share, 1000))?;
    let member = shim.launch_in(
        &sandbox,
        &app("member", &share, 1000).security("supplemental_groups", [2000]),
    )?;
    let powerless = app("powerless", &share, 0).security(
        "capabilities",
        serde_json::json!({"drop_capabilities": ["ALL"]}),
    );
    let powerless = shim.launch_in(&sandbox, &powerless)?;

    shim.exec(&root, "cd /data; mkdir -m 2770 team; chgrp 2000 team; chmod 2770 team; mkfifo -m 600 pipe; cat db/rows")?;
    assert_eq!(
        shim.exec(
            &member,
            "touch /data/team/new; stat -c %u:%g /data/team/new"
        )?,
        "1000:2000"
    );
    for (id, script) in [
        (&stranger, "cat /data/secret"),
        (&stranger, "stat /data/db/rows"),
        (&stranger, "ls /data/team"),
        (&powerless, "cat /data/db/rows"),
    ] {
        assert_mentions(&failure(shim.exec(id, script)), &["Permission denied"]);
    }
    assert_mentions(
        &failure(shim.exec(&stranger, "chown 1000 /data/secret")),
        &["not permitted"],
    );

    let _reader = shim.spawn(&[
        "exec",
        &root,
        "sh",
        "-c",
        "exec 3<>/data/pipe; touch /ready; cat <&3 > /heard",
    ])?;
    wait::until("the reader", PATIENCE, || {
        shim.exec(&root, "test -e /ready")
    })?;
    assert_mentions(
        &failure(shim.exec(&stranger, "echo intruder 1<>/data/pipe")),
        &["Permission denied"],
    );
    shim.exec(&root, "echo owner > /data/pipe")?;
    let heard = wait::until("the pipe", PATIENCE, || {
        shim.exec(&root, "test -s /heard && cat /heard")
    })?;
    assert_eq!(heard, "owner");

    // Being refused must not take another container's mount away.
    failure(shim.exec(&stranger, "ls /data/db/nested"));
    assert_eq!(shim.exec(&root, "cat /data/db/nested/secret")?, SECRET);
    Ok(())
}

fn there_is_no_way_out_or_in(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let outside = fixtures::volume(node)?;
    node.enter(|| {
        symlink(&outside, share.join("link"))?;
        mknod(
            &share.join("zero"),
            SFlag::S_IFCHR,
            Mode::from_bits_truncate(0o666),
            makedev(1, 5),
        )?;
        Ok(mount(
            NONE,
            &share,
            NONE,
            MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NOSUID,
            NONE,
        )?)
    })?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(&sandbox, &app("app", &share, 0))?;
    let reader = shim.launch_in(
        &sandbox,
        &app("reader", &share, 0).mount_option("readonly", true),
    )?;
    assert_mentions(
        &failure(shim.exec(&id, "cat /data/link/secret")),
        &["No such file"],
    );
    assert_mentions(
        &failure(shim.exec(&id, "head -c 1 /data/zero")),
        &["Permission denied"],
    );
    assert_mentions(
        &failure(shim.exec(&reader, "touch /data/new")),
        &["Read-only"],
    );
    assert_mentions(
        &shim.exec(&id, "grep ' /data ' /proc/self/mountinfo")?,
        &["nosuid,nodev"],
    );
    shim.exec(&id, "chown -h 7 /data/link")?;
    assert_eq!(outside.metadata()?.uid(), 0);

    let (pid, dir) = layers(node)?.remove(0);
    assert_mentions(
        &node.read(&format!("/proc/{pid}/status"))?,
        &["CapPrm:\t00000000802800df", "NoNewPrivs:\t1"],
    );
    assert_eq!(dir.metadata()?.mode() & 0o777, 0o700);
    let as_another_user = node.enter(|| {
        let mount = File::open(dir.join("mount"))?;
        rustix::thread::set_thread_uid(rustix::fs::Uid::from_raw(999))?;
        Ok(rustix::fs::openat(
            mount,
            "db",
            rustix::fs::OFlags::RDONLY,
            rustix::fs::Mode::empty(),
        )
        .err())
    })?;
    assert_eq!(as_another_user, Some(rustix::io::Errno::ACCESS));
    failure(on_node(node, &format!("rm -rf {}/mount", dir.display())));
    assert_eq!(shim.exec(&id, "cat /data/db/rows")?, "old");
    Ok(())
}

fn the_mounts_restrictions_are_kept(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    on_node(
        node,
        &format!("cp {} share/true", tools::busybox()?.display()),
    )?;
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC;
    node.enter(|| Ok(mount(NONE, &share, NONE, flags, NONE)?))?;
    let app = app("app", &share, 0).mount_option("readonly", true);
    let id = node.shim().launch(&isolated_pod(), &app)?;
    assert_mentions(
        &failure(node.shim().exec(&id, "/data/true")),
        &["Permission denied"],
    );
    // The container's own mount is read-only in any case, so this goes to the layer's.
    for dir in [share, layers(node)?[0].1.join("mount")] {
        for (script, error) in [("./true", "Permission denied"), ("touch new", "Read-only")] {
            let script = format!("cd {} && {script}", dir.display());
            assert_mentions(&failure(on_node(node, &script)), &[error]);
        }
    }
    Ok(())
}

fn fsync_and_close_return_the_errors_below(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let _server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let (shim, app) = (node.shim(), app("app", &volume, 0));
    for pod in [Pod::new("plain"), isolated_pod()] {
        let id = shim.launch(&pod, &app)?;
        for (script, error) in [
            ("sync /data/full", "No space left"),
            (
                "dd if=/dev/null of=/data/full conv=notrunc",
                "quota exceeded",
            ),
        ] {
            assert_mentions(&failure(shim.exec(&id, script)), &[error]);
        }
    }
    assert_eq!(layers(node)?.len(), 1);
    Ok(())
}

fn syncfs_fails_with_the_wrapper(node: &mut Node) -> Result<()> {
    const RUNTIME_DEFAULT: u32 = 0;
    const UNCONFINED: u32 = 1;
    let share = share(node)?;
    // busybox's `sync -f` ignores the error.
    let (program, bin) = (file_user()?, fixtures::volume(node)?);
    on_node(node, &format!("cp {} {}", program.display(), bin.display()))?;
    let shim = node.shim();
    let syncfs = |id: &str| shim.exec(id, "printf 'open read /data\\nsyncfs' | /test/file-user");
    let launch = |sandbox, app: Container| shim.launch_in(sandbox, &app.mount(&bin, "/test"));
    let plain = shim.run_pod(&Pod::new("plain"))?;
    let isolated = shim.run_pod(&isolated_pod())?;
    assert_eq!(syncfs(&launch(&plain, app("app", &share, 0))?)?, "ok\nok");
    let reader = app("reader", &share, 0).mount_option("readonly", true);
    assert_eq!(syncfs(&launch(&isolated, reader)?)?, "ok\nok");
    for profile in [RUNTIME_DEFAULT, UNCONFINED] {
        let app = app(&format!("app-{profile}"), &share, 0)
            .security("seccomp", serde_json::json!({"profile_type": profile}));
        let id = launch(&isolated, app)?;
        assert_eq!(syncfs(&id)?, "ok\nENOSYS");
        // The default profile forbids this, and still has to.
        let unshared = shim.exec(&id, "unshare --user true");
        assert_eq!(unshared.is_ok(), profile == UNCONFINED, "{unshared:?}");
    }
    assert_omits(&node.shim_log(), "syncfs on");
    Ok(())
}

fn syncfs_is_named_as_a_loss_without_it(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    node.shim()
        .launch(&isolated_pod(), &app("app", &share, 0))?;
    node.await_log("syncfs on /data, which", 1)
}

fn locks_reach_the_filesystem_below(node: &mut Node) -> Result<()> {
    use nix::fcntl::{FcntlArg, fcntl};
    use rustix::fs::{FlockOperation, fcntl_lock, flock};

    let share = share(node)?;
    node.shim()
        .launch(&isolated_pod(), &app("app", &share, 0))?;
    let through = layers(node)?[0].1.join("mount/secret");
    let open =
        |path: &Path| node.enter(|| Ok(File::options().read(true).write(true).open(path)?));
    let (below, above) = (open(&share.join("secret"))?, open(&through)?);
    let is_locked = || -> Result<bool> {
        let mut asked = nix::libc::flock {
            l_type: nix::libc::F_WRLCK.try_into()?,
            l_whence: 0,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        };
        fcntl(&below, FcntlArg::F_OFD_GETLK(&mut asked))?;
        Ok(i32::from(asked.l_type) != nix::libc::F_UNLCK)
    };
    fcntl_lock(&above, FlockOperation::NonBlockingLockExclusive)?;
    assert!(is_locked()?);
    drop(open(&through)?);
    assert!(
        !is_locked()?,
        "closing any descriptor ends a process's locks"
    );

    flock(&below, FlockOperation::LockExclusive)?;
    assert!(flock(&above, FlockOperation::NonBlockingLockShared).is_err());
    // More waiters than the layer has threads for other calls.
    let waiters = (0..80)
        .map(|_| open(&through))
        .collect::<Result<Vec<_>>>()?;
    let waiters = Vec::from_iter(
        waiters
            .into_iter()
            .map(|file| std::thread::spawn(move || flock(&file, FlockOperation::LockExclusive))),
    );
    assert_eq!(node.read(&through.to_string_lossy())?, SECRET);
    drop(below);
    waiters
        .into_iter()
        .try_for_each(|waiter| Ok(waiter.join().expect("it panicked")?))
}

fn a_long_walk_does_not_fill_it(node: &mut Node) -> Result<()> {
    const DIRECTORIES: usize = 30_000;
    let share = share(node)?;
    node.enter(|| {
        Ok((0..DIRECTORIES).try_for_each(|name| {
            fs::create_dir_all(share.join(format!("many/{}/{name}", name % 100)))
        })?)
    })?;
    let id = node
        .shim()
        .launch(&isolated_pod(), &app("app", &share, 0))?;
    let walked = node.shim().exec(
        &id,
        "cd /data/db; find /data/many -maxdepth 2 -mindepth 2 -type d | wc -l; cat rows; /bin/pwd",
    )?;
    assert_eq!(walked, format!("{DIRECTORIES}\nold\n/data/db"));
    let descriptors: usize =
        on_node(node, &format!("ls /proc/{}/fd | wc -l", layers(node)?[0].0))?.parse()?;
    assert!(descriptors < DIRECTORIES / 2, "{descriptors}");
    Ok(())
}
