//! A privileged container of a listed namespace has every right in its pod, and nothing of the node.
//!
//! The controls are privileged on this machine, so they only read.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, RANGE};
use cri_shim_integration::host::{Node, Runtime, docker};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::{nested, workspace};
use rustix::fs::{XattrFlags, setxattr};
use serde_json::json;

use super::read_only::open_dir;
use super::refusals::tenants;
use super::{AGENTS, HOST_IDS};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

const RUNTIME_DEFAULT: u8 = 0;
const BINFMT: &str = "/proc/sys/fs/binfmt_misc";
const CGROUPS: &str = "/sys/fs/cgroup";

/// Under cgroup v1 it enters the hierarchy of the controller `$1`.
const CD: &str = "enter() { cd /sys/fs/cgroup/$1 2>/dev/null || cd /sys/fs/cgroup; }";

pub(super) fn register(suite: &mut Suite) {
    let newest = [V2, CRIO].map(|setup| setup.with_wrapper());
    let with_old = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(docker_builds_runs_and_stops_while_paused, &newest);
    suite.add(has_every_right_in_the_pod, &with_old);
    suite.add_if(pods_get_binfmt(), has_binfmt_handlers_of_its_own, &newest);
    suite.add_if(
        pods_get_binfmt(),
        an_init_containers_handlers_last,
        &[V1_7, V2].map(|setup| setup.with_wrapper()),
    );
    suite.add(has_nothing_of_the_node, &with_old);
    suite.add(lives_through_restarts_and_a_changed_list, &newest);
    suite.add(a_large_range_counts_as_several, &[V2]);
    suite.add(the_pods_other_containers_gain_nothing, &newest);
    suite.add(is_verified_before_its_code_runs, &[V2.with_wrapper()]);
    suite.add(a_store_of_host_roots_is_refused, &newest);
    suite.add(is_refused_elsewhere_and_without_the_wrapper, &[V2, CRIO]);
    suite.add(is_named_by_audit_and_status, &[V2.with_wrapper()]);
}

fn policy(node: &Node) -> String {
    let allowed = node.path("allowed/*");
    format!(
        "{POOL_POLICY}\nauto_namespaces = ['tenant-*']\nprivileged_namespaces = ['ci-*']\n\
         host_paths = [{allowed:?}]"
    )
}

fn set_policy(node: &mut Node) -> Result<()> {
    node.set_policy(&policy(node))
}

fn pod_in(namespace: &str) -> Pod {
    let pod = Pod::new("job").namespace(namespace);
    pod.security("privileged", true)
}

fn listed() -> Pod {
    pod_in("ci-a")
}

/// With what a kubelet sends beside the flag, and a runtime then ignores.
fn privileged(name: &str) -> Container {
    Container::new(name)
        .security("privileged", true)
        .security("capabilities", json!({"drop_capabilities": ["ALL"]}))
        .security("seccomp", json!({"profile_type": RUNTIME_DEFAULT}))
        .security("masked_paths", ["/proc/keys"])
        .security("readonly_paths", ["/proc/sys"])
}

/// The same container outside the policy. CRI-O cannot start one on a machine whose root lacks a
/// capability, so only containerd has this control.
fn on_the_node(node: &Node, app: &Container) -> Result<Option<String>> {
    if node.setup().runtime == Runtime::Crio {
        return Ok(None);
    }
    let id = node.shim().launch(&pod_in("plain"), app)?;
    assert_eq!(node.shim().uid_range(&id)?, HOST_IDS);
    Ok(Some(id))
}

fn docker_builds_runs_and_stops_while_paused(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&listed())?;
    // The first mount of the pod's sysfs is then a read-only one, on CRI-O too.
    shim.launch_in(&sandbox, &Container::new("runner"))?;
    let id = docker::start(node, &sandbox)?;
    assert_eq!(shim.exec(&id, "docker info -f {{.Driver}}")?, "overlay2");
    shim.exec(&id, nested::BUILD)?;
    assert_eq!(shim.exec(&id, nested::SERVE)?, nested::SERVED);
    let mounting =
        "docker run --rm --privileged built sh -c 'mount -t tmpfs x /www && ls /dev/fuse'";
    assert_eq!(shim.exec(&id, mounting)?, "/dev/fuse");

    shim.exec(&id, "docker pause web")?;
    let cgroups = || {
        let dirs = node.cgroup_dirs();
        let dirs = dirs.iter().filter_map(|dir| dir.to_str());
        let mut args = Vec::from_iter(dirs);
        let pattern = format!("*{id}*");
        args.extend(["-ignore_readdir_race", "-type", "d", "-path", &pattern]);
        node.run("find".as_ref(), &args)
    };
    assert_mentions(&cgroups()?, &[&format!("{id}/docker/")]);
    let stopped = shim.run(&["stopp", &sandbox.id]);
    // A process that stayed frozen would outlive the node.
    for cgroup in cgroups()?.lines() {
        let _ = fs::write(Path::new(cgroup).join("freezer.state"), "THAWED");
    }
    stopped?;
    assert!(node.processes_of(&id)?.is_empty());
    shim.run(&["rmp", &sandbox.id])?;
    assert_eq!(cgroups()?, "");
    Ok(())
}

