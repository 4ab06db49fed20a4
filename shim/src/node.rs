//! What the shim asks for facts: the runtime, the API server and the kernel.

pub mod api_server;
pub(crate) mod capabilities;
pub(crate) mod events;
pub mod mount_probe;
pub mod pod_watch;
pub mod pulls_in_progress;
pub mod runtime;
pub(crate) mod sandboxes;
pub(crate) mod snapshot;
pub(crate) mod watch;
