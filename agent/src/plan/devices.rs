//! The part of a plan that gives a container its CDI devices.

use std::collections::BTreeMap;
use std::fmt;

use cri_shim_cdi::{ContainerEdits, DeviceName};
use serde::{Deserialize, Serialize};

use super::Part;
use crate::devices::Injector;
use crate::text::joined;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Devices {
    pub names: Vec<DeviceName>,
    pub injected_by: Injector,
    pub edits: ContainerEdits,
    /// Why the runtime may fail to inject them; added to its error if it does.
    #[serde(rename = "doubt", default, skip_serializing_if = "Option::is_none")]
    pub likely_failure: Option<String>,
    #[serde(default, skip_serializing_if = "MountMapping::is_empty")]
    pub mounts: MountMapping,
}

/// How the devices' bind mounts reach a container in a user namespace, by their paths in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MountMapping {
    pub id_mapped: Vec<String>,
    /// Their files show as nobody's, and the container may do what all users may.
    pub unmapped: Vec<String>,
    /// With the mount of the FUSE layer that takes the place of each one's source.
    pub layered: BTreeMap<String, String>,
    /// The wrapper makes them so, whoever injects them.
    pub by_wrapper: bool,
}

impl MountMapping {
    pub fn is_empty(&self) -> bool {
        self.id_mapped.is_empty() && self.unmapped.is_empty() && self.layered.is_empty()
    }
}

impl Devices {
    pub fn wrapper_injects(&self) -> bool {
        self.injected_by == Injector::Wrapper
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let injector = match self.injected_by {
            Injector::Runtime => "the runtime",
            Injector::Wrapper => "the wrapper",
            Injector::CriFields => "CRI fields",
        };
        write!(f, "devices {} (by {injector})", joined(&self.names, ", "))?;
        // A driver may have a hundred libraries, so they are only counted.
        for (count, how) in [
            (self.mounts.id_mapped.len(), "id-mapped"),
            (self.mounts.unmapped.len(), "unmapped"),
            (self.mounts.layered.len(), "through a FUSE layer"),
        ] {
            if count > 0 {
                write!(f, ", {count} of their mounts {how}")?;
            }
        }
        Ok(())
    }
}

impl Part for Devices {
    fn name(&self) -> &'static str {
        "cdi"
    }

    fn is_edit(&self) -> bool {
        self.injected_by != Injector::Runtime || self.needs_wrapper()
    }

    fn is_counted(&self) -> bool {
        true
    }

    fn needs_wrapper(&self) -> bool {
        self.wrapper_injects() || self.mounts.by_wrapper
    }
}