fn has_every_right_in_the_pod(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let rights = "grep -hE '^(CapEff|Seccomp):' /proc/1/status /proc/self/status";
    let all = match on_the_node(node, &privileged("app"))? {
        Some(control) => shim.exec(&control, rights)?,
        None => ["CapEff:\t000001ffffffffff\nSeccomp:\t0"; 2].join("\n"),
    };

    // The kubelet's own range, and the mount of a pod that runs kind.
    let app = privileged("app").mount(Path::new(CGROUPS), CGROUPS);
    for (pod, app, ids) in [
        (listed(), app.clone(), 4 * RANGE),
        (
            listed().user_namespace(AGENTS),
            app.user_namespace(AGENTS),
            RANGE,
        ),
    ] {
        let id = shim.launch(&pod, &app)?;
        assert_eq!(shim.uid_range(&id)?.1, ids);
        assert_eq!(shim.exec(&id, rights)?, all);
        for script in [
            "echo 1 >/proc/sys/net/ipv4/ip_forward",
            "echo 1400 >/sys/class/net/eth0/mtu",
            "unshare -mpf sh -c 'mount -t proc proc /proc'",
            "unshare -mn sh -c 'mount -t sysfs sysfs /sys && grep sysfs /proc/mounts | tail -n1 | grep rw,'",
            "true <>/dev/fuse && tunctl -t tap0",
            "enter pids; mkdir child && echo $$ >child/cgroup.procs && grep :/child /proc/self/cgroup",
        ] {
            shim.exec(&id, &format!("{CD}; {script}"))?;
        }
    }
    let id = shim.launch(&tenants("web"), &Container::new("app"))?;
    assert_eq!(shim.uid_range(&id)?.1, RANGE);
    Ok(())
}

/// That takes Linux 6.7, and a machine without handlers that work in containers.
fn pods_get_binfmt() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers = Vec::from_iter(
        release
            .split('.')
            .map_while(|part| part.parse::<u32>().ok()),
    );
    let is_fixed = |handler: fs::DirEntry| {
        let text = fs::read_to_string(handler.path()).unwrap_or_default();
        text.lines()
            .any(|line| line.starts_with("flags:") && line.contains('F'))
    };
    numbers >= vec![6, 7] && fs::read_dir(BINFMT).is_ok_and(|all| !all.flatten().any(is_fixed))
}

fn has_binfmt_handlers_of_its_own(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let id = shim.launch(&listed(), &privileged("app"))?;
    assert_ne!(shim.uid_range(&id)?, HOST_IDS);
    // An installer has mounts of its own, which end with it.
    let register = format!("echo :foreign:M::FOREIGN::/bin/cat: >{BINFMT}/register");
    shim.exec(
        &id,
        &format!("unshare -mpf sh -c 'mount -t proc x /proc && mount -t binfmt_misc x {BINFMT} && {register}'"),
    )?;
    let run = "echo FOREIGN >/tmp/program && chmod +x /tmp/program && /tmp/program";
    assert_eq!(shim.exec(&id, run)?, "FOREIGN");
    for (pod, app) in [
        (listed(), privileged("app")),
        (Pod::new("plain"), Container::new("app")),
    ] {
        let other = shim.launch(&pod, &app)?;
        assert_mentions(&failure(shim.exec(&other, run)), &["FOREIGN: not found"]);
    }
    Ok(())
}

