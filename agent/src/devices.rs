//! Devices: who injects those of CDI, and which of a hosted plugin's a container gets.

pub mod cdi;
mod grant;
mod list;
mod mounts;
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
