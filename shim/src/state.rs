//! What the shim remembers: who has been given what, and each container's plan.
//!
//! All of it is written and renamed before the call that it is for is forwarded.

pub(crate) mod cpus;
mod file_lock;
pub(crate) mod id_ranges;
pub(crate) mod layers;
pub(crate) mod pending;
pub(crate) mod plans;
pub(crate) mod pool;
pub(crate) mod pull_history;
pub(crate) mod store;