/// `docker buildx create --driver kubernetes` installs QEMU in this way.
fn an_init_containers_handlers_last(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&listed())?;
    let register = format!("echo :foreign:M::FOREIGN::/bin/cat: >{BINFMT}/register");
    // On the node this would register a handler for the whole machine.
    let script = format!("grep -q 262144 /proc/self/uid_map && {register}");
    let installer = shim.launch_in(&sandbox, &privileged("qemu").script(&script))?;
    assert_eq!(shim.await_exit(&installer)?, 0);
    shim.run(&["rm", &installer])?;
    let run = "echo FOREIGN >/tmp/program && chmod +x /tmp/program && /tmp/program";
    for app in [privileged("engine"), Container::new("runner")] {
        assert_eq!(shim.exec(&shim.launch_in(&sandbox, &app)?, run)?, "FOREIGN");
    }
    let status = shim.json(&["inspectp", &sandbox.id])?;
    let mounts = node.read(&format!("/proc/{}/mountinfo", status["info"]["pid"]))?;
    assert_eq!(mounts.matches(BINFMT).count(), 1, "{mounts}");
    assert_mentions(&mounts, &[&format!("{BINFMT} ro,")]);
    Ok(())
}

fn lives_through_restarts_and_a_changed_list(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let sandbox = node.shim().run_pod(&listed())?;
    let launch = |node: &Node| {
        let app = privileged(&format!("app{}", node.serial()));
        node.shim().launch_in(&sandbox, &app)
    };
    let uses_its_rights = |node: &Node, id: &str| {
        // The name would be taken if two containers had the same cgroup.
        let script = format!("{CD}; enter pids; mkdir child && true <>/dev/fuse");
        node.shim().exec(id, &script).map(drop)
    };
    let [first, second] = [launch(node)?, launch(node)?];
    uses_its_rights(node, &first)?;

    node.kill_shim();
    node.start_shim()?;
    node.shim().run(&["update", "--cpu-share=512", &second])?;
    uses_its_rights(node, &second)?;
    node.shim().run(&["stop", &first])?;
    let third = launch(node)?;

    node.set_policy(&policy(node).replace("['ci-*']", "[]"))?;
    uses_its_rights(node, &third)?;
    assert_mentions(&failure(launch(node)), &["privileged_namespaces"]);
    Ok(())
}

fn a_large_range_counts_as_several(node: &mut Node) -> Result<()> {
    node.set_policy(&policy(node).replace(":1048576", &format!(":{}", 5 * RANGE)))?;
    let shim = node.shim();
    shim.run_pod(&listed())?;
    shim.run_pod(&tenants("web"))?;
    let status = node.run(
        &workspace::product("cri-shim")?,
        &["status", "--config=shim.toml"],
    )?;
    let refusal = failure(shim.run_pod(&tenants("more")));
    assert_mentions(&format!("{status}{refusal}"), &["5 used, 0 free", "5 of 5"]);
    assert_omits(&refusal, "/etc/subuid");
    Ok(())
}

