//! Checks of the kernel, its cgroups, and the CPUs and host ids that the kubelet also hands out.

use std::fs;

use anyhow::Result;
use cri_shim_agent::facts::Verdict;
use cri_shim_agent::policy::CpuPolicy;
use cri_shim_agent::runtime::release;
use cri_shim_agent::swap::SwapControl;
use cri_shim_agent::userns::id_range::subordinate_ids;
use cri_shim_daemon::node::mount_probe;
use cri_shim_oci::Cgroups;
use serde_json::Value;

use super::Findings;
use super::node::Node;
use crate::install::live;

/// Every pod with a secret or a token needs an id-mapped tmpfs.
const MAPS_TMPFS: [u32; 3] = [6, 3, 0];

/// What keeps this kernel from giving pods whole user namespaces, and the way out.
pub(super) fn userns_obstacle() -> Option<(String, &'static str)> {
    let limit = fs::read_to_string("/proc/sys/user/max_user_namespaces");
    if !limit.is_ok_and(|limit| limit.trim() != "0") {
        let fix = "raise the sysctl user.max_user_namespaces";
        return Some(("user namespaces are switched off".into(), fix));
    }
    let version = kernel_version();
    (release(&version) < MAPS_TMPFS && !maps_tmpfs()).then(|| {
        let detail = format!("Linux {version} cannot id-map secrets and tokens");
        (detail, "upgrade to Linux 6.3")
    })
}

/// An older kernel may have the backport, as RHEL 9's has.
fn maps_tmpfs() -> bool {
    let found = live::block_on(async { Ok(mount_probe::ask(vec!["/dev/shm".into()]).await) });
    found.is_ok_and(|found| found.iter().all(|found| found.verdict == Verdict::Mappable))
}

pub(super) fn kernel_version() -> String {
    let names = nix::sys::utsname::uname();
    names.map_or(String::new(), |n| n.release().to_string_lossy().into())
}

pub(super) fn kernel(node: &Node) -> Result<Findings> {
    let mut findings = Findings::new(format!("Linux {}", kernel_version()));
    if let Some((detail, fix)) = userns_obstacle().filter(|_| node.is_on(node.config.userns.mode)) {
        findings.lack(node.assigns_ids(), detail, fix);
    }
    if node.assigns_ids() && !node.tree.exists(cri_shim_fuse::DEVICE) {
        findings.warn(
            "there is no /dev/fuse, so an isolated pod with a volume on NFS, SMB or FUSE is refused",
            "run `modprobe fuse`, and name the module in /etc/modules-load.d",
        );
    }
    Ok(findings)
}

fn confines_cpus(node: &Node) -> bool {
    let cpu = &node.config.cpu;
    node.is_on(cpu.mode) && (cpu.policy == CpuPolicy::Static || !cpu.reserved.is_empty())
}

pub(super) fn cgroups(node: &Node) -> Result<Findings> {
    let mut findings = Findings::new(match node.machine.cgroups {
        Cgroups::V1 { .. } => "v1, with cpuset",
        Cgroups::V2 { .. } => "v2, with cpuset",
    });
    if let Err(error) = node.machine.cgroups.node_cpus() {
        let fix = "mount the cpuset controller, and take it out of cgroup_disable=";
        findings.lack(confines_cpus(node), format!("{error}"), fix);
    }
    Ok(findings)
}

pub(super) fn swap(node: &Node) -> Result<Findings> {
    let bytes = node.machine.capacity()?.swap;
    let control = node.machine.swap_control;
    if bytes == 0 {
        return Ok(Findings::new("the node has none"));
    }
    let mut findings = Findings::new(format!("{} MiB", bytes >> 20));
    if control != SwapControl::V2 && node.is_on(node.config.swap.mode) {
        let (is_lost, fault) = match control {
            SwapControl::V1 => (false, "cannot be shared out under cgroup v1"),
            _ => (true, "cannot be limited without swap accounting"),
        };
        findings.lack(
            is_lost,
            format!("{} of swap {fault}", findings.summary),
            "boot with systemd.unified_cgroup_hierarchy=1 and swap accounting, or run swapoff",
        );
    }
    Ok(findings)
}

pub(super) fn cpus(node: &Node) -> Result<Findings> {
    let cpu = &node.config.cpu;
    let all = node.machine.cgroups.node_cpus().ok();
    let Some(all) = all.filter(|_| confines_cpus(node)) else {
        return Ok(Findings::new("left to the kubelet"));
    };
    let left = all.without(&cpu.reserved);
    let mut findings = Findings::new(format!("containers get {left} of {all}"));
    if left.is_empty() {
        let detail = format!("[cpu] reserved = \"{}\" leaves none of {all}", cpu.reserved);
        findings.fail(detail, "reserve fewer");
    }
    if cpu.policy == CpuPolicy::Static {
        let kubelet = node.kubelet()?.unwrap_or_default();
        let file = kubelet.root_dir().join("cpu_manager_state");
        let state = node.tree.read(&file)?.and_then(|text| text.parse().ok());
        if state.is_some_and(|state: Value| state["policyName"] == "static") {
            findings.fail(
                format!(
                    "the kubelet's static policy is on too ({}), and both hand out CPUs",
                    file.display()
                ),
                "set [cpu] policy = \"none\"",
            );
        }
    }
    Ok(findings)
}

pub(super) fn id_pools(node: &Node) -> Result<Findings> {
    let mut findings = Findings::new("the shim assigns no ids");
    if !node.assigns_ids() {
        return Ok(findings);
    }
    let Some(pool) = node.config.userns.pool else {
        findings.fail(
            "the policy has no pool, so the pods that it covers are refused",
            "add pool = \"1048576:7208960\" under [userns]",
        );
        return Ok(findings);
    };
    let userns = &node.config.userns;
    let room = pool.capacity(userns.most_ids_per_pod());
    let size = if userns.most_ids_per_pod() == userns.ids_per_pod {
        ""
    } else {
        " of privileged_namespaces"
    };
    findings.summary = format!("{pool}, with room for {room} pods{size}");
    if let Some(kubelet) = node.kubelet()? {
        let most = kubelet.max_pods(&node.tree)?;
        if room < most {
            findings.warn(
                format!(
                    "the pool has room for {room} pods{size}, and the kubelet runs up to {most}"
                ),
                format!("enlarge [userns] pool to {} ids", userns.ids_for_pods(most)),
            );
        }
    }
    for file in ["/etc/subuid", "/etc/subgid"] {
        let text = node.tree.read(file)?.unwrap_or_default();
        for line in text.lines().map(str::trim) {
            let is_kubelets = line.starts_with("kubelet:");
            for ids in subordinate_ids(line) {
                if ids.overlaps(pool.into()) {
                    let detail = format!("the pool {pool} overlaps {line} in {file}");
                    findings.lack(
                        is_kubelets,
                        detail,
                        "move the pool; the shim skips those ids",
                    );
                }
            }
        }
    }
    Ok(findings)
}
