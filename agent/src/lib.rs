//! Node-agent decisions, as functions of facts and time. Only [`plugins`] and the watch in
//! [`pods`] do I/O.

pub mod cpu;
pub mod host_paths;
pub mod id_range;
pub mod plugins;
pub mod pods;
pub mod pull;
pub mod qos;
pub mod quantity;
pub mod retention;
pub mod swap;
