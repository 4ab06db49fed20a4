//! The subcommands that answer a question and exit.

pub(crate) mod cdi;
pub(crate) mod config;
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod explain_error;
pub(crate) mod install;
pub(crate) mod manuals;
pub(crate) mod output;
mod running_pods;
pub(crate) mod status;
