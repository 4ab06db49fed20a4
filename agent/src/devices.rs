//! Devices: who injects those of CDI, and which of a hosted plugin's a container gets.

mod grant;
mod list;
pub mod mounts;
mod request;

use serde::{Deserialize, Serialize};

pub use self::grant::{Conflict, Grant};
pub use self::list::{DeviceList, Shortage};
pub use self::request::{
    ANNOTATIONS, CLAIMS_ANNOTATION, Claim, ClaimUse, DEVICES_ANNOTATION, HostedRequest,
    RequestError, claim_uses, device_counts, is_resource_name,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Injector {
    Runtime,
    Wrapper,
    /// CRI's own device, mount and environment fields.
    CriFields,
}

/// About CDI devices that the shim has found in a spec.
#[derive(Clone, Copy, Default)]
pub struct CdiFacts {
    pub runtime_has_cdi: bool,
    /// It is known to read specs of this version.
    pub runtime_reads_spec: bool,
    /// The handler and the devices are NVIDIA's, and there are nodes by which to verify its work.
    pub is_nvidias: bool,
    pub has_wrapper: bool,
}

impl CdiFacts {
    pub fn injector(self) -> Injector {
        if self.has_wrapper && !self.runtime_reads_spec && !self.is_nvidias {
            Injector::Wrapper
        } else if self.runtime_has_cdi || self.is_nvidias {
            // A patch release may read a newer spec than we know of; if not, it refuses.
            Injector::Runtime
        } else {
            Injector::CriFields
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_injects_where_it_can_and_else_the_wrapper() {
        let none = CdiFacts::default();
        let wrapped = CdiFacts {
            has_wrapper: true,
            ..none
        };
        let current = CdiFacts {
            runtime_has_cdi: true,
            runtime_reads_spec: true,
            ..wrapped
        };
        for (facts, injector) in [
            (none, Injector::CriFields),
            (wrapped, Injector::Wrapper),
            (
                CdiFacts {
                    is_nvidias: true,
                    ..wrapped
                },
                Injector::Runtime,
            ),
            (current, Injector::Runtime),
            (
                CdiFacts {
                    runtime_reads_spec: false,
                    ..current
                },
                Injector::Wrapper,
            ),
            (
                CdiFacts {
                    runtime_has_cdi: true,
                    ..none
                },
                Injector::Runtime,
            ),
        ] {
            assert_eq!(facts.injector(), injector);
        }
    }
}
