//! Volumes keep their owners under any range, or the container is refused before it exists.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, SECRET};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::{wait, workspace};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::{AGENTS, id, isolated_pod};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    suite.add(the_probe_sees_a_mount_at_once, &[V2]);
    let v1_7 = V1_7.with_wrapper();
    suite.add(files_keep_their_owners_under_a_new_range, &[v1_7, V2, CRIO]);
    suite.add(each_kind_shows_the_owners_on_disk, &[v1_7, V2, CRIO]);
    suite.add(an_unmappable_filesystem_is_named, &[v1_7, V2]);
    suite.add(a_hung_mount_stalls_nothing_else, &[V2]);
    suite.add(a_container_under_chroot_is_left_running, &[V2]);
}

/// Mounts a new filesystem that only the node sees.
pub(super) fn mount_new(node: &Node, dir: PathBuf, kind: &str, options: &str) -> Result<PathBuf> {
    fs::create_dir(&dir)?;
    let flags = MsFlags::empty();
    node.enter(|| Ok(mount(Some("test"), &dir, Some(kind), flags, Some(options))?))?;
    Ok(dir)
}

fn owners(path: &Path) -> Result<(u32, u32)> {
    Ok(path.metadata().map(|file| (file.uid(), file.gid()))?)
}

fn files_keep_their_owners_under_a_new_range(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let (shim, volume) = (node.shim(), fixtures::volume(node)?);
    fs::set_permissions(&volume, Permissions::from_mode(0o777))?;
    // One pod, with `script` run as root and as 1000. Returns its first host id and the outputs.
    let live = |script: &str| -> Result<(u32, Vec<String>)> {
        let (sandbox, mut outputs, mut first) = (shim.run_pod(&isolated_pod())?, Vec::new(), 0);
        for user in [0, 1000] {
            let app = Container::new(&format!("as-{user}")).mount(&volume, "/data");
            let app = app.security("run_as_user", id(user));
            let app = app.security("run_as_group", id(user));
            let id = shim.launch_in(&sandbox, &app)?;
            first = shim.uid_range(&id)?.0;
            outputs.push(shim.exec(&id, &format!("f=/data/$(id -u); {script}"))?);
        }
        shim.run(&["rmp", "--force", &sandbox.id])?;
        Ok((first, outputs))
    };
    let (before, _) = live("umask 077; echo mine > $f")?;
    // The lowest free range comes first, so this pod takes the old one.
    node.await_log("freed host ids", 1)?;
    shim.run_pod(&isolated_pod())?;
    let (after, seen) = live("cat $f; stat -c %u:%g $f")?;

    assert!(
        before != 0 && after != 0 && before != after,
        "{before}, {after}"
    );
    assert_eq!(seen, ["mine\n0:0", "mine\n1000:1000"]);
    assert_eq!(owners(&volume.join("0"))?, (0, 0));
    assert_eq!(owners(&volume.join("1000"))?, (1000, 1000));
    Ok(())
}

