//! Engines and systemd in pods that are privileged in the pod only, under cgroup v2 and a kubelet.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, ENGINES, Guest, Handler, Limits, PATIENCE, Via};
use cri_shim_integration::nested::{self, CONTEXT, ENTRY_POINT};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::kubelet::{self, POOL};
use crate::limits::{self, MIB, UNRESERVED_CPUS};
use crate::settings;

/// The group of Docker's socket in GitHub's manifest.
const DOCKER_GROUP: u32 = 123;

fn while_listed<T>(guest: &Guest, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let listed = |config: &str| {
        let config = config.replace("[userns]", "[userns]\nprivileged_namespaces = ['default']");
        format!("{config}\n[pods]\nkubeconfig = '/etc/kubernetes/kubeconfig'")
    };
    settings::SHIM.while_changed(guest, listed, work)
}

/// A pod whose one container is privileged and has the image of [`nested`].
fn pod(name: &str, handler: Handler) -> Result<Value> {
    let mut pod = Cluster::pod(name, handler);
    let spec = &mut pod["spec"];
    spec["terminationGracePeriodSeconds"] = 1.into();
    spec["volumes"] = json!([{"name": "usr", "hostPath": {"path": ENGINES}}]);
    spec["containers"][0] = json!({
        "name": "app",
        "image": format!("registry.test/{}:1", nested::publish()?),
        "securityContext": {"privileged": true},
        "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": true}],
    });
    Ok(pod)
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().expect("it is a list").push(item);
}

fn exec(cluster: &Cluster, pod: &str, container: &str, script: &str) -> Result<String> {
    cluster.kubectl(&[
        "exec",
        pod,
        "--container",
        container,
        "--",
        "sh",
        "-c",
        script,
    ])
}

fn expect(found: &str, wanted: &str) -> Result<()> {
    ensure!(found == wanted, "found {found:?} in place of {wanted:?}");
    Ok(())
}

fn expect_isolated(guest: &Guest, pid: u64) -> Result<()> {
    let map = guest.read(&format!("/proc/{pid}/uid_map"))?;
    match map.split_whitespace().collect::<Vec<_>>()[..] {
        ["0", first, "262144"] if POOL.contains(&first.parse()?) => Ok(()),
        _ => anyhow::bail!("its uid_map is {map:?}"),
    }
}

/// Deletes the pod, and waits until the cgroups that it had are gone.
fn delete(guest: &Guest, cluster: &Cluster, name: &str) -> Result<()> {
    let pod = cluster.get(&format!("pod/{name}"))?;
    let uid = pod["metadata"]["uid"].as_str().context("it has no UID")?;
    let slice = format!("*pod{}.slice", uid.replace('-', "_"));
    let find = || guest.run(&["find", "/sys/fs/cgroup", "-maxdepth", "3", "-name", &slice]);
    ensure!(!find()?.is_empty(), "it has no cgroup {slice}");
    cluster.delete_pod(name)?;
    wait::until("its cgroups to go", PATIENCE, || expect(&find()?, ""))
}

