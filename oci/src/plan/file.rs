//! A plan as a file. A reader that does not know all of its parts refuses it, since it would
//! otherwise start the container without them.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::Plan;
use crate::state_file::{self, Lifetime, StateError};

impl Plan {
    pub(crate) fn write(&self, path: &Path) -> Result<(), StateError> {
        state_file::write_as(self.version(), path, self, Lifetime::UntilReboot)
    }

    /// The first wrapper reads version 1 and skips what it does not know. So a plan is of version
    /// 2 where that wrapper would get it wrong.
    fn version(&self) -> u32 {
        match &self.user_namespace {
            Some(n) if n.unmaps_image_volumes || n.mounts_by_wrapper && !n.unmapped.is_empty() => 2,
            _ => 1,
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Option<Self>, StateError> {
        let Some(stored) = state_file::read_up_to::<Value>(2, path)? else {
            return Ok(None);
        };
        let damaged = |cause| StateError::Damaged {
            path: path.to_owned(),
            cause,
        };
        let plan = Self::deserialize(&stored).map_err(damaged)?;
        match unknown_part(&stored, &serde_json::to_value(&plan).map_err(damaged)?) {
            Some(part) => Err(StateError::UnknownPart {
                path: path.to_owned(),
                part,
            }),
            None => Ok(Some(plan)),
        }
    }
}

/// A key of `stored` that did not survive parsing. serde's own check cannot see into flattened types.
fn unknown_part(stored: &Value, understood: &Value) -> Option<String> {
    match (stored, understood) {
        (Value::Object(stored), _) => stored.iter().find_map(|(key, value)| {
            let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            match understood.get(key) {
                Some(understood) => {
                    unknown_part(value, understood).map(|part| format!("{key}.{part}"))
                }
                None => (!is_empty).then(|| key.clone()),
            }
        }),
        (Value::Array(stored), Value::Array(understood)) => (stored.iter().zip(understood))
            .find_map(|(item, understood)| unknown_part(item, understood)),
        _ => None,
    }
}
