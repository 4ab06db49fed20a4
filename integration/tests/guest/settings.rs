//! Runs part of a check under other settings.

use anyhow::{Result, ensure};
use cri_shim_integration::guest::Guest;

pub(crate) struct Settings {
    file: &'static str,
    service: &'static str,
}

pub(crate) const SHIM: Settings = Settings {
    file: "/etc/cri-shim/config.toml",
    service: "cri-shim",
};

pub(crate) const KUBELET: Settings = Settings {
    file: "/etc/kubernetes/kubelet.yaml",
    service: "kubelet",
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