/// The directories are laid out as a kubelet lays them out.
fn each_kind_shows_the_owners_on_disk(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let [data, inner, empty] = [(); 3].map(|()| fixtures::volume(node));
    let (data, inner, empty) = (data?, inner?, empty?);
    chown(&empty, None, Some(2000))?;
    fs::set_permissions(&empty, Permissions::from_mode(0o2770))?;
    let tokens = mount_new(node, node.path("tokens"), "tmpfs", "")?;
    let (sub_path, log) = (node.path("sub-path"), node.path("termination-log"));
    fs::create_dir(&sub_path)?;
    fs::write(&log, "")?;
    fs::set_permissions(&log, Permissions::from_mode(0o666))?;
    node.enter(|| {
        fs::copy(data.join("secret"), tokens.join("token"))?;
        chown(tokens.join("token"), Some(1000), None)?;
        let none = None::<&str>;
        Ok(mount(
            Some(&inner),
            &sub_path,
            none,
            MsFlags::MS_BIND,
            none,
        )?)
    })?;
    let app = Container::new("app")
        .security("run_as_user", id(1000))
        .security("supplemental_groups", [2000])
        .mount(&inner, "/data/nested")
        .mount(&data, "/data")
        .mount(&empty, "/empty")
        .mount(&sub_path, "/sub-path")
        .mount(&data.join("secret"), "/single")
        .mount(&log, "/dev/termination-log")
        .mount(&tokens, "/tokens")
        .mount_option("readonly", true);
    let look = "stat -c %u:%g /data/secret /data/nested/secret /sub-path/secret /single \
                /dev/termination-log /empty /tokens/token | xargs";

    let (direct, shim) = (node.direct(), node.shim());
    let id = shim.launch(&isolated_pod(), &app)?;
    assert_eq!(shim.exec(&id, look)?, "0:0 0:0 0:0 0:0 0:0 0:2000 1000:0");
    assert_eq!(shim.exec(&id, "cat /tokens/token")?, SECRET);
    assert_mentions(
        &failure(shim.exec(&id, "cat /single")),
        &["Permission denied"],
    );
    assert_mentions(&failure(shim.exec(&id, "touch /tokens/x")), &["Read-only"]);
    shim.exec(&id, "touch /empty/new && echo bye > /dev/termination-log")?;
    assert_eq!(owners(&empty.join("new"))?, (1000, 2000));
    assert_eq!(fs::read_to_string(&log)?, "bye\n");
    assert_eq!(owners(&data.join("secret"))?, (0, 0));

    // Last, since this one could not even have made the nested mount's directory.
    let pod = Pod::new("web").user_namespace(AGENTS);
    let id = direct.launch(&pod, &app.user_namespace(AGENTS))?;
    assert_eq!(direct.exec(&id, look)?, ["65534:65534"; 7].join(" "));
    Ok(())
}

fn an_unmappable_filesystem_is_named(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = mount_new(node, node.path("volume"), "proc", "")?;
    let (direct, shim) = (node.direct(), node.shim());
    let agents_pod = Pod::new("web").user_namespace(AGENTS);
    let agents = Container::new("app").user_namespace_with_volume(AGENTS, &volume);
    if !node.setup().wrapper {
        let error = failure(direct.launch(&agents_pod, &agents));
        assert_mentions(&error, &["MOUNT_ATTR_IDMAP"]);
    }

    let app = Container::new("app").mount(&fixtures::volume(node)?, "/fine");
    let app = app.mount(&volume, "/data");
    for (pod, app) in [(&agents_pod, &agents), (&isolated_pod(), &app)] {
        let sandbox = shim.run_pod(pod)?;
        let refusal = failure(shim.create(&sandbox, app));
        assert_mentions(&refusal, &["cri-shim: ", "volume /data", "on proc", "ext4"]);
        assert_eq!(direct.run(&["ps", "-aq", "--pod", &sandbox.id])?, "");
    }
    shim.launch(&Pod::new("plain"), &app).map(drop)
}

/// Plays a FUSE server that takes one request and never answers it, so that not even SIGKILL
/// frees the caller. Dropping the result does.
fn take_one_request(mut fuse: File) -> Result<File> {
    let mut request = vec![0; 1 << 20];
    ensure!(fuse.read(&mut request)? > 16, "no FUSE_INIT");
    // Length, no error, the request's number; then protocol 7.31 with no options.
    let mut reply = [80_u32, 0].map(u32::to_ne_bytes).concat();
    reply.extend(&request[8..16]);
    reply.extend([7_u32, 31].map(u32::to_ne_bytes).concat());
    reply.resize(80, 0);
    fuse.write_all(&reply)?;
    ensure!(fuse.read(&mut request)? > 0, "no request");
    Ok(fuse)
}

