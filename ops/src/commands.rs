//! The subcommands that do one thing and exit.

pub mod cdi;
pub mod config;
pub mod doctor;
mod dry_run;
pub mod explain;
pub mod explain_error;
pub mod install;
mod output;
mod running_pods;
pub mod status;
