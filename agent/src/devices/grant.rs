//! What plugins and drivers want added to a container.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::excerpt;

/// One plugin's answer to Allocate, or several merged. Its JSON form is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub cdi_devices: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// By their path in the container: the host's path, and whether it is read-only.
    pub mounts: BTreeMap<String, (String, bool)>,
    /// By their path in the container: the host's path, and the permissions.
    pub devices: BTreeMap<String, (String, String)>,
}

/// Keeping one of the two would silently cost the container part of the other's device.
#[derive(Debug, thiserror::Error)]
#[error("two of its device plugins set the {part} {key:?} differently")]
pub struct Conflict {
    part: &'static str,
    key: String,
}

impl Grant {
    pub fn merge(&mut self, other: Self) -> Result<(), Conflict> {
        self.add_cdi_devices(other.cdi_devices);
        merge("variable", &mut self.env, other.env)?;
        merge("annotation", &mut self.annotations, other.annotations)?;
        merge("mount", &mut self.mounts, other.mounts)?;
        merge("device", &mut self.devices, other.devices)
    }

    pub fn add_cdi_devices(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if !self.cdi_devices.contains(&name) {
                self.cdi_devices.push(name);
            }
        }
    }
}

fn merge<V: Clone + PartialEq>(
    part: &'static str,
    into: &mut BTreeMap<String, V>,
    from: BTreeMap<String, V>,
) -> Result<(), Conflict> {
    for (key, value) in from {
        if *into.entry(key.clone()).or_insert_with(|| value.clone()) != value {
            let key = excerpt(&key);
            return Err(Conflict { part, key });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plugins_may_repeat_but_not_contradict_each_other() {
        let grant = |value: &str| Grant {
            cdi_devices: vec!["a/b=c".into()],
            env: [("VISIBLE".into(), value.into())].into(),
            ..Grant::default()
        };
        let mut merged = grant("0");
        merged.merge(grant("0")).unwrap();
        assert_eq!(merged, grant("0"));
        let conflict = merged.merge(grant("1")).unwrap_err().to_string();
        assert!(conflict.contains("variable \"VISIBLE\""), "{conflict}");
    }
}
