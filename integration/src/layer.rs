//! A FUSE layer that a test starts by itself, without a shim or a pod.

pub mod stub;

use std::path::Path;

use serde_json::json;

/// The `layer.json` for a directory that `cri-shim serve-volume` is to serve.
pub fn spec(source: &Path, first_host_id: u32) -> String {
    let ids = json!([{"container": 0, "host": first_host_id, "count": 65536}]);
    let mapping = json!({"uids": ids, "gids": ids});
    json!({"version": 1, "sandbox_id": "", "source": source, "file": [0, 0], "mapping": mapping})
        .to_string()
}
