//! The subcommands that do one thing and exit.

pub mod cdi;
pub mod cluster;
pub mod config;
pub mod doctor;
pub mod explain;
pub mod explain_error;
mod imagined_node;
pub mod install;
mod output;
mod running_pods;
pub mod status;
