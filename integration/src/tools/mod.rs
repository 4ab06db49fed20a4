//! The outside programs that test nodes are made of.
//!
//! Each function takes a fitting program from PATH, else fetches it into `target/tools` and
//! keeps it there. Nothing is installed on the machine, and nothing here needs root. An error
//! names the part and a way to get it.

pub mod apt;
mod cache;
mod conda;
pub mod critest;
mod emulator;
pub mod engines;
pub mod filesystem_suites;
pub mod go;
pub mod kubernetes;
pub mod old_releases;
mod path;
pub mod plugins;
mod runtimes;
pub mod shared_volume;
mod utilities;

pub use cache::cached;
pub use emulator::qemu_user;
pub use path::{Version, fitting, on_path};
pub use runtimes::{Containerd, crio, crun, oci_runtime, runc};
pub use utilities::{busybox, cargo_deny, cni_plugins, crictl, promtool, shellcheck};
