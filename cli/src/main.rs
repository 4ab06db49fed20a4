//! `cri-shim`: the command line. Each subcommand is carried out by another crate.

mod manuals;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cri_shim_daemon::daemon;
use cri_shim_daemon::node::mount_probe;
use cri_shim_fuse::program as serve_volume;
use cri_shim_ops::commands::{
    cdi, cluster, config, doctor, explain, explain_error, install, status,
};
use cri_shim_ops::fleet::{controller, manager};

/// A proxy between the kubelet and containerd or CRI-O.
///
/// A container gets the devices, user namespace, swap limit and CPUs that it was meant to get, or
/// it does not start and the error says why. Everything else passes unchanged.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(daemon::Args),
    /// Show each container's plan beside the kernel's values, and what is free, failed or waiting
    Status(status::Args),
    /// Show what the shim would do to a pod, and why; needs no daemon and no root
    Explain(explain::Args),
    /// Check a configuration file before a roll-out
    Config(config::Args),
    /// Name the cause in a runtime's pull error, and take the secrets out
    ExplainError(explain_error::Args),
    #[command(name = mount_probe::COMMAND, hide = true)]
    ProbeMounts(mount_probe::Args),
    #[command(name = serve_volume::COMMAND, hide = true)]
    ServeVolume(serve_volume::Args),
    /// List CDI devices and check their spec files
    Cdi(cdi::Args),
    /// Put the shim between this node's kubelet and its runtime
    Install(install::InstallArgs),
    /// Take the shim off this node
    Uninstall(install::UninstallArgs),
    /// Ask a cluster that has the Helm chart, with your kubeconfig
    #[command(subcommand)]
    Cluster(cluster::Args),
    #[command(name = manager::COMMAND, hide = true, subcommand)]
    ManageNode(manager::Args),
    #[command(name = controller::COMMAND, hide = true)]
    ManageRollout(controller::Args),
    /// Show who provides each feature on this node, and what is wrong with it
    Doctor(doctor::Args),
    #[command(hide = true)]
    WriteManuals(manuals::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => daemon::run(args, cri_shim_hosting::start),
        Command::Status(args) => status::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Config(args) => config::run(args),
        Command::ExplainError(args) => explain_error::run(args),
        Command::ProbeMounts(args) => mount_probe::run(&args),
        Command::ServeVolume(args) => serve_volume::run(args),
        Command::Cdi(args) => cdi::run(args),
        Command::Install(args) => install::install(&args),
        Command::Uninstall(args) => install::uninstall(&args),
        Command::Cluster(args) => cluster::run(args),
        Command::ManageNode(args) => manager::run(args),
        Command::ManageRollout(args) => controller::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::WriteManuals(args) => manuals::run(&args, Cli::command()),
    };
    result.unwrap_or_else(|error| {
        eprintln!("cri-shim: {error:#}");
        ExitCode::FAILURE
    })
}
