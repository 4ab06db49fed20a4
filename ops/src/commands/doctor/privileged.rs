//! The check of what containers need to be privileged in their pod, and to run an engine there.

use anyhow::Result;
use cri_shim_agent::runtime::release;
use cri_shim_agent::text::joined;

use super::Findings;
use super::machine::kernel_version;
use super::node::Node;
use crate::install::tree::Tree;

/// From this release on, a user namespace may mount overlays.
const MOUNTS_OVERLAYS: [u32; 3] = [5, 11, 0];
/// From this one on, it may have binfmt handlers of its own.
const HAS_OWN_BINFMT: [u32; 3] = [6, 7, 0];

/// A pod cannot load a module, though the kernel does that for it when it has the module's file.
const MODULES: [&str; 6] = ["overlay", "bridge", "veth", "nf_tables", "fuse", "tun"];

pub(super) fn needs(node: &Node) -> Result<Findings> {
    let userns = &node.config.userns;
    if userns.privileged_namespaces.is_empty() || !node.is_on(userns.mode) {
        return Ok(Findings::new("no namespace has privileged containers"));
    }
    let listed = joined(&userns.privileged_namespaces, ", ");
    let mut findings = Findings::new(format!("in the pod only, for {listed}"));
    if let Ok(runtime) = &node.runtime
        && runtime.profile.wrapper_run_dir("") != Some(&node.config.run_dir)
    {
        findings.fail(
            "the default handler lacks the wrapper, so privileged containers are refused",
            "run `cri-shim install`",
        );
    }
    let version = kernel_version();
    if release(&version) < MOUNTS_OVERLAYS {
        findings.fail(
            format!("on Linux {version} an engine in a pod cannot mount its layers"),
            "upgrade to Linux 6.3",
        );
    } else if release(&version) < HAS_OWN_BINFMT {
        findings.warn(
            format!("on Linux {version} a pod cannot register binfmt handlers for cross-builds"),
            "upgrade to Linux 6.7, or register them on the node",
        );
    }
    let missing = missing_modules(&node.tree, &version)?;
    if !missing.is_empty() {
        findings.warn(
            format!(
                "cannot find the modules {}, which engines in pods need",
                joined(&missing, ", ")
            ),
            "unless they are built in, install the kernel's modules and run `depmod`",
        );
    }
    if !node.machine.has_cgroup_v2() {
        findings.warn(
            "under cgroup v1 a privileged container can make any number of cgroups",
            "boot with systemd.unified_cgroup_hierarchy=1",
        );
    }
    Ok(findings)
}

/// Those that are not loaded, and that the kernel's lists name neither as built in nor as files.
fn missing_modules(tree: &Tree, version: &str) -> Result<Vec<&'static str>> {
    let mut known = String::new();
    for list in ["modules.builtin", "modules.dep"] {
        let text = tree.read(format!("/lib/modules/{version}/{list}"))?;
        known.extend(text);
    }
    let is_missing = |name: &&str| {
        !tree.exists(format!("/sys/module/{name}")) && !known.contains(&format!("/{name}.ko"))
    };
    Ok(MODULES.into_iter().filter(is_missing).collect())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_module_may_be_loaded_built_in_or_a_file() {
        let root = tempfile::tempdir().unwrap();
        let lists = root.path().join("lib/modules/6.12");
        fs::create_dir_all(&lists).unwrap();
        fs::create_dir_all(root.path().join("sys/module/overlay")).unwrap();
        fs::write(lists.join("modules.builtin"), "kernel/fs/fuse/fuse.ko\n").unwrap();
        let files = "kernel/drivers/net/veth.ko.xz:\nkernel/net/ipv4/ip_tunnel.ko.xz:\n";
        fs::write(lists.join("modules.dep"), files).unwrap();
        let missing = missing_modules(&Tree::at(root.path()), "6.12").unwrap();
        assert_eq!(missing, ["bridge", "nf_tables", "tun"]);
    }
}
