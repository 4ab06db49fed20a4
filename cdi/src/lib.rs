//! The Container Device Interface: names, spec files, and their resolution to container edits.
//!
//! [`requested_devices`] reads a container's request, and a [`Registry`] turns it into
//! [`ContainerEdits`]. Validation, directory priority and conflicts follow the reference library,
//! the Go module `tags.cncf.io/container-device-interface` at v1.1.2.
//!
//! A spec file may hold 4 MiB, nest 16 levels deep, and expand through YAML aliases to 500,000
//! values and 8 MiB of text. A file past a limit fails to load, like any other invalid file.

mod edits;
mod host_node;
mod name;
mod registry;
mod request;
mod spec;
mod unset;
mod version;

pub use edits::{ContainerEdits, DeviceNode, Hook, HookName, IntelRdt, Mount, NetDevice, NodeKind};
pub use name::{DeviceName, NameError};
pub use registry::{DeviceReport, FileReport, Found, Inventory, Registry, ResolveError, Resolved};
pub use request::{ANNOTATION_PREFIX, requested_devices};
pub use version::{SpecVersion, VersionError};
