//! What the shim asks for facts: the runtime, the API server, the kernel, and plugins.

pub(crate) mod api_server;
pub(crate) mod capabilities;
pub(crate) mod events;
pub(crate) mod mount_probe;
pub(crate) mod plugins;
pub(crate) mod pod_watch;
pub(crate) mod pulls_in_progress;
pub(crate) mod runtime;
pub(crate) mod sandboxes;
pub(crate) mod snapshot;
