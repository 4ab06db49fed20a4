//! What the shim asks for facts: the runtime, the API server, the kernel, and plugins.

pub(crate) mod capabilities;
pub(crate) mod mount_probe;
pub(crate) mod plugins;
pub(crate) mod pod_watch;
pub(crate) mod runtime;
pub(crate) mod sandboxes;
pub(crate) mod snapshot;
