//! Whether an OCI runtime can id-map mounts. containerd 1.7 never asks, and runc 1.1 skips the
//! mappings without a word.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use tokio::process::Command;
use tokio::time::timeout;

use crate::sync::lock;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Remembers only a yes, so that an upgrade shows at once. Verification catches a downgrade.
#[derive(Debug, Default)]
pub(super) struct OciFeatures(Mutex<HashSet<PathBuf>>);

impl OciFeatures {
    /// Asks the `binary` that the runtime calls, wrapper or not. `None` if there is no answer.
    pub(super) async fn maps_mounts(&self, binary: &Path) -> Option<bool> {
        if lock(&self.0).contains(binary) {
            return Some(true);
        }
        let mut features = Command::new(binary);
        features.arg("features").stdin(Stdio::null());
        let output = timeout(TIMEOUT, features.kill_on_drop(true).output());
        let output = output.await.ok()?.ok()?;
        // The wrapper's own fault, which it will name when it is called in earnest.
        if output.stderr.starts_with(b"cri-shim: ") {
            return None;
        }
        // A runtime that lacks the command is older than the feature.
        let features: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let maps = features["linux"]["mountExtensions"]["idmap"]["enabled"] == true;
        if maps {
            lock(&self.0).insert(binary.to_owned());
        }
        Some(maps)
    }
}
