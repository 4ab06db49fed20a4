//! What stands behind a runtime handler's name.

use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandlerKind {
    /// runc or crun.
    Plain,
    /// NVIDIA's runtime: runc behind a program that injects devices itself.
    Nvidia,
    /// Kata, gVisor or anything else whose containers the host's kernel may not show.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handler {
    pub kind: HandlerKind,
    /// As the runtime's configuration names it, if that is shown.
    pub binary: Option<PathBuf>,
    pub wrapper: Option<Wrapper>,
    pub oci_runtime: Option<OciRuntime>,
}

/// The wrapper, as one handler is configured to call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapper {
    pub link: PathBuf,
    pub run_dir: PathBuf,
    pub oci_runtime: PathBuf,
}

impl Handler {
    pub fn without_binary(kind: HandlerKind) -> Self {
        Self {
            kind,
            binary: None,
            wrapper: None,
            oci_runtime: None,
        }
    }
}

/// runc and crun, where they differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OciRuntime {
    /// In a user namespace it binds the host's device nodes, with the host's owners and modes.
    Runc,
    /// It makes device nodes for a user namespace too, and they belong to the container's users.
    Crun,
}

impl OciRuntime {
    /// Versioned and per-architecture names count; crun-wasm and crun-vm are other runtimes.
    pub fn named(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let program = name.trim_end_matches(|c: char| c.is_ascii_digit() || "-.".contains(c));
        match program.split('.').next()? {
            "runc" => Some(Self::Runc),
            "crun" => Some(Self::Crun),
            _ => None,
        }
    }
}
