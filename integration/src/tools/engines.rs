//! What runs in a privileged pod: Docker, buildah, systemd and BuildKit.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{apt, cached, go};
use crate::process::Run;

const SUITE: &str = "trixie";
const PACKAGES: [&str; 10] = [
    "docker.io",
    "docker-cli",
    "docker-buildx",
    "runc",
    "buildah",
    // buildah's packages recommend these three, and neither pasta nor slirp4netns.
    "crun",
    "netavark",
    "nftables",
    "systemd",
    "mount",
];
const BUILDKIT_RELEASE: &str = "v0.33.1";

/// A `/usr` with Debian's Docker, buildah and systemd, and all that they need.
pub fn usr() -> Result<PathBuf> {
    let recipe = Sha256::digest(PACKAGES.join(","));
    let unpacked = cached(&format!("engines-{SUITE}-{recipe:.12x}"), |dir| {
        apt::unpack_with_dependencies(SUITE, &PACKAGES, dir)?;
        let usr = dir.join("usr");
        // The package's script would make these links.
        for name in ["iptables", "ip6tables"] {
            symlink("xtables-nft-multi", usr.join("sbin").join(name))?;
        }
        for unused in ["doc", "locale", "man"] {
            fs::remove_dir_all(usr.join("share").join(unused))?;
        }
        // The pod's root is an ordinary user on these files, whatever the umask was.
        Command::new("chmod").args(["-R", "a+rX"]).arg(dir).run()
    });
    Ok(unpacked
        .context("cannot get Docker, buildah and systemd")?
        .join("usr"))
}

/// `buildkitd` and `buildctl`. Debian has BuildKit only within Docker, so they come from its Go module.
pub fn buildkit() -> Result<[PathBuf; 2]> {
    let built = cached(&format!("buildkit-{BUILDKIT_RELEASE}"), |dir| {
        // `go install` refuses a module whose go.mod excludes versions.
        let module = format!("github.com/moby/buildkit@{BUILDKIT_RELEASE}");
        let mut download = go::command()?;
        download
            .current_dir(dir)
            .args(["mod", "download", "-json", &module]);
        let module: Value = download.read()?.parse()?;
        let source = module["Dir"].as_str().context("go names no directory")?;
        let mut build = go::command()?;
        build.current_dir(source);
        build.args([
            "build",
            "-mod=readonly",
            "-buildvcs=false",
            "-ldflags=-s -w",
            "-o",
        ]);
        build
            .arg(dir)
            .args(["./cmd/buildkitd", "./cmd/buildctl"])
            .read()?;
        Ok(())
    });
    let dir = built.context("cannot build BuildKit")?;
    Ok(["buildkitd", "buildctl"].map(|name| dir.join(name)))
}
