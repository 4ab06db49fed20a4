//! The daemon: a proxy between the kubelet and containerd or CRI-O.
//!
//! Each module imports only those that are declared after it; `cli/tests/structure.rs` sees to that.

pub mod daemon;

pub mod cri;

pub mod enforce;

pub mod edits;

pub mod state;

pub mod node;

pub mod proxy;

pub(crate) mod metrics;

pub mod config;

pub mod machine;

pub mod activity;
pub mod error;
mod privileges;
pub mod sync;
pub mod threads;
