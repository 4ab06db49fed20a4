//! Device plugins and DRA drivers, for a node that has no kubelet to host them.
//!
//! [`DevicePlugins`] and [`Drivers`] talk to them. Who holds what is the caller's to remember.

mod channel;
mod device_plugins;
mod drivers;
mod grant;
mod request;
mod stock;

pub use device_plugins::{DevicePlugins, Plugin};
pub use drivers::{Driver, Drivers, PreparedDevice};
pub use grant::{Conflict, Grant};
pub use request::{
    CLAIMS_ANNOTATION, Claim, ClaimUse, DEVICES_ANNOTATION, RequestError, claim_uses, device_counts,
};
pub use stock::{Shortage, Stock};

use cri_shim_oci::plan::joined;

/// Why a plugin or driver did not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum PluginError {
    #[error("no {kind} has registered as {name} (registered: {known})")]
    Unknown {
        kind: &'static str,
        name: String,
        known: String,
    },
    #[error("{who} refused {call}: {reason}")]
    Refused {
        who: String,
        call: &'static str,
        reason: String,
    },
    /// It may still be at work.
    #[error("{who} did not answer {call}: {reason}")]
    Silent {
        who: String,
        call: &'static str,
        reason: String,
    },
}

impl PluginError {
    fn unknown<'a>(
        kind: &'static str,
        name: &str,
        known: impl Iterator<Item = &'a String>,
    ) -> Self {
        let known = Some(excerpt(&joined(known, ", "))).filter(|list| !list.is_empty());
        Self::Unknown {
            kind,
            name: name.to_owned(),
            known: known.unwrap_or("none".into()),
        }
    }
}

/// The start of an annotation or of a plugin's text, either of which may be far longer than an
/// event can show. It has room for the longest valid item of an annotation.
fn excerpt(text: &str) -> String {
    text.chars().take(450).collect()
}
