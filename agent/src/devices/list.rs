//! Which of a resource's devices to give out.

use std::collections::{BTreeMap, BTreeSet};

/// A plugin's latest list of devices.
#[derive(Clone, Debug, Default)]
pub struct DeviceList {
    pub resource: String,
    /// Whether each is healthy, by id.
    pub devices: BTreeMap<String, bool>,
    pub is_disconnected: bool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "asks for {wanted} {resource}, {free} of {total} {verb} free ({in_use} in use, {unhealthy} unhealthy){note}",
    verb = if *free == 1 { "is" } else { "are" },
    note = if *is_disconnected { "; its plugin has disconnected" } else { "" }
)]
pub struct Shortage {
    resource: String,
    wanted: u16,
    total: usize,
    free: usize,
    in_use: usize,
    unhealthy: usize,
    is_disconnected: bool,
}

impl DeviceList {
    /// The healthy devices that are not `taken`, if there are at least `wanted`.
    pub fn free(&self, wanted: u16, taken: &BTreeSet<String>) -> Result<Vec<String>, Shortage> {
        let unused = || self.devices.iter().filter(|(id, _)| !taken.contains(*id));
        let free: Vec<String> = unused()
            .filter(|(_, healthy)| **healthy && !self.is_disconnected)
            .map(|(id, _)| id.clone())
            .collect();
        if free.len() >= wanted.into() {
            return Ok(free);
        }
        let total = self.devices.len();
        let unused = unused().count();
        Err(Shortage {
            resource: self.resource.clone(),
            wanted,
            total,
            free: free.len(),
            in_use: total - unused,
            unhealthy: unused - free.len(),
            is_disconnected: self.is_disconnected,
        })
    }

    /// Exactly `wanted` free devices. The plugin's preference is advice, and may be stale.
    pub fn choose(
        &self,
        wanted: u16,
        taken: &BTreeSet<String>,
        preferred: &[String],
    ) -> Result<Vec<String>, Shortage> {
        let mut chosen = self.free(wanted, taken)?;
        let preferred: BTreeSet<&String> = preferred.iter().collect();
        chosen.sort_by_key(|id| !preferred.contains(id));
        chosen.truncate(wanted.into());
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stock() -> DeviceList {
        let devices = [("a", true), ("b", true), ("c", true), ("d", false)];
        DeviceList {
            resource: "example.com/gpu".into(),
            devices: devices.map(|(id, healthy)| (id.into(), healthy)).into(),
            is_disconnected: false,
        }
    }

    #[test]
    fn advice_is_followed_only_where_it_names_a_free_device() {
        let advice = ["d", "c", "c", "b", "nonsense"].map(String::from);
        let chosen = stock().choose(2, &["b".into()].into(), &advice);
        assert_eq!(chosen.unwrap(), ["c", "a"]);
    }

    #[test]
    fn a_shortage_accounts_for_every_device() {
        let taken = ["a", "b", "withdrawn"].map(String::from).into();
        let mut stock = stock();
        assert_eq!(
            stock.free(2, &taken).unwrap_err().to_string(),
            "asks for 2 example.com/gpu, 1 of 4 is free (2 in use, 1 unhealthy)"
        );
        stock.is_disconnected = true;
        assert_eq!(
            stock.free(1, &taken).unwrap_err().to_string(),
            "asks for 1 example.com/gpu, 0 of 4 are free (2 in use, 2 unhealthy); \
             its plugin has disconnected"
        );
    }
}
