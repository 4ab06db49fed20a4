//! What stands behind a runtime handler's name.

use std::path::{Path, PathBuf};

use cri_shim_oci::OciRuntime;
use cri_shim_oci::wrapper::{self, Settings};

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
pub(super) struct Handler {
    pub(super) kind: HandlerKind,
    /// As the runtime's configuration names it, if that is shown.
    pub(super) binary: Option<PathBuf>,
    pub(super) wrapper: Option<Wrapper>,
    pub(super) oci_runtime: Option<OciRuntime>,
}

/// The wrapper, as one handler is configured to call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Wrapper {
    pub(super) link: PathBuf,
    pub(super) run_dir: PathBuf,
    pub(super) oci_runtime: PathBuf,
}

impl Handler {
    pub(super) fn without_binary(kind: HandlerKind) -> Self {
        Self {
            kind,
            binary: None,
            wrapper: None,
            oci_runtime: None,
        }
    }

    /// Judges a handler by its OCI runtime's binary, looking through the wrapper.
    pub(super) fn of_binary(binary: &str) -> Self {
        let link = which::which(binary).unwrap_or_else(|_| binary.into());
        let target = link.canonicalize().unwrap_or_else(|_| link.clone());
        let is_wrapper = [file_name(&link), file_name(&target)].contains(&wrapper::NAME);
        let (kind, wrapper) = match is_wrapper.then(|| Settings::of_link(&link)) {
            None => (kind_of(&link), None),
            // The wrapper will name the fault; once it is repaired, no edit may be missing.
            Some(Err(_)) => (HandlerKind::Plain, None),
            Some(Ok(Settings { runtime, run_dir })) => {
                let wrapper = Wrapper {
                    link,
                    run_dir,
                    oci_runtime: runtime,
                };
                (kind_of(&wrapper.oci_runtime), Some(wrapper))
            }
        };
        Self {
            kind,
            binary: Some(binary.into()),
            oci_runtime: OciRuntime::of(
                wrapper.as_ref().map_or(binary.as_ref(), |w| &w.oci_runtime),
            ),
            wrapper,
        }
    }
}

fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

pub fn kind_of(binary: &Path) -> HandlerKind {
    let is_nvidias = |path: &Path| file_name(path).starts_with("nvidia");
    if is_nvidias(binary) {
        HandlerKind::Nvidia
    } else if OciRuntime::of(binary).is_some() {
        HandlerKind::Plain
    } else if binary
        .canonicalize()
        .is_ok_and(|target| is_nvidias(&target))
    {
        HandlerKind::Nvidia
    } else {
        HandlerKind::Unknown
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_binary_is_known_by_its_name() {
        for (binary, kind) in [
            ("/absent/runc", HandlerKind::Plain),
            ("/absent/runc.amd64", HandlerKind::Plain),
            ("/absent/crun-1.27", HandlerKind::Plain),
            ("/absent/nvidia-container-runtime.cdi", HandlerKind::Nvidia),
            ("/absent/crun-vm", HandlerKind::Unknown),
            ("/absent/runsc", HandlerKind::Unknown),
        ] {
            let handler = Handler::of_binary(binary);
            assert_eq!((handler.kind, handler.wrapper), (kind, None));
        }
    }

    #[test]
    fn the_wrapper_is_looked_through() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("runc");
        fs::write(dir.path().join(wrapper::NAME), "").unwrap();
        symlink(wrapper::NAME, &link).unwrap();
        fs::write(
            dir.path().join("runc.json"),
            r#"{"runtime": "runsc", "run_dir": "/r"}"#,
        )
        .unwrap();
        assert_eq!(
            Handler::of_binary(link.to_str().unwrap()),
            Handler {
                kind: HandlerKind::Unknown,
                binary: Some(link.clone()),
                oci_runtime: None,
                wrapper: Some(Wrapper {
                    link,
                    run_dir: "/r".into(),
                    oci_runtime: "runsc".into()
                })
            }
        );
    }
}
