//! What the shim remembers: who has been given what, and each container's plan.
//!
//! All of it is written and renamed before the call that it is for is forwarded.

pub mod collector;
pub(crate) mod cpus;
mod file_lock;
pub mod fuse_mounts;
pub mod id_ranges;
pub mod namespace_labels;
pub mod pending;
pub mod plans;
pub mod pool;
pub mod pull_history;
pub mod store;
