//! Clients of device plugins and DRA drivers, for a node that has no kubelet to host them.
//!
//! [`DevicePlugins`] and [`Drivers`] talk to them. Who holds what is the caller's to remember.

mod channel;
mod device_plugins;
mod drivers;

pub use device_plugins::DevicePlugins;
pub use drivers::{Drivers, PreparedDevice};

use cri_shim_agent::text::{excerpt, joined};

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
