//! The benchmark's own Go programs, and the proxies that the shim is compared with.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::{apt, cached, go, on_path};
use cri_shim_integration::workspace;

pub(super) fn output_dir() -> PathBuf {
    workspace::target_dir().join("bench")
}

/// Puts `bench` and `grpc-proxy` into the output directory.
pub(super) fn build() -> Result<()> {
    fs::create_dir_all(output_dir())?;
    let mut go = go::command()?;
    go.args(["build", "-o"]).arg(output_dir());
    go.args(["./cmd/bench", "./cmd/grpc-proxy"]).run()
}

pub(super) fn strace() -> Result<PathBuf> {
    on_path("strace").context("strace is not on PATH: install it, or leave out the part `removal`")
}

pub(super) struct OtherProxies {
    /// socat, HAProxy, nginx and the Go proxy.
    pub(super) programs: [PathBuf; 4],
    pub(super) libraries: Vec<PathBuf>,
}

/// These are Debian's builds and never those on PATH, since the configurations are for Debian's.
pub(super) fn other_proxies() -> Result<OtherProxies> {
    let packages = [
        "haproxy",
        "liblua5.3-0",
        "libopentracing-c-wrapper0",
        "libopentracing1",
        "nginx",
        "socat",
        "libwrap0",
        "libnsl2",
        "libtirpc3",
    ];
    let root = cached("proxies", |dir| {
        apt::unpack(apt::BASE_SUITE, &packages, dir)
    })
    .context("cannot get socat, HAProxy and nginx")?;
    // One directory in each is named for the architecture.
    let parents = ["lib", "usr/lib"].map(|dir| fs::read_dir(root.join(dir)));
    let directories = parents.into_iter().flatten().flatten().flatten();
    Ok(OtherProxies {
        programs: [
            root.join("usr/bin/socat"),
            root.join("usr/sbin/haproxy"),
            root.join("usr/sbin/nginx"),
            output_dir().join("grpc-proxy"),
        ],
        libraries: directories.map(|entry| entry.path()).collect(),
    })
}
