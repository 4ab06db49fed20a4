//! Whether an OCI runtime can id-map mounts. containerd 1.7 never asks, and runc 1.1 skips the
//! mappings without a word.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use tokio::process::Command;
use tokio::time::timeout;

use crate::sync::lock;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Only a yes is remembered, so that an upgrade shows at once. Verification catches a downgrade.
static CAN_MAP: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// For when the runtime may have been replaced.
pub(super) fn forget() {
    lock(&CAN_MAP).clear();
}

/// Asks the `binary` that the runtime calls, wrapper or not. `None` if there is no answer.
pub async fn maps_mounts(binary: &Path) -> Option<bool> {
    if lock(&CAN_MAP).contains(binary) {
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
        lock(&CAN_MAP).insert(binary.to_owned());
    }
    Some(maps)
}
