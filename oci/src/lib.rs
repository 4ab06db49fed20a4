//! The plan, its application to OCI documents, and the kernel read-back.
//!
//! Nothing here is async: the wrapper runs for every runc call on the node.

mod cdi_edits;
mod cgroups;
mod cpu_set;
mod documents;
mod json;
mod oci_runtime;
pub mod plan;
mod read_back;
mod run_dir;
pub mod state_file;
pub mod wrapper;

pub use cdi_edits::inject_cdi;
pub use cgroups::Cgroups;
pub use cpu_set::{CpuListError, CpuSet};
pub use documents::has_user_namespace;
pub use oci_runtime::OciRuntime;
pub use plan::Plan;
pub use read_back::{Report, Whereabouts};
pub use run_dir::{BadName, DEFAULT_RUN_DIR, PlanError, PlanToken, Receipt, RunDir, RuntimeId};
pub use state_file::StateError;
