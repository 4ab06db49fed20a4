//! Checks of the runtime, its handlers, and the CDI specs that it or the shim reads.

use anyhow::Result;
use cri_shim_agent::policy::Feature;
use cri_shim_agent::runtime::Family;
use cri_shim_agent::text::joined;
use cri_shim_agent::userns::labels::Coverage;
use cri_shim_cdi::Registry;
use cri_shim_daemon::config::IsolationPolicy;
use cri_shim_proto::cri::PodSandboxState;

use super::Findings;
use super::node::Node;
use crate::commands::running_pods::{self, is_unisolated};
use crate::install::live;

pub(super) fn answers(node: &Node) -> Result<Findings> {
    let mut findings = Findings::new("");
    match &node.runtime {
        Err(error) => findings.fail(
            format!("{error:#}"),
            "run doctor as root; start the runtime, or correct runtime_endpoint",
        ),
        Ok(runtime) => {
            let name = &runtime.profile.name;
            findings.summary = format!("{name} at {}", runtime.socket.display());
            if runtime.profile.family == Family::Other {
                findings.warn(
                    format!("{name} is neither containerd nor CRI-O"),
                    "say what it can do under [runtime]",
                );
            } else if node.assigns_ids() && !runtime.profile.user_namespaces {
                findings.fail(
                    format!("{name} has no user namespaces, so pods that need one are refused"),
                    "upgrade to containerd 1.7 or CRI-O 1.25 at least",
                );
            }
        }
    }
    Ok(findings)
}

pub(super) fn wrapper(node: &Node) -> Result<Findings> {
    let Ok(runtime) = &node.runtime else {
        return Ok(Findings::skipped());
    };
    let wrapped = runtime.handlers.iter().filter(|h| h.wrapper.is_some());
    let mut findings = Findings::new(match joined(wrapped.map(|h| &h.name), ", ") {
        names if names.is_empty() => "no handler calls it".to_owned(),
        names => format!("called by {names}"),
    });
    let needs_it = runtime.profile.user_namespaces && !runtime.profile.id_mapped_mounts;
    for handler in &runtime.handlers {
        let name = &handler.name;
        let link = handler.binary.display();
        match (&handler.wrapper, &handler.version) {
            (None, _) if needs_it && node.assigns_ids() => findings.lack(
                handler.is_default,
                format!("handler {name} lacks it, so isolated pods with volumes are refused"),
                "run `cri-shim install`, or upgrade to containerd 2",
            ),
            (None, _) => {}
            (Some(Err(error)), _) => findings.fail(
                format!("handler {name}: {error:#}"),
                r#"write {"runtime": "/path/to/runc"} into that file"#,
            ),
            (Some(Ok(_)), Err(error)) if handler.oci_runtime.is_some() => findings.fail(
                format!("handler {name}: {error:#}"),
                format!("reinstall cri-shim-oci, and check \"runtime\" in {link}.json"),
            ),
            (Some(Ok(settings)), _) if settings.run_dir != node.config.run_dir => findings.fail(
                format!(
                    "handler {name} looks for plans in {}, and the shim writes them to {}",
                    settings.run_dir.display(),
                    node.config.run_dir.display()
                ),
                format!("run `cri-shim install`, or correct \"run_dir\" in {link}.json"),
            ),
            (Some(Ok(_)), _) => {}
        }
    }
    Ok(findings)
}

pub(super) fn oci_runtime(node: &Node) -> Result<Findings> {
    let Ok(runtime) = &node.runtime else {
        return Ok(Findings::skipped());
    };
    let mut findings = Findings::new("");
    let mut versions = Vec::new();
    for handler in &runtime.handlers {
        let name = &handler.name;
        match &handler.version {
            // With an OCI runtime behind it, or unreadable settings, the fault is the wrapper's.
            Err(_) if handler.wrapper.is_some() && handler.oci_runtime.is_some() => {}
            Err(_) if matches!(handler.wrapper, Some(Err(_))) => {}
            Err(error) => findings.lack(
                handler.is_default,
                format!("handler {name}: {error:#}"),
                "install runc or crun there",
            ),
            Ok(version) if !handler.maps_mounts && node.is_on(node.config.userns.mode) => {
                findings.lack(
                    handler.is_default && node.assigns_ids(),
                    format!("handler {name}: {version} cannot id-map volumes"),
                    "upgrade to runc 1.2 or crun 1.9",
                );
            }
            Ok(version) => versions.push(format!("{name}: {version}")),
        }
    }
    findings.summary = if versions.is_empty() {
        "the runtime shows no working runc or crun handler".into()
    } else {
        versions.join("; ")
    };
    Ok(findings)
}

pub(super) fn cdi(node: &Node) -> Result<Findings> {
    if !node.is_on(node.config.cdi.mode) {
        return Ok(Findings::new("off"));
    }
    let dirs = &node.config.cdi.spec_dirs;
    let inventory = Registry::new(dirs.clone()).inventory();
    let devices = inventory.devices.len();
    let files = inventory.files.len();
    let mut findings = Findings::new(format!("devices: {devices}; spec files: {files}"));
    for file in inventory.files {
        if let Some(error) = file.error {
            let fix = "regenerate or remove the file; its devices cannot be used";
            findings.fail(format!("{}: {error}", file.path), fix);
        }
    }
    if let Ok(runtime) = &node.runtime
        && runtime.profile.newest_cdi_spec.is_some()
        && let Some(theirs) = &runtime.profile.cdi_spec_dirs
        && !(theirs.len() == dirs.len()
            && theirs.iter().zip(dirs).all(|(a, b)| node.tree.same(a, b)))
    {
        findings.warn(
            format!("the runtime reads specs from {theirs:?}, and the shim from {dirs:?}"),
            "give [cdi] spec_dirs the runtime's list",
        );
    }
    Ok(findings)
}

pub(super) fn isolation(node: &Node) -> Result<Findings> {
    let (config, Ok(runtime)) = (&node.config, &node.runtime) else {
        return Ok(Findings::skipped());
    };
    let mut findings = Findings::new(IsolationPolicy::of(config).to_string());
    if !node.assigns_ids() {
        return Ok(findings);
    }
    let policy = config.policy();
    let mut is_enforced = false;
    let pods = live::ask(&runtime.socket, config, async |runtime| {
        let mut pods = Vec::new();
        for sandbox in runtime.sandboxes().await? {
            if sandbox.state() == PodSandboxState::SandboxReady {
                let status = runtime.sandbox(&sandbox.id).await?;
                if let Some(status) = status.filter(|status| is_unisolated(config, status)) {
                    let namespace = status.metadata.as_ref().map_or("", |pod| &pod.namespace);
                    let coverage = policy.coverage(namespace);
                    is_enforced |= coverage.map_or(policy.enforces(Feature::Userns), |coverage| {
                        coverage == Coverage::Enforce
                    });
                    pods.push(running_pods::name(&status));
                }
            }
        }
        Ok(pods)
    })?;
    if !pods.is_empty() {
        findings.lack(
            is_enforced,
            format!(
                "{} pods that the policy covers run as host root, such as {}",
                pods.len(),
                joined(pods.iter().take(5), ", ")
            ),
            "with the policy enforced, re-create them; `cri-shim status` says which would be refused",
        );
    }
    Ok(findings)
}
