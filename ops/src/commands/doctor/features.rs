//! Who provides each feature to a new pod of the default handler, and what the tests never met.

use std::fs;

use cri_shim_agent::runtime::HandlerKind;
use cri_shim_agent::swap::SwapControl;
use serde::Serialize;

use super::machine;
use super::node::{Node, Runtime};

const GET_WRAPPER: &str = "`cri-shim install` adds the wrapper";

#[derive(Serialize)]
pub(super) struct Feature {
    name: &'static str,
    mode: &'static str,
    /// `runtime`, `wrapper`, `shim` or `none`.
    by: &'static str,
    /// What is missing, and how to get it.
    #[serde(skip_serializing_if = "String::is_empty")]
    note: String,
}

type Provision = (&'static str, String);

impl Feature {
    pub(super) fn row(&self) -> [String; 4] {
        [self.name, self.mode, self.by, &self.note].map(str::to_owned)
    }
}

/// None while the runtime does not answer.
pub(super) fn of(node: &Node) -> Vec<Feature> {
    let Ok(runtime) = &node.runtime else {
        return Vec::new();
    };
    let config = &node.config;
    let profile = &runtime.profile;
    let wrapped = profile.wrapper_run_dir("") == Some(&config.run_dir);
    let by = |provider| (provider, String::new());
    let unknown = (profile.handler_kind("") == HandlerKind::Unknown)
        .then(|| ("none", "the default handler is not runc or crun".to_owned()));
    let if_known = |provision| unknown.clone().unwrap_or(provision);

    let devices = match (profile.newest_cdi_spec.is_some(), wrapped) {
        (true, _) => by("runtime"),
        (false, true) => by("wrapper"),
        _ => ("shim", format!("none that need hooks; {GET_WRAPPER}")),
    };
    let swap = match node.machine.swap_control {
        SwapControl::V2 => by("runtime"),
        SwapControl::V1 => (
            "none",
            "cgroup v1 can only forbid swap; boot with v2".into(),
        ),
        SwapControl::Absent => ("none", "it takes cgroup v2 with swap accounting".into()),
    };
    let cpus = match node.machine.cgroups.node_cpus() {
        Ok(_) => by("runtime"),
        Err(error) => ("none", error.to_string()),
    };
    let verification = if wrapped {
        by("wrapper")
    } else {
        (
            "shim",
            format!("after the start, not before; {GET_WRAPPER}"),
        )
    };
    let features = [
        ("devices", config.cdi.mode, devices),
        (
            "user_namespaces",
            config.userns.mode,
            if_known(user_namespaces(runtime, wrapped)),
        ),
        ("swap", config.swap.mode, if_known(swap)),
        ("cpus", config.cpu.mode, if_known(cpus)),
        ("pull_errors", config.pulls.mode, by("shim")),
        ("read_back", None, if_known(verification)),
    ];
    Vec::from(features.map(|(name, mode, (by, note))| Feature {
        name,
        mode: config.mode_of(mode).name(),
        by,
        note,
    }))
}

/// It asks for a pod with volumes, since every pod of a kubelet has some.
fn user_namespaces(runtime: &Runtime, wrapped: bool) -> Provision {
    let profile = &runtime.profile;
    let default = runtime.handlers.iter().find(|handler| handler.is_default);
    let lack = if !profile.user_namespaces {
        format!("{} has none; upgrade it", profile.name)
    } else if !profile.id_mapped_mounts && !wrapped {
        format!("{} cannot id-map volumes; {GET_WRAPPER}", profile.name)
    } else if default.is_some_and(|handler| !handler.maps_mounts) {
        "it takes runc 1.2 or crun 1.9".to_owned()
    } else if let Some((detail, fix)) = machine::userns_obstacle() {
        format!("{detail}; {fix}")
    } else if profile.id_mapped_mounts {
        return ("runtime", String::new());
    } else {
        return ("wrapper", String::new());
    };
    ("none", lack)
}

pub(super) fn untested(node: &Node) -> Vec<String> {
    let mut untested = Vec::new();
    if fs::read_to_string("/sys/fs/selinux/enforce").is_ok_and(|text| text.trim() == "1") {
        untested.push("SELinux is enforcing, and cri-shim ships no policy".to_owned());
    }
    if !cfg!(target_arch = "x86_64") {
        untested.push(format!("the {} architecture", std::env::consts::ARCH));
    }
    let Ok(Runtime { profile, .. }) = &node.runtime else {
        return untested;
    };
    for name in profile.handler_names().filter(|name| !name.is_empty()) {
        untested.extend(match profile.handler_kind(name) {
            HandlerKind::Plain => None,
            HandlerKind::Nvidia => Some(format!("handler {name}, which is NVIDIA's runtime")),
            HandlerKind::Unknown => {
                Some(format!("handler {name}; its containers are not verified"))
            }
        });
    }
    untested
}
