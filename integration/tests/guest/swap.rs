//! Swap that is really used, and limits that equal a real kubelet's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{
    Cluster, Guest, Handler, Limits, PATIENCE, Qos, SHIM_SOCKET, Via, Workload,
};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::limits::{self, MIB, UNRESERVED_CPUS, limited_swap};
use crate::settings;

pub(crate) fn is_used_up_to_the_limit(guest: &Guest) -> Result<()> {
    let app = Container::new("app")
        .annotation("cri-shim/memory-request", "60Mi")
        .resource("memory_limit_in_bytes", 64 * MIB);
    let start = |via, qos| Workload::start(guest, via, qos, &Pod::new("hungry"), &app);
    // Whether a process lives to fill that much memory, and the most swap that was ever in use.
    let fill = |workload: &Workload, mib: u64| -> Result<(bool, u64)> {
        // Not zeros, for which the kernel can find room without swapping.
        let script = format!("dd if=/dev/urandom of=/dev/null bs={mib}M count=1; echo ended $?");
        let said = workload.exec(&script)?;
        ensure!(
            said.contains("ended 0") || said.contains("ended 137"),
            "{said}"
        );
        let cgroup = guest.read(&format!("/proc/{}/cgroup", workload.pid))?;
        let peak = format!(
            "/sys/fs/cgroup{}/memory.swap.peak",
            cgroup.trim_start_matches("0::")
        );
        Ok((said.contains("ended 0"), guest.read(&peak)?.parse()?))
    };

    for (via, qos) in [(Via::Direct, Qos::Burstable), (Via::Shim, Qos::Guaranteed)] {
        let outcome = fill(&start(via, qos)?, 70)?;
        ensure!(outcome == (false, 0), "{via:?}, {qos:?}: {outcome:?}");
    }
    let (burstable, share) = (
        start(Via::Shim, Qos::Burstable)?,
        limited_swap(guest, 60 * MIB)?,
    );
    let (lived, peak) = fill(&burstable, 70)?;
    ensure!(
        lived && peak >= 6 * MIB,
        "within its swap: lived {lived}, used {peak}"
    );
    let (lived, peak) = fill(&burstable, 128)?;
    ensure!(
        !lived && (share - MIB..=share).contains(&peak),
        "past its swap of {share}: lived {lived}, used {peak}"
    );
    Ok(())
}

pub(crate) fn swapoff_counts_at_once(guest: &Guest) -> Result<()> {
    let swap = || -> Result<u64> {
        let pod = Pod::new("later");
        let workload = Workload::start(guest, Via::Shim, Qos::Burstable, &pod, &limits::app())?;
        Ok(workload.limits()?.swap.parse()?)
    };
    guest.run(&["swapoff", "/dev/vdc"])?;
    let without = swap();
    guest.run(&["swapon", "/dev/vdc"])?;
    let found = (without?, swap()?);
    ensure!(found == (0, limited_swap(guest, 256 * MIB)?), "{found:?}");
    Ok(())
}