pub(crate) fn keeps_its_limits(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let name = format!("limited-{}", handler.name());
    let mut pod = pod(&name, handler)?;
    let cgroups = json!({"name": "cgroups", "hostPath": {"path": "/sys/fs/cgroup"}});
    push(&mut pod["spec"]["volumes"], cgroups);
    let app = &mut pod["spec"]["containers"][0];
    push(
        &mut app["volumeMounts"],
        json!({"name": "cgroups", "mountPath": "/sys/fs/cgroup"}),
    );
    app["resources"] = json!({"requests": {"memory": "256Mi"}, "limits": {"memory": "512Mi"}});
    let exec = |script: &str| exec(cluster, &name, "app", script);
    let of_the_node = "ls -d /dev/vda /sys/fs/cgroup/kubepods.slice 2>/dev/null | xargs";

    kubelet::run(guest, cluster, &name, &pod)?;
    expect(
        &exec(of_the_node)?,
        "/dev/vda /sys/fs/cgroup/kubepods.slice",
    )?;
    cluster.delete_pod(&name)?;

    while_listed(guest, || {
        let pid = kubelet::run(guest, cluster, &name, &pod)?;
        expect_isolated(guest, pid)?;
        expect(&exec(of_the_node)?, "")?;
        let swap = limits::limited_swap(guest, 256 * MIB)?;
        let wanted = limits::limits(512 * MIB, swap, UNRESERVED_CPUS);
        limits::expect("at the start", &Limits::of(guest, pid)?, &wanted)?;
        let raise = "cd /sys/fs/cgroup
            for file in memory.max memory.swap.max cpu.max pids.max cpuset.cpus cgroup.max.descendants
            do (true >>$file) 2>&1 | grep -q denied || echo $file; done";
        expect(&exec(raise)?, "")?;
        // Locked memory and niceness are raised. Real-time priority would escape its CPU limit.
        expect(
            &exec("echo $(ulimit -Hl; ulimit -He; ulimit -Hr)")?,
            "unlimited 40 0",
        )?;

        // crun's own child has this name, and the shim must not take the tenant's for it.
        let child = format!(
            "cd /sys/fs/cgroup && {ENTRY_POINT} mkdir container && echo 0 >container/memory.swap.max &&
            echo 0-2 >container/cpuset.cpus && cat container/cpuset.cpus.effective"
        );
        expect(&exec(&child)?, "2")?;
        let status: Value = guest
            .run(&["cri-shim", "status", "--output=json"])?
            .parse()?;
        let mut containers = status["containers"].as_array().into_iter().flatten();
        let own = containers.find(|found| found["pod"] == format!("default/{name}"));
        let own = own.with_context(|| format!("it is not in {status}"))?;
        let read = &own["kernel"];
        expect(read["cpus"].as_str().unwrap_or_default(), UNRESERVED_CPUS)?;
        expect(
            read["swap_max"].as_str().unwrap_or_default(),
            &swap.to_string(),
        )?;

        let id = own["id"].as_str().unwrap_or_default();
        guest.crictl(Via::Shim, &["update", "--cpu-share=512", id])?;
        guest.run(&["systemctl", "daemon-reload"])?;
        exec("true <>/dev/fuse && true <>/dev/net/tun")?;

        let fill =
            "cd /sys/fs/cgroup; mkdir $(seq 1001) 2>/dev/null; grep nr_descendants cgroup.stat";
        expect(&exec(fill)?, "nr_descendants 1000")?;
        let events = cluster.await_events("default", &name, "PrivilegedInPod")?;
        ensure!(
            events[0].contains("privileged in the pod only"),
            "{events:?}"
        );
        delete(guest, cluster, &name)
    })
}

/// A mount for handlers of the pod's own would hide them.
pub(crate) fn keeps_the_nodes_binfmt_handlers(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let register = "mkdir /run/binfmt && mount -t binfmt_misc node /run/binfmt &&
        echo :foreign:M::FOREIGN::/usr/bin/cat:F >/run/binfmt/register";
    guest.run(&["sh", "-c", register])?;
    let name = "cross-build";
    let outcome = while_listed(guest, || {
        let pod = pod(name, Handler::Wrapped)?;
        expect_isolated(guest, kubelet::run(guest, cluster, name, &pod)?)?;
        let run = "echo FOREIGN >/tmp/program && chmod +x /tmp/program && /tmp/program";
        expect(&exec(cluster, name, "app", run)?, "FOREIGN")?;
        cluster.delete_pod(name)
    });
    guest.run(&[
        "sh",
        "-c",
        "echo -1 >/run/binfmt/foreign && umount /run/binfmt",
    ])?;
    outcome
}

/// The pod has the shape of GitHub's runner in dind mode.
pub(crate) fn a_runner_uses_docker(
    guest: &Guest,
    cluster: &Cluster,
    handler: Handler,
) -> Result<()> {
    let name = format!("runner-{}", handler.name());
    let mut pod = pod(&name, handler)?;
    let spec = &mut pod["spec"];
    let mut dind = spec["containers"][0].take();
    for (volume, path) in [("work", "/home/runner/_work"), ("dind-sock", "/var/run")] {
        push(
            &mut spec["volumes"],
            json!({"name": volume, "emptyDir": {}}),
        );
        push(
            &mut dind["volumeMounts"],
            json!({"name": volume, "mountPath": path}),
        );
    }
    spec["containers"][0] = json!({
        "name": "runner",
        "image": dind["image"],
        "env": [{"name": "HOME", "value": "/home/runner/_work"}],
        "securityContext": {"runAsUser": 1001, "runAsGroup": DOCKER_GROUP},
        "volumeMounts": dind["volumeMounts"],
    });
    dind["name"] = "dind".into();
    dind["restartPolicy"] = "Always".into();
    dind["command"] = json!([ENTRY_POINT, "dockerd", format!("--group={DOCKER_GROUP}")]);
    dind["startupProbe"] = json!({
        "exec": {"command": ["docker", "version"]},
        "periodSeconds": 5, "timeoutSeconds": 120, "failureThreshold": 60,
    });
    spec["initContainers"] = json!([dind]);

    while_listed(guest, || {
        let ready = kubelet::run(guest, cluster, &name, &pod);
        let log = || {
            cluster
                .kubectl(&["logs", &name, "--container=dind"])
                .unwrap_or_default()
        };
        expect_isolated(guest, ready.with_context(log)?)?;
        let job = |script: &str| exec(cluster, &name, "runner", script).with_context(log);
        job(nested::BUILD)?;
        expect(&job(nested::SERVE)?, nested::SERVED)?;
        let in_work = "docker run --rm --privileged --volume $HOME:/work built \
            sh -c 'mount -t tmpfs x /www && echo shared >/work/file' && cat $HOME/file";
        expect(&job(in_work)?, "shared")?;
        let own = "for dir in /sys /sys/fs/cgroup; do mkdir $dir/x 2>&1; done | grep -c Read-only";
        expect(&job(own)?, "2")?;
        job("docker pause web")?;
        delete(guest, cluster, &name)
    })
}

