//! What is given out and what is free, for `status` and the metrics.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::error::CallError;

#[derive(Default, Serialize, Deserialize)]
pub struct Pool {
    /// `id_ranges`, `exclusive_cpus`, or the name of a device plugin's resource.
    pub name: String,
    /// Only a running daemon knows how many devices there are.
    pub size: Option<usize>,
    pub used: usize,
    pub holders: Vec<Holder>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Holder {
    /// `namespace/name/uid` of a pod, or `<sandbox id>/<container name>`.
    pub name: String,
    pub has: String,
}

impl Pool {
    pub fn named(name: &str, pool: Result<Self, CallError>) -> Self {
        let failed = |refusal: CallError| Self {
            error: Some(refusal.to_string()),
            ..Self::default()
        };
        Self {
            name: name.to_owned(),
            ..pool.unwrap_or_else(failed)
        }
    }

    /// Whether it is configured or in use.
    pub(crate) fn is_shown(&self) -> bool {
        self.size.is_some() || !self.holders.is_empty() || self.error.is_some()
    }
}

impl Holder {
    pub fn new(name: impl Display, has: impl Display) -> Self {
        Self {
            name: name.to_string(),
            has: has.to_string(),
        }
    }
}