fn a_hung_mount_stalls_nothing_else(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let fuse = File::options().read(true).write(true).open("/dev/fuse")?;
    let fd = fuse.as_raw_fd();
    let options = format!("fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other");
    let hung = mount_new(node, node.path("hung"), "fuse.test", &options)?;
    let server = thread::spawn(|| take_one_request(fuse));
    let sandbox = node.shim().run_pod(&isolated_pod())?;
    let create = |node: &Node, volume: &Path| {
        let app = Container::new("app").mount(volume, "/data");
        failure(node.shim().create(&sandbox, &app))
    };

    let claim = hung.join("claim");
    let (_fuse, refusal) = thread::scope(|scope| -> Result<_> {
        let stalled = scope.spawn(|| create(node, &claim));
        let fuse = server.join().expect("the server panicked")?;
        let healthy = Container::new("healthy").mount(&fixtures::volume(node)?, "/data");
        let id = node.shim().launch_in(&sandbox, &healthy)?;
        assert_eq!(node.shim().exec(&id, "cat /data/secret")?, SECRET);
        Ok((fuse, stalled.join().expect("it was not refused")))
    })?;
    assert_mentions(
        &refusal,
        &["cri-shim: ", "volume /data", "has not answered"],
    );

    let edits = json!({"deviceNodes": [{"path": "/dev/hung", "hostPath": claim}]});
    let device = crate::cdi_edits::asking_for(node, "0.5.0", edits)?;
    let refusal = failure(node.shim().create(&sandbox, &device));
    assert_mentions(&refusal, &["CDI", "has not answered"]);

    // A retry adds no second stuck process, and the first does not keep the shim from exiting.
    assert_mentions(&create(node, &claim), &["has not answered"]);
    let probes = node.enter(|| {
        let lines = fs::read_dir("/proc")?.flatten();
        let lines = lines.filter_map(|entry| fs::read_to_string(entry.path().join("cmdline")).ok());
        Ok(lines.filter(|line| line.contains("probe-mounts")).count())
    })?;
    assert_eq!(
        probes, 2,
        "one is stuck, and one waits for the next container"
    );
    node.set_policy(POOL_POLICY)?;
    node.shim().run(&["rmp", "--force", &sandbox.id]).map(drop)
}

/// Started behind the shim's back, so that verification surely comes after the chroot.
fn a_container_under_chroot_is_left_running(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let app = Container::new("app")
        .mount(&fixtures::volume(node)?, "/data")
        .script("mkdir /jail; cp /bin/busybox /jail; exec chroot /jail /busybox sleep 3600");
    let id = node
        .shim()
        .create(&node.shim().run_pod(&isolated_pod())?, &app)?;
    node.kill_shim();
    node.direct().start(&id)?;
    wait::until("the chroot", Duration::from_secs(30), || {
        ensure!(
            node.direct()
                .proc_file(&id, "cmdline")?
                .starts_with("/busybox")
        );
        Ok(())
    })?;
    node.start_shim()?;
    node.await_log("it has changed its root", 1)?;
    assert_eq!(node.shim().status(&id)?["state"], "CONTAINER_RUNNING");
    Ok(())
}

/// The probe keeps its mount table for a moment, which is too short for two creates by crictl.
fn the_probe_sees_a_mount_at_once(node: &mut Node) -> Result<()> {
    let volume = node.path("volume");
    let below = volume.join("below");
    fs::create_dir_all(&below)?;
    node.enter(|| {
        let mut probe = Command::new(workspace::product("cri-shim")?)
            .arg("probe-mounts")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut questions = probe.stdin.take().context("no pipe")?;
        // Its first line says that it is ready.
        let output = probe.stdout.take().context("no pipe")?;
        let mut answers = BufReader::new(output).lines().skip(1);
        let mut submounts = || -> Result<Value> {
            writeln!(
                questions,
                "{}",
                json!({"paths": [volume], "only_hangs": false})
            )?;
            let answer = answers.next().context("no answer")??;
            Ok(serde_json::from_str::<Value>(&answer)?["submounts"].take())
        };
        assert_eq!(submounts()?, json!([]));
        let tmpfs = Some("tmpfs");
        mount(tmpfs, &below, tmpfs, MsFlags::empty(), None::<&str>)?;
        assert_eq!(submounts()?[0][0], json!(below));
        drop(questions);
        Ok(probe.wait().map(drop)?)
    })
}