pub(crate) fn buildkit_builds(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let name = format!("buildkit-{}", handler.name());
    let mut pod = pod(&name, handler)?;
    let programs = json!({"name": "programs", "hostPath": {"path": "/usr/local/bin"}});
    push(&mut pod["spec"]["volumes"], programs);
    let app = &mut pod["spec"]["containers"][0];
    push(
        &mut app["volumeMounts"],
        json!({"name": "programs", "mountPath": "/opt", "readOnly": true}),
    );
    app["command"] = json!([
        ENTRY_POINT,
        "/opt/buildkitd",
        "--oci-worker-snapshotter=overlayfs"
    ]);
    app["readinessProbe"] = json!({
        "exec": {"command": ["/opt/buildctl", "debug", "workers"]},
        "periodSeconds": 5, "timeoutSeconds": 120,
    });
    while_listed(guest, || {
        let ready = kubelet::run(guest, cluster, &name, &pod);
        let log = || cluster.kubectl(&["logs", &name]).unwrap_or_default();
        expect_isolated(guest, ready.with_context(log)?)?;
        let build = format!(
            "cp /bin/busybox {CONTEXT} && /opt/buildctl build --frontend dockerfile.v0 \
             --local context={CONTEXT} --local dockerfile={CONTEXT} --output type=tar,dest=/tmp/built &&
             tar -tf /tmp/built | grep www/. && tar -xOf /tmp/built www/index.html"
        );
        expect(
            &exec(cluster, &name, "app", &build)?,
            "www/index.html\nbuilt",
        )?;
        delete(guest, cluster, &name)
    })
}

/// The pod has the shape of Tekton's task: a store in an emptyDir, and no entry point.
pub(crate) fn buildah_builds(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let name = format!("buildah-{}", handler.name());
    let mut pod = pod(&name, handler)?;
    let spec = &mut pod["spec"];
    push(
        &mut spec["volumes"],
        json!({"name": "store", "emptyDir": {}}),
    );
    push(
        &mut spec["containers"][0]["volumeMounts"],
        json!({"name": "store", "mountPath": "/var/lib/containers"}),
    );
    while_listed(guest, || {
        expect_isolated(guest, kubelet::run(guest, cluster, &name, &pod)?)?;
        let exec = |script: &str| exec(cluster, &name, "app", script);
        let build = format!(
            "cp /bin/busybox {CONTEXT} && buildah build --quiet --layers --tag built {CONTEXT} &&
             buildah from --quiet --name work built && ls /var/lib/containers/storage/overlay/l"
        );
        exec(&build)?;
        let page = "ls /www; stat -c %u /www/index.html";
        for isolation in ["", "--isolation=chroot"] {
            let run = format!("buildah run {isolation} work sh -c '{page}'");
            expect(&exec(&run)?, "index.html\n100000")?;
        }
        // It takes itself for rootless, and so leaves its steps in the pod's network.
        let network = "readlink /proc/self/ns/net";
        expect(
            &exec(&format!("buildah run work {network}"))?,
            &exec(network)?,
        )?;
        delete(guest, cluster, &name)
    })
}

pub(crate) fn systemd_boots(guest: &Guest, cluster: &Cluster, handler: Handler) -> Result<()> {
    let name = format!("systemd-{}", handler.name());
    let mut pod = pod(&name, handler)?;
    pod["spec"]["containers"][0]["command"] =
        json!(["/usr/lib/systemd/systemd", "systemd.firstboot=no"]);
    while_listed(guest, || {
        expect_isolated(guest, kubelet::run(guest, cluster, &name, &pod)?)?;
        let exec = |script: &str| exec(cluster, &name, "app", script);
        wait::until("systemd to boot", PATIENCE, || {
            exec(
                "systemctl is-active multi-user.target systemd-journald | xargs | grep -x 'active active'",
            )
        })?;
        let service = "cat /proc/1/comm &&
            systemd-run --quiet --unit=limited -p Type=exec -p MemoryMax=32M -p PrivateTmp=yes /bin/sleep 1000 &&
            cat /sys/fs/cgroup/system.slice/limited.service/memory.max";
        expect(&exec(service)?, "systemd\n33554432")?;
        delete(guest, cluster, &name)
    })
}