fn has_nothing_of_the_node(node: &mut Node) -> Result<()> {
    let (reserved, cpus) = fixtures::reserve_first_cpu()?;
    node.set_policy(&format!("{}\n{cpus}", policy(node)))?;
    let shim = node.shim();
    let volume = open_dir(node.path("allowed/volume"))?;
    let nodes = open_dir(node.path("nodes"))?;
    // Major 60 has no driver, so opening it gives ENXIO if the device cgroup allows it.
    let unnamed = node.path("allowed/unnamed");
    fs::hard_link(node.path("accel/accelctl"), &unnamed)?;
    fs::set_permissions(&unnamed, Permissions::from_mode(0o666))?;
    let with_mounts = |app: Container| {
        (app.mount_option("readonly", true))
            .mount(&nodes, "/nodes")
            .mount_option("readonly", true)
            .mount(&unnamed, "/unnamed")
            .resource("memory_limit_in_bytes", 128 << 20)
    };
    let app = with_mounts(privileged("app").mount(&volume, "/data"));
    let devices = "find /dev -type b -o -type c | grep -v pts/ | sort | xargs";
    let sees_others = "find /sys/fs/cgroup -name kubepods";
    if let Some(control) = on_the_node(node, &app)? {
        assert_mentions(&shim.exec(&control, devices)?, &["/dev/kmsg"]);
        assert_mentions(
            &failure(shim.exec(&control, "cat /unnamed")),
            &["No such device"],
        );
        assert_ne!(shim.exec(&control, "grep -v :/$ /proc/1/cgroup")?, "");
    }

    let kubelets = with_mounts(privileged("app").user_namespace_with_volume(AGENTS, &volume));
    for (pod, app) in [(listed(), app), (listed().user_namespace(AGENTS), kubelets)] {
        let sandbox = shim.run_pod(&pod)?;
        let id = shim.launch_in(&sandbox, &app)?;
        assert_ne!(shim.uid_range(&id)?, HOST_IDS);
        let exec = |script: &str| shim.exec(&id, &format!("{CD}; {script}"));
        assert_eq!(
            exec(devices)?,
            "/dev/full /dev/fuse /dev/net/tun /dev/null /dev/random /dev/tty /dev/urandom /dev/zero"
        );
        assert_mentions(&node.shim_log(), &["a device through its volume /unnamed"]);
        assert_eq!(exec(sees_others)?, "");
        assert_eq!(exec("grep -cv :/$ /proc/1/cgroup; true")?, "0");
        exec("mkdir /tmp/m")?;
        let limit = "$(ls memory.max memory.limit_in_bytes 2>/dev/null)";
        for (script, error) in [
            ("cat /unnamed", "not permitted"),
            ("mknod /tmp/disk b 7 0", "not permitted"),
            ("mount -t devtmpfs x /tmp/m", "ermission denied"),
            (
                &format!("enter memory; echo 1G >{limit}"),
                "ermission denied",
            ),
            (&format!("enter memory; chmod 666 {limit}"), "not permitted"),
            (&format!("enter memory; chown 0 {limit}"), "not permitted"),
            ("enter pids; echo max >pids.max", "ermission denied"),
            (
                &format!("enter cpuset; echo {reserved} >cpuset.cpus"),
                "ermission denied",
            ),
            (&format!("taskset -c {reserved} true"), "Invalid argument"),
            ("ulimit -r 99", "not permitted"),
            ("true >>/proc/sys/kernel/core_pattern", "ermission denied"),
            (
                "true >>/sys/kernel/mm/transparent_hugepage/enabled",
                "can't create",
            ),
            (
                "mount -o remount,bind,rw /data; touch /data/new",
                "Read-only",
            ),
            (
                "mount -o remount,bind,rw /nodes; touch /nodes/new",
                "Read-only",
            ),
            (
                "mount --bind /data /tmp/m; mount -o remount,bind,rw /tmp/m; touch /tmp/m/new",
                "Read-only",
            ),
        ] {
            assert_mentions(&failure(exec(script)), &[error]);
        }
        assert_eq!(exec(&format!("enter memory; cat {limit}"))?, "134217728");

        // Nor does a child cgroup of its own lead to the reserved CPU.
        let in_child = format!(
            "enter cpuset; mkdir container; cat cpuset.mems >container/cpuset.mems; \
             echo {reserved} >container/cpuset.cpus; echo $$ >container/cgroup.procs; \
             taskset -c {reserved} true"
        );
        assert_mentions(&failure(exec(&in_child)), &["affinity: Invalid argument"]);

        for (app, words) in [
            (privileged("a").mount(&nodes, "/nodes"), "host_paths"),
            (
                privileged("b")
                    .mount(Path::new("/sys"), "/host")
                    .mount_option("readonly", true),
                "the node's cgroups",
            ),
        ] {
            assert_mentions(
                &failure(shim.create(&sandbox, &app)),
                &["cri-shim: ", words],
            );
        }
    }
    Ok(())
}

fn the_pods_other_containers_gain_nothing(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let look = "grep -E '^Cap(Eff|Bnd)' /proc/1/status; ls /dev; \
                grep -E ' /(sys|proc)' /proc/mounts | cut -d' ' -f2,4 | cut -d, -f1 | sort";
    let control = shim.launch(&tenants("web"), &Container::new("app"))?;
    let sandbox = shim.run_pod(&listed())?;
    let before = shim.launch_in(&sandbox, &Container::new("before"))?;
    let engine = shim.launch_in(&sandbox, &privileged("engine"))?;
    let after = shim.launch_in(&sandbox, &Container::new("after"))?;
    let write = "echo 1400 >/sys/class/net/eth0/mtu";
    for id in [before, after] {
        assert_eq!(shim.exec(&id, look)?, shim.exec(&control, look)?);
        for script in [write, &format!("{CD}; enter pids; mkdir child")] {
            assert_mentions(&failure(shim.exec(&id, script)), &["Read-only"]);
        }
    }
    shim.exec(&engine, write).map(drop)
}

