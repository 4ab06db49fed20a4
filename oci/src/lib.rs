//! A plan's files, its application to OCI documents, and its verification.
//!
//! Nothing here is async: the wrapper runs for every runc call on the node.

pub mod atomic_file;
mod cdi_edits;
mod cgroups;
mod documents;
pub mod image;
mod json;
mod oci_runtime;
pub mod plan;
mod run_dir;
pub mod state_file;
mod verify;
pub mod wrapper;

pub use cdi_edits::inject_cdi;
pub use cgroups::Cgroups;
pub use oci_runtime::oci_runtime_of;
pub use run_dir::{BadName, DEFAULT_RUN_DIR, PlanError, PlanToken, Receipt, RunDir, RuntimeId};
pub use state_file::StateError;
pub use verify::{ContainerLocation, Report};
