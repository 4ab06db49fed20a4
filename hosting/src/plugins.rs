//! Clients of device plugins and DRA drivers, for a node that has no kubelet to host them.
//!
//! [`DevicePlugins`] and [`Drivers`] talk to them. Who holds what is the caller's to remember.

mod channel;
mod device_plugins;
mod drivers;

use cri_shim_agent::Refusal;
use cri_shim_agent::text::{excerpt, joined};
use cri_shim_daemon::error::CallError;

pub(crate) use device_plugins::{DevicePlugins, Plugin};
pub(crate) use drivers::{Drivers, PreparedDevice};

/// Why a plugin or driver did not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PluginError {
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
    /// The plugin or driver may still be at work.
    #[error("{who} did not answer {call}: {reason}")]
    Silent {
        who: String,
        call: &'static str,
        reason: String,
    },
}

impl From<PluginError> for CallError {
    fn from(error: PluginError) -> Self {
        Refusal::failed_precondition(error).into()
    }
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