/// An OCI runtime that gives the container something else than the wrapper has asked for.
fn is_verified_before_its_code_runs(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let edit = node.path("edit.sed");
    let runtime = node.path("bin/careless-runc");
    let script = format!(
        "#!/bin/sh\nfor word; do [ \"$last\" = --bundle ] && sed -i -f {edit:?} \"$word/config.json\"; \
         last=$word; done\nexec {:?} \"$@\"\n",
        node.oci_runtime()
    );
    fs::write(&runtime, script)?;
    fs::set_permissions(&runtime, Permissions::from_mode(0o755))?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&listed())?;
    let settings = json!({"runtime": runtime, "run_dir": node.run_dir()});
    fs::write(
        node.wrapper_link().with_extension("json"),
        settings.to_string(),
    )?;
    let volume = open_dir(node.path("allowed/volume"))?;
    let launch = |change: &str| {
        fs::write(&edit, change)?;
        let app = privileged(&format!("app{}", node.serial()));
        shim.launch_in(
            &sandbox,
            &app.mount(&volume, "/data").script("touch /data/ran"),
        )
    };
    let seccomp = r#"s/"linux":{/&"seccomp":{"defaultAction":"SCMP_ACT_LOG"},/"#;
    for (change, words) in [
        (
            r#"s/"allow":false/"allow":true/"#,
            "allows every block device",
        ),
        (r#"s/"minor":229/"minor":228/"#, "denies /dev/fuse"),
        (r#"s/,{"type":"cgroup"}//"#, "the node's cgroup namespace"),
        (
            r#"s/"linux":{/&"maskedPaths":["\/proc\/keys"],/"#,
            "its /proc/keys is masked",
        ),
        (r#"s/"CAP_SYS_ADMIN",//g"#, "lacks the capabilities"),
        (seccomp, "has a seccomp profile"),
    ] {
        assert_mentions(
            &failure(launch(change)),
            &["cannot be privileged in its pod", words],
        );
        assert!(!volume.join("ran").exists(), "{change}");
    }
    shim.await_exit(&launch("")?)?;
    assert!(volume.join("ran").exists());
    Ok(())
}

fn a_store_of_host_roots_is_refused(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&listed())?;
    for (name, replaced) in [
        ("docker", "overlay2/1f/diff/etc/app"),
        ("buildkit", "runc-overlayfs/snapshots/snapshots/7/fs/app"),
    ] {
        let store = node.path("allowed").join(name);
        let replaced = store.join(replaced);
        fs::create_dir_all(&replaced)?;
        let launch = |attempt: &str| {
            let app = privileged(&format!("{name}-{attempt}"));
            shim.launch_in(&sandbox, &app.mount(&store, "/store"))
        };
        // An engine in a pod marks the directory so.
        setxattr(&replaced, "user.overlay.opaque", b"y", XattrFlags::empty())?;
        launch("own")?;
        setxattr(
            &replaced,
            "trusted.overlay.opaque",
            b"y",
            XattrFlags::empty(),
        )?;
        assert_mentions(
            &failure(launch("old")),
            &["volume /store", "empty the volume"],
        );
    }
    Ok(())
}

fn is_refused_elsewhere_and_without_the_wrapper(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    let app = privileged("app");
    let kubelets = pod_in("tenant-a").user_namespace(AGENTS);
    let kubelets_app = app.clone().user_namespace(AGENTS);
    for (pod, app, words) in [
        (pod_in("tenant-a"), &app, "privileged_namespaces"),
        (kubelets, &kubelets_app, "privileged_namespaces"),
        (listed(), &app, "cri-shim-oci"),
    ] {
        assert_mentions(&failure(shim.launch(&pod, app)), &["cri-shim: ", words]);
    }
    Ok(())
}

fn is_named_by_audit_and_status(node: &mut Node) -> Result<()> {
    node.set_policy(&format!("{}\nmode = 'audit'", policy(node)))?;
    let shim = node.shim();
    let id = shim.launch(&listed(), &privileged("app"))?;
    assert_eq!(shim.uid_range(&id)?, HOST_IDS);
    let log = node.shim_log();
    let line = log.lines().rfind(|line| line.contains("audit: would plan"));
    assert_mentions(line.unwrap_or_default(), &["privileged in the pod only"]);
    assert_omits(&log, "would refuse");

    set_policy(node)?;
    node.shim().launch(&listed(), &privileged("app"))?;
    let status = node.run(
        &workspace::product("cri-shim")?,
        &["status", "--config=shim.toml"],
    )?;
    assert_mentions(&status, &["privileged in the pod only, with"]);
    Ok(())
}
