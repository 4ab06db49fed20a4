//! `cargo xtask`: the project's task runner.

mod bench;
mod conformance;
mod demo;
mod emulate;
mod fleet;
mod fuzz;
mod lint;
mod nested;
mod package;
mod report;
mod root;
mod soak;
mod tiers;
mod volumes;

use anyhow::Result;
use clap::Parser;

/// Tests and demonstrates cri-shim. Fetches what it needs into target/, and asks for root
/// through sudo.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the lints and tests
    Test(tiers::Options),
    /// Show the edits on real runtimes, without and with the shim
    Demo(demo::Options),
    /// Compare critest's verdicts on each runtime, without and with the shim
    Conformance(conformance::Options),
    /// Run pods while the shim and the runtime are killed
    Soak(soak::Options),
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
    /// Measure speed and memory, beside socat, HAProxy, nginx and a Go proxy
    Bench(bench::Options),
    /// Measure the Helm chart on many stand-in nodes, and `cluster status` on many pods
    Fleet(fleet::Options),
    /// Compare the FUSE layer with the NFS mount below it, in the guest: POSIX suites, and speed
    Volumes(volumes::Options),
    /// Time `docker build` in the guest, privileged in the pod and privileged on the node
    Nested(nested::Options),
    /// Build a .deb, an rpm, a tarball and an image of static binaries into target/packages
    Package(package::Options),
    /// Run the other architecture's programs from target/packages under QEMU
    Emulate(emulate::Options),
}

fn main() -> Result<()> {
    cri_shim_integration::host::take_over_if_keeper();
    cri_shim_integration::cluster::take_over_if_kubelet();
    match Task::parse() {
        Task::Test(options) => tiers::run(&options),
        Task::Demo(options) => demo::run(&options),
        Task::Conformance(options) => conformance::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Fleet(options) => fleet::run(&options),
        Task::Volumes(options) => volumes::run(&options),
        Task::Nested(options) => nested::run(&options),
        Task::Package(options) => package::run(&options),
        Task::Emulate(options) => emulate::run(&options),
    }
}