/// Pods of varied requests, by name.
fn varied_pods() -> [(&'static str, Value); 3] {
    let pod = |name, handler, resources: &[Value]| {
        let mut pod = Cluster::pod(name, handler);
        let image = pod["spec"]["containers"][0]["image"].take();
        let container = |(index, resources)| json!({"name": format!("c{index}"), "image": image, "resources": resources});
        pod["spec"]["containers"] = resources.iter().enumerate().map(container).collect();
        (name, pod)
    };
    let limited = json!({"requests": {"memory": "100M"}, "limits": {"memory": "0.5Gi"}});
    let varied = [
        limited.clone(),
        json!({"requests": {"memory": "333333333"}}),
        json!({"limits": {"memory": "64Mi"}}),
        json!({"requests": {"cpu": "10m"}}),
    ];
    let mut critical = pod("critical", Handler::Plain, &varied[..1]);
    critical.1["spec"]["priorityClassName"] = "system-cluster-critical".into();
    [
        pod("varied", Handler::Wrapped, &varied),
        pod("on-crun", Handler::WrappedCrun, &[limited]),
        critical,
    ]
}

/// Runs the pods, and returns each container's main process by `pod/container`.
fn run_pods(guest: &Guest, cluster: &Cluster) -> Result<BTreeMap<String, u64>> {
    let (pods, mut processes) = (varied_pods(), BTreeMap::new());
    pods.iter().try_for_each(|(_, pod)| cluster.create(pod))?;
    for (name, _) in pods {
        let pod = cluster.wait_for(&format!("pod/{name}"), Cluster::is_ready)?;
        for status in pod["status"]["containerStatuses"]
            .as_array()
            .context("no containers")?
        {
            let [own, id] =
                ["name", "containerID"].map(|key| status[key].as_str().unwrap_or_default());
            let pid = guest.pid_of(id.trim_start_matches("containerd://"))?;
            processes.insert(format!("{name}/{own}"), pid);
        }
    }
    Ok(processes)
}

fn swap_limits(
    guest: &Guest,
    processes: &BTreeMap<String, u64>,
) -> Result<BTreeMap<String, String>> {
    let read = |(name, pid): (&String, &u64)| Ok((name.clone(), Limits::of(guest, *pid)?.swap));
    processes.iter().map(read).collect()
}

pub(crate) fn matches_the_kubelets_and_follows_a_resize(
    guest: &Guest,
    cluster: &Cluster,
) -> Result<()> {
    let with_pods = |check: &dyn Fn(&BTreeMap<String, u64>) -> Result<()>| {
        let processes = run_pods(guest, cluster);
        let found = processes.and_then(|processes| {
            let found = swap_limits(guest, &processes)?;
            check(&processes).map(|()| found)
        });
        let names = varied_pods().map(|(name, _)| name);
        cluster
            .kubectl(&[&["delete", "pod"][..], &names].concat())
            .and(found)
    };
    let direct = |config: &str| config.replace(SHIM_SOCKET, "/run/containerd/containerd.sock");
    let kubelets = settings::KUBELET.while_changed(guest, direct, || with_pods(&|_| Ok(())))?;
    let granted = kubelets.values().filter(|swap| *swap != "0").count();
    ensure!(granted == 3, "the kubelet gives {kubelets:?}");

    let watching = |config: &str| {
        format!(
            "{config}\n[swap]\noverride_agent = true\n\
             [pods]\nkubeconfig = '/etc/kubernetes/kubeconfig'\nnode_name = 'guest'"
        )
    };
    let no_swap = |config: &str| config.replace("LimitedSwap", "NoSwap");
    let ours = settings::SHIM.while_changed(guest, watching, || {
        settings::KUBELET.while_changed(guest, no_swap, || {
            with_pods(&|processes| {
                let mut pods = ["varied", "on-crun"].into_iter();
                pods.try_for_each(|pod| {
                    resize(guest, cluster, pod, processes[&format!("{pod}/c0")])
                })
            })
        })
    })?;
    ensure!(
        ours == kubelets,
        "the shim gives {ours:?}, and the kubelet {kubelets:?}"
    );
    Ok(())
}

/// First the request and the limit, then the request alone.
fn resize(guest: &Guest, cluster: &Cluster, pod: &str, pid: u64) -> Result<()> {
    for request in [200 * MIB, 150 * MIB] {
        let resources = json!({"requests": {"memory": request}, "limits": {"memory": "600Mi"}});
        let patch = json!({"spec": {"containers": [{"name": "c0", "resources": resources}]}});
        cluster.kubectl(&[
            "patch",
            "pod",
            pod,
            "--subresource=resize",
            "-p",
            &patch.to_string(),
        ])?;
        let wanted = limits::limits(600 * MIB, limited_swap(guest, request)?, UNRESERVED_CPUS);
        let holds = |when: &str| limits::expect(when, &Limits::of(guest, pid)?, &wanted);
        wait::until("the resize", PATIENCE, || holds(pod))?;
        guest.run(&["systemctl", "daemon-reload"])?;
        holds(&format!("{pod} after a reload"))?;
    }
    Ok(())
}
