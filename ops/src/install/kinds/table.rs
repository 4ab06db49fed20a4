//! The kinds of node that a file, a unit or an `ID` in os-release gives away.

use self::Sign::{File, OsId, Unit};
use self::Support::{ByHand, Immutable, Rewrites};
use super::{Found, Kind, os_release};
use crate::install::tree::Tree;
use crate::install::unit;

pub(super) struct Row {
    name: &'static str,
    /// Any one of them is enough.
    signs: &'static [Sign],
    support: Support,
}

enum Sign {
    File(&'static str),
    Unit(&'static str),
    OsId(&'static str),
}

enum Support {
    /// Its kubelet is `kubelet.service`, and it writes the files anew at this time.
    Rewrites(&'static str),
    /// It builds `/etc` anew at each boot, or undoes changes there. The text is the way out.
    Immutable(&'static str),
    /// The only lasting place is the operator's to edit. The text gives the steps.
    ByHand(&'static str),
}

const NO_WAY: &str = "it offers no lasting way to change the kubelet's endpoint";

pub(super) const REFUSED: &[Row] = &[
    Row {
        name: "Talos",
        signs: &[OsId("talos"), File("/etc/cri/conf.d/cri.toml")],
        support: Immutable(NO_WAY),
    },
    Row {
        name: "Bottlerocket",
        signs: &[
            OsId("bottlerocket"),
            File("/.bottlerocket"),
            File("/etc/bottlerocket-release"),
        ],
        support: Immutable(NO_WAY),
    },
    Row {
        name: "Container-Optimized OS",
        signs: &[OsId("cos")],
        support: Immutable("it forgets /etc at every boot; use GKE's Ubuntu image"),
    },
    Row {
        name: "NixOS",
        signs: &[OsId("nixos"), File("/etc/NIXOS")],
        support: Immutable("declare the steps of docs/install.md#by-hand in its configuration"),
    },
    Row {
        name: "OpenShift",
        signs: &[OsId("rhcos"), File("/etc/machine-config-daemon")],
        support: Immutable("follow the recipe in docs/install.md#openshift"),
    },
    Row {
        name: "k0s",
        signs: &[
            Unit("k0sworker.service"),
            Unit("k0scontroller.service"),
            File("/var/lib/k0s/bin/kubelet"),
        ],
        support: ByHand(K0S_STEPS),
    },
    Row {
        name: "MicroK8s",
        signs: &[File("/var/snap/microk8s/current")],
        support: ByHand(MICROK8S_STEPS),
    },
];

/// kubeadm is last, since others use it and have its files too.
pub(super) const WITH_KUBELET_UNIT: &[Row] = &[
    // On Amazon Linux 2023, nodeadm writes the files and then starts containerd and the kubelet.
    Row {
        name: "EKS",
        signs: &[
            Unit("nodeadm-config.service"),
            File("/usr/bin/nodeadm"),
            File("/etc/eks"),
        ],
        support: Rewrites("at every boot"),
    },
    // nodeup writes the units too, but leaves their drop-ins in /etc alone.
    Row {
        name: "kOps",
        signs: &[
            Unit("kops-configuration.service"),
            File("/opt/kops"),
            File("/etc/sysconfig/kops-configuration"),
        ],
        support: Rewrites("at every boot"),
    },
    // The endpoint is a flag in a drop-in. containerd's file has version 3 tables under `version = 2`.
    Row {
        name: "AKS",
        signs: &[File("/opt/azure/containers")],
        support: Rewrites("when it provisions the node"),
    },
    // On Ubuntu, its configuration script writes /etc/default/kubelet and the unit.
    Row {
        name: "GKE",
        signs: &[
            Unit("kube-node-configuration.service"),
            File("/home/kubernetes/bin"),
        ],
        support: Rewrites("at every boot"),
    },
    Row {
        name: "Kubespray",
        signs: &[File("/etc/kubernetes/kubelet.env")],
        support: Rewrites("at each run of the playbook"),
    },
    Row {
        name: "kubeadm",
        signs: &[
            File("/var/lib/kubelet/kubeadm-flags.env"),
            File("/usr/bin/kubeadm"),
        ],
        support: Rewrites("at each upgrade"),
    },
];

const K0S_STEPS: &str = "k0s writes the kubelet's files at every start, so install the shim by hand (docs/install.md#k0s): \
    set runtime_endpoint = \"unix:///run/k0s/containerd.sock\" in /etc/cri-shim/config.toml; run `systemctl enable --now cri-shim`; \
    add --container-runtime-endpoint=unix:///run/cri-shim/cri-shim.sock to --kubelet-extra-args in the k0s unit; and restart that unit";

const MICROK8S_STEPS: &str = "MicroK8s copies the kubelet's arguments to every node that joins, so install the shim by hand on each (docs/install.md#microk8s): \
    set runtime_endpoint = \"unix:///var/snap/microk8s/common/run/containerd.sock\" in /etc/cri-shim/config.toml; run `systemctl enable --now cri-shim`; \
    set --container-runtime-endpoint=unix:///run/cri-shim/cri-shim.sock in /var/snap/microk8s/current/args/kubelet; \
    and run `snap restart microk8s.daemon-kubelite`";

/// The first row that fits the node decides.
pub(super) fn detect(tree: &Tree, rows: &[Row]) -> Option<Found> {
    let own_id = os_release(tree, "ID");
    let shows = |sign: &Sign| match *sign {
        File(path) => tree.exists(path),
        Unit(name) => unit::find(tree, name).is_some(),
        OsId(id) => own_id.as_deref() == Some(id),
    };
    let Row { name, support, .. } = rows.iter().find(|row| row.signs.iter().any(shows))?;
    Some(match *support {
        Rewrites(when) => Found::Supported(Kind {
            name,
            rewritten: Some(when),
            rancher: None,
        }),
        Immutable(way_out) => Found::Refused(format!(
            "{name} owns the runtime's and the kubelet's files here, and would undo any edit; {way_out}"
        )),
        ByHand(steps) => Found::Refused(steps.into()),
    })
}
