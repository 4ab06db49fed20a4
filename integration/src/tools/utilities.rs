//! crictl, the CNI plugins, busybox, ShellCheck, promtool and cargo-deny.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Version, apt, cached, conda, fitting, go, on_path};
use crate::process::Run;

/// The release of cri-tools in `integration/go/go.mod`.
pub(super) const CRI_TOOLS: Version = Version(1, 37, 0);

/// crictl, of the pinned release or later. The fetched one is static.
pub fn crictl() -> Result<PathBuf> {
    if let Some(crictl) = fitting("crictl", |version| version >= CRI_TOOLS) {
        return Ok(crictl);
    }
    let built = cached(&format!("crictl-v{CRI_TOOLS}"), |dir| {
        eprintln!("   Compiling crictl, which takes a few minutes");
        let version = format!("sigs.k8s.io/cri-tools/pkg/version.Version=v{CRI_TOOLS}");
        go::command()?
            .args(["build", "-ldflags", &format!("-s -w -X {version}"), "-o"])
            .arg(dir.join("crictl"))
            .arg("sigs.k8s.io/cri-tools/cmd/crictl")
            .read()?;
        Ok(())
    });
    let hint = || format!("cannot build crictl: put crictl {CRI_TOOLS} or later on PATH");
    Ok(built.with_context(hint)?.join("crictl"))
}

/// A directory with the `bridge`, `host-local` and `loopback` plugins.
pub fn cni_plugins() -> Result<PathBuf> {
    let plugins = ["bridge", "host-local", "loopback"];
    for dir in ["/opt/cni/bin", "/usr/lib/cni"].map(Path::new) {
        if plugins.iter().all(|plugin| dir.join(plugin).exists()) {
            return Ok(dir.to_owned());
        }
    }
    let unpacked = cached("cni-plugins", |dir| {
        apt::unpack(apt::BASE_SUITE, &["containernetworking-plugins"], dir)
    });
    let hint = "cannot get the CNI plugins: install them in /opt/cni/bin";
    Ok(unpacked.context(hint)?.join("usr/lib/cni"))
}

/// A statically linked busybox.
pub fn busybox() -> Result<PathBuf> {
    // ldd fails on a static program.
    let is_static = |program: &PathBuf| {
        let ldd = Command::new("ldd").arg(program).output();
        ldd.is_ok_and(|output| !output.status.success())
    };
    if let Some(busybox) = on_path("busybox").filter(is_static) {
        return Ok(busybox);
    }
    let unpacked = cached("busybox", |dir| {
        apt::unpack(apt::BASE_SUITE, &["busybox-static"], dir)
    });
    let hint = "cannot get busybox: put a statically linked one on PATH";
    Ok(unpacked.context(hint)?.join("bin/busybox"))
}

/// ShellCheck, of any release.
pub fn shellcheck() -> Result<PathBuf> {
    if let Some(shellcheck) = on_path("shellcheck") {
        return Ok(shellcheck);
    }
    let unpacked = cached("shellcheck", |dir| {
        apt::unpack(apt::BASE_SUITE, &["shellcheck"], dir)
    });
    let hint = "cannot get shellcheck: put it on PATH";
    Ok(unpacked.context(hint)?.join("usr/bin/shellcheck"))
}

/// Prometheus' promtool, of any release.
pub fn promtool() -> Result<PathBuf> {
    if let Some(promtool) = on_path("promtool") {
        return Ok(promtool);
    }
    let unpacked = cached("promtool", |dir| {
        apt::unpack(apt::BASE_SUITE, &["prometheus"], dir)
    });
    let hint = "cannot get promtool: put it on PATH";
    Ok(unpacked.context(hint)?.join("usr/bin/promtool"))
}

pub fn cargo_deny() -> Result<PathBuf> {
    if let Some(deny) = on_path("cargo-deny") {
        return Ok(deny);
    }
    let installed = cached("cargo-deny", |dir| conda::install(&["cargo-deny"], dir));
    Ok(installed
        .context("cannot get cargo-deny: put it on PATH")?
        .join("env/bin/cargo-deny"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_named_for_the_pinned_release() {
        let module = std::fs::read_to_string(go::module_dir().join("go.mod")).unwrap();
        assert!(module.contains(&format!("sigs.k8s.io/cri-tools v{CRI_TOOLS}\n")));
    }
}
