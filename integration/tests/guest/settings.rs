//! Runs part of a check under other settings.

use anyhow::{Result, ensure};
use cri_shim_integration::guest::Guest;

pub(crate) struct Settings {
    file: &'static str,
    service: &'static str,
    /// Removed before each restart, or the keys that a file leaves out would stay in force.
    copies: &'static [&'static str],
}

pub(crate) const SHIM: Settings = Settings {
    file: "/etc/cri-shim/config.toml",
    service: "cri-shim",
    copies: &[
        "/var/lib/cri-shim/last-good-config.json",
        "/run/cri-shim/last-good-config.json",
    ],
};

pub(crate) const KUBELET: Settings = Settings {
    file: "/etc/kubernetes/kubelet.yaml",
    service: "kubelet",
    copies: &[],
};

impl Settings {
    /// Restarts the service before `work`, and with its old file afterwards.
    pub(crate) fn while_changed<T>(
        &self,
        guest: &Guest,
        change: impl FnOnce(&str) -> String,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let put = |text: &str| {
            guest.write(self.file, &format!("{text}\n"))?;
            guest.run(&[&["rm", "-f"], self.copies].concat())?;
            guest.run(&["systemctl", "restart", self.service])
        };
        let original = guest.read(self.file)?;
        let changed = change(&original);
        ensure!(changed != original, "the change misses {}", self.file);
        let result = put(&changed).and_then(|_| work());
        put(&original)?;
        result
    }
}
