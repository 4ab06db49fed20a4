//! The checks of `cri-shim doctor` that need systemd, swap or a running kubelet.

use anyhow::{Result, ensure};
use cri_shim_integration::doctor::Diagnosis;
use cri_shim_integration::guest::{Cluster, Guest, SHIM_SOCKET};

/// `edit FILE SCRIPT` lays a changed copy over a file.
const EDIT: &str =
    r#"edit() { copy=$(mktemp) && sed "$2" "$1" > $copy && mount --bind $copy "$1"; }"#;

/// Runs `damage` and then `doctor` in a mount namespace that ends with them.
pub(crate) fn diagnose(guest: &Guest, damage: &str) -> Result<Diagnosis> {
    let script = format!("{EDIT}; {{ {damage}; }} || exit; {}", Diagnosis::SCRIPT);
    Diagnosis::parse(&guest.run(&["unshare", "--mount", "sh", "-c", &script, "cri-shim"])?)
}

pub(crate) fn finds_each_fault(guest: &Guest, _: &Cluster) -> Result<()> {
    diagnose(guest, "true")?.expect("units", "fail", "not enabled")?;
    guest.run(&["systemctl", "enable", "--no-reload", "cri-shim"])?;
    let crictl = format!("edit /etc/crictl.yaml '$a runtime-endpoint: unix://{SHIM_SOCKET}'");
    let no_alice = "edit /etc/subuid /alice/d && edit /etc/subgid /alice/d";
    let damaged = |damage: &str| diagnose(guest, &format!("{crictl} && {no_alice} && {damage}"));
    let sound = damaged("true")?;
    for check in ["units", "endpoint", "kernel", "cgroups", "swap", "id_pools"] {
        sound.expect(check, "ok", "")?;
    }

    let kubelet = "edit /etc/kubernetes/kubelet.yaml";
    let flag = "--container-runtime-endpoint=unix:///run/containerd/containerd.sock";
    let faults: [(&str, &[[&str; 3]]); _] = [
        (
            &format!("{kubelet} /containerRuntimeEndpoint/d && umount /sys/fs/cgroup"),
            &[
                ["endpoint", "fail", "bypasses the shim"],
                ["cgroups", "fail", "cpuset"],
                ["swap", "fail", "cannot be limited"],
            ],
        ),
        (
            &format!(
                "edit /etc/systemd/system/kubelet.service '/^ExecStart/s|$| {flag}|' \
                 && edit /etc/subuid s/16777216/1048576/"
            ),
            &[
                ["endpoint", "fail", "after a restart"],
                ["id_pools", "fail", "overlaps kubelet:"],
            ],
        ),
        (
            "mount -t tmpfs none /var/lib/kubelet && edit /etc/crictl.yaml d \
             && echo 'containerRuntimeEndpoint: unix:///run/containerd/containerd.sock' \
             > /var/lib/kubelet/instance-config.yaml && \
             edit /etc/kubernetes/kubelet.yaml '$a maxPods: 500' \
             && echo '{\"policyName\": \"static\"}' > /var/lib/kubelet/cpu_manager_state \
             && edit /etc/cri-shim/config.toml '/^reserved/a policy = \"static\"'",
            &[
                ["endpoint", "fail", "a kubeadm upgrade"],
                ["endpoint", "warn", "crictl.yaml"],
                ["cpus", "fail", "static policy is on too"],
                ["id_pools", "warn", "runs up to 500"],
            ],
        ),
        (
            &format!("{kubelet} 's|cri-shim.sock|run/crio/crio.sock|'"),
            &[
                ["shim", "ok", "run/crio/crio.sock"],
                ["endpoint", "fail", "source of statistics"],
            ],
        ),
        (
            &format!("{kubelet} '$a imageServiceEndpoint: unix:///run/other.sock'"),
            &[["endpoint", "warn", "pull errors"]],
        ),
    ];
    for (damage, findings) in faults {
        let diagnosis = damaged(damage)?;
        for [check, status, words] in findings {
            diagnosis.expect(check, status, words)?;
        }
    }

    // A kubelet that is stopped cannot follow the shim's restart. A file stands in for SELinux.
    let limit = "user.max_user_namespaces";
    let usual = guest.run(&["sysctl", "--values", limit])?;
    let broken = damaged(&format!(
        "sysctl -q {limit}=0 && systemctl kill --signal=STOP kubelet && systemctl restart cri-shim \
         && mount -t tmpfs none /sys/fs && mkdir /sys/fs/selinux && echo 1 > /sys/fs/selinux/enforce"
    ));
    guest.run(&["sysctl", &format!("{limit}={usual}")])?;
    guest.run(&["systemctl", "kill", "--signal=CONT", "kubelet"])?;
    let broken = broken?;
    broken.expect("kernel", "fail", "switched off")?;
    broken.expect("endpoint", "fail", "not connected")?;
    let untested = broken.0["untested"].to_string();
    ensure!(untested.contains("SELinux"), "untested: {untested}");
    Ok(())
}
