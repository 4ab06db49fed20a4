//! runc and crun, where they differ.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OciRuntime {
    /// In a user namespace it binds the host's device nodes, with the host's owners and modes.
    Runc,
    /// It makes device nodes for a user namespace too, and they belong to the container's users.
    Crun,
}

impl OciRuntime {
    /// By the name of the file that `binary` leads to, since `runc` may be a link to crun.
    pub fn of(binary: &Path) -> Option<Self> {
        let target = which::which(binary)
            .ok()
            .and_then(|path| path.canonicalize().ok());
        target
            .as_deref()
            .and_then(Self::named)
            .or_else(|| Self::named(binary))
    }

    /// Versioned and per-architecture names count; crun-wasm and crun-vm are other runtimes.
    fn named(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let program = name.trim_end_matches(|c: char| c.is_ascii_digit() || "-.".contains(c));
        match program.split('.').next()? {
            "runc" => Some(Self::Runc),
            "crun" => Some(Self::Crun),
            _ => None,
        }
    }
}
