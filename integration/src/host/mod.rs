//! A node on this machine: a real runtime, the shim, a registry and crictl, in namespaces of
//! their own. Starting one takes root and about a second.

pub mod api_server;
mod containerd;
mod crictl;
mod crio;
mod daemon;
pub mod docker;
mod enclosure;
pub mod fixtures;
mod inspect;
mod keeper;
mod node;
mod service;
mod setup;

pub use crictl::{Crictl, Sandbox};
pub use keeper::{hierarchies, take_over_if_keeper};
pub use node::Node;
pub use service::Service;
pub use setup::{
    BUSYBOX, CLOSED_REGISTRY, REGISTRY, Runtime, Setup, UNKNOWN_HANDLER, UNTRUSTED_REGISTRY,
    crun_can_run, provision,
};
