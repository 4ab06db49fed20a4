//! Which OCI runtime a binary is.

use std::path::Path;

use cri_shim_agent::runtime::OciRuntime;

/// By the name of the file that `binary` leads to, since `runc` may be a link to crun.
pub fn oci_runtime_of(binary: &Path) -> Option<OciRuntime> {
    let target = which::which(binary)
        .ok()
        .and_then(|path| path.canonicalize().ok());
    target
        .as_deref()
        .and_then(OciRuntime::named)
        .or_else(|| OciRuntime::named(binary))
}
