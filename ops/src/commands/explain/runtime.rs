//! The runtime that `explain` plays.

use cri_shim_agent::runtime::{Profile, RuntimeOverrides};
use cri_shim_proto::cri::VersionResponse;

/// The newest release that the tests run on.
pub(in crate::commands) const DEFAULT: &str = "containerd://2.4.3";
/// Stands for a line's latest patch release.
const LATEST_PATCH: u32 = 999;

#[derive(Clone)]
pub(in crate::commands) struct Release {
    name: &'static str,
    /// As it was given.
    version: String,
    has_patch: bool,
}

impl Release {
    /// Takes what `kubectl get nodes -o wide` shows, and what people shorten that to.
    pub(in crate::commands) fn parse(text: &str) -> Result<Self, String> {
        let bad = || "name containerd or cri-o with its version, as in containerd://1.7.24";
        let text = text.trim().to_lowercase();
        let spellings = [
            ("containerd", "containerd"),
            ("cri-o", "cri-o"),
            ("crio", "cri-o"),
        ];
        let (name, rest) = (spellings.into_iter())
            .find_map(|(spelling, name)| Some((name, text.strip_prefix(spelling)?)))
            .ok_or_else(bad)?;
        let version = rest.trim_start_matches([':', '/', '-', '=', '@', ' ', 'v']);
        let release = version.split(['-', '+', '~']).next().unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = release.split('.').map(str::parse).collect();
        let count = numbers.map_err(|_| bad())?.len();
        if !(2..=3).contains(&count) {
            return Err(bad().into());
        }
        Ok(Self {
            name,
            version: if count == 3 { version } else { release }.into(),
            has_patch: count == 3,
        })
    }

    /// Such as "containerd 1.7.24".
    pub(in crate::commands) fn name(&self) -> String {
        format!("{} {}", self.name, self.version)
    }

    /// With the runtime's default configuration.
    pub(in crate::commands) fn profile(&self, overrides: RuntimeOverrides) -> Profile {
        let mut version = VersionResponse {
            runtime_name: self.name.into(),
            runtime_version: self.version.clone(),
        };
        if !self.has_patch {
            version.runtime_version = format!("{}.{LATEST_PATCH}", self.version);
        }
        let mut profile = Profile::of_version(&version, overrides);
        profile.name = self.name();
        // Nothing is known of the image, and the wrapper would put its volumes right.
        profile.misowns_image_volumes = false;
        profile
    }
}
