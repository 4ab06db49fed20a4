//! Follows a runtime handler's binary to the OCI runtime behind it.

use std::path::Path;

use cri_shim_agent::runtime::{Handler, HandlerKind, Wrapper};
use cri_shim_oci::oci_runtime_of;
use cri_shim_oci::wrapper::{self, Settings};

/// Judges a handler by its OCI runtime's binary, looking through the wrapper.
pub(super) fn of_binary(binary: &str) -> Handler {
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
    Handler {
        kind,
        binary: Some(binary.into()),
        oci_runtime: oci_runtime_of(wrapper.as_ref().map_or(binary.as_ref(), |w| &w.oci_runtime)),
        wrapper,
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
    } else if oci_runtime_of(binary).is_some() {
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

    use cri_shim_agent::runtime::Profile;
    use serde_json::{Value, json};

    use super::*;

    fn profile(runtime: &str, config: &Value) -> Profile {
        let version = cri_shim_proto::cri::VersionResponse {
            runtime_name: runtime.into(),
            ..Default::default()
        };
        Profile::new(
            &version,
            config,
            Default::default(),
            Default::default(),
            of_binary,
        )
    }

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
            let handler = of_binary(binary);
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
            of_binary(link.to_str().unwrap()),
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

    #[test]
    fn containerds_handlers_are_told_apart() {
        let config = json!({"containerd": {"defaultRuntimeName": "gpu", "runtimes": {
            "a": {"runtimeType": "io.containerd.runc.v2", "options": null},
            "gpu": {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": "/x/nvidia-container-runtime"}},
            "runc": {"runtimeType": "io.containerd.kata.v2"},
        }}});
        let profile = profile("containerd", &config);
        assert_eq!(
            ["a", "", "runc", "absent"].map(|name| profile.handler_kind(name)),
            [
                HandlerKind::Plain,
                HandlerKind::Nvidia,
                HandlerKind::Unknown,
                HandlerKind::Unknown
            ]
        );
        let plain = Vec::from_iter(profile.plain_handlers());
        assert_eq!(plain, [("a", Path::new("runc"))]);
        assert_eq!(profile.default_handler, "gpu");
    }

    #[test]
    fn a_recorded_cri_o_shows_its_wrapper() {
        let info = include_str!("../../../../cli/tests/fixtures/cri-o/crictl-info.json");
        let info: Value = serde_json::from_str(info).unwrap();
        let profile = profile("cri-o", &info["config"]);
        assert_eq!(profile.handler_kind(""), HandlerKind::Plain);
        assert!(profile.wrapper_run_dir("").is_some());
        assert_eq!(profile.cdi_spec_dirs.unwrap()[0], Path::new("/etc/cdi"));
    }
}
