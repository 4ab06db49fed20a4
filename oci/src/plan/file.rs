//! A plan as a file. A reader that does not know all of its parts refuses it, since it would
//! otherwise start the container without them.

use std::path::Path;

use cri_shim_agent::plan::Plan;
use serde::Deserialize;
use serde_json::Value;

use crate::state_file::{self, Lifetime, StateError, StateFile};

impl StateFile for Plan {
    const VERSION: u32 = 2;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

pub(crate) fn read(path: &Path) -> Result<Option<Plan>, StateError> {
    let Some(stored) = state_file::read_up_to::<Value>(Plan::VERSION, path)? else {
        return Ok(None);
    };
    let damaged = |cause| StateError::Damaged {
        path: path.to_owned(),
        cause,
    };
    let plan = Plan::deserialize(&stored).map_err(damaged)?;
    match unknown_part(&stored, &serde_json::to_value(&plan).map_err(damaged)?) {
        Some(part) => Err(StateError::UnknownPart {
            path: path.to_owned(),
            part,
        }),
        None => Ok(Some(plan)),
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
