//! What the shim asks for facts: the runtime, the API server and the kernel.

pub mod api_server;
pub mod capabilities;
pub mod events;
pub mod mount_probe;
pub mod pod_watch;
pub mod pulls_in_progress;
pub mod runtime;
pub mod sandboxes;
pub mod snapshot;
