//! `cri-shim`: a proxy between a Kubernetes node agent and containerd or CRI-O.

mod activity;
mod calls;
mod commands;
mod config;
mod daemon_state;
mod features;
mod holds;
mod keyed_locks;
mod log;
mod metrics;
mod node;
mod plans;
mod privileges;
mod proxy;
mod refusal;
mod reload;
mod runtime;
mod serve;
mod setup;
mod threads;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A proxy between a Kubernetes node agent and containerd or CRI-O.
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
    Serve(serve::Args),
    /// Show each container's plan beside the kernel's values, and what is free, failed or waiting
    Status(commands::status::Args),
    /// Show what the shim would do to a pod, and why; needs no daemon and no root
    Explain(commands::explain::Args),
    /// Check a configuration file before a roll-out
    Config(commands::config::Args),
    /// Name the cause in a runtime's pull error, and take the secrets out
    ExplainError(commands::explain_error::Args),
    #[command(name = runtime::mount_probe::COMMAND, hide = true)]
    ProbeMounts(runtime::mount_probe::Args),
    /// List CDI devices and check their spec files
    Cdi(commands::cdi::Args),
    /// Put the shim between this node's kubelet and its runtime
    Install(commands::install::InstallArgs),
    /// Take the shim off this node
    Uninstall(commands::install::UninstallArgs),
    /// Show who provides each feature on this node, and what is wrong with it
    Doctor(commands::doctor::Args),
    #[command(hide = true)]
    WriteManuals(commands::manuals::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => commands::status::run(&args),
        Command::Explain(args) => commands::explain::run(&args),
        Command::Config(args) => commands::config::run(args),
        Command::ExplainError(args) => commands::explain_error::run(args),
        Command::ProbeMounts(args) => runtime::mount_probe::run(&args),
        Command::Cdi(args) => commands::cdi::run(args),
        Command::Install(args) => commands::install::install(&args),
        Command::Uninstall(args) => commands::install::uninstall(&args),
        Command::Doctor(args) => commands::doctor::run(&args),
        Command::WriteManuals(args) => commands::manuals::run(&args, Cli::command()),
    };
    result.unwrap_or_else(|error| {
        eprintln!("cri-shim: {error:#}");
        ExitCode::FAILURE
    })
}
