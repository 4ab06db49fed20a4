//! Test nodes, end-to-end tests and cargo xtask.

pub mod architecture;
pub mod cluster;
mod confine;
pub mod control_plane;
pub mod doctor;
pub mod guest;
pub mod host;
pub mod image;
pub mod layer;
pub mod nested;
pub mod package;
pub mod process;
pub mod registry;
pub mod shared_volume;
pub mod spec;
pub mod tools;
pub mod wait;
pub mod workspace;
