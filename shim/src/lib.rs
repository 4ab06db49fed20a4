//! `cri-shim`: a proxy between the kubelet and containerd or CRI-O.
//!
//! Each module imports only those that are declared after it; `tests/structure.rs` sees to that.

mod cli;

mod fleet;

mod install;

mod daemon;

mod cri;

mod enforce;

mod edits;

mod state;

mod node;

mod proxy;

mod metrics;

mod config;

mod machine;

mod activity;
mod error;
mod privileges;
mod sync;
mod threads;

pub use cli::run;
