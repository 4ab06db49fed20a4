//! The `[hosting]` section, and the directories that it must leave to a kubelet.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Fault;

const KUBELET_ROOT: &str = "/var/lib/kubelet";
/// What gives away a kubelet with another root: a file in the directory, or beside it.
const KUBELET_FILES: [&str; 3] = [
    "kubelet_internal_checkpoint",
    "device-plugins/kubelet_internal_checkpoint",
    "cpu_manager_state",
];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hosting {
    pub device_plugin_dir: Option<PathBuf>,
    pub dra_registry_dir: Option<PathBuf>,
}

impl Hosting {
    pub(super) fn check(&self) -> Result<(), Fault> {
        for (key, dir) in [
            ("device_plugin_dir", &self.device_plugin_dir),
            ("dra_registry_dir", &self.dra_registry_dir),
        ] {
            let fault = match dir {
                Some(dir) if !dir.is_absolute() => "must be an absolute path",
                Some(dir) if is_kubelets(dir) => {
                    "is a kubelet's directory; a kubelet hosts plugins itself, so remove the key \
                     or name another directory"
                }
                Some(_) if self.dra_registry_dir == self.device_plugin_dir => {
                    "must differ from dra_registry_dir"
                }
                _ => continue,
            };
            let dir = dir.clone().unwrap_or_default();
            let message = format!("{dir:?} {fault}");
            return Err(Fault { key, message });
        }
        Ok(())
    }
}

fn is_kubelets(dir: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let root = real(KUBELET_ROOT.as_ref());
    dir.ancestors().any(|above| real(above) == root)
        || real(dir).starts_with(root)
        || (dir.ancestors().take(2)).any(|dir| KUBELET_FILES.iter().any(|f| dir.join(f).exists()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelets_directory_is_refused_wherever_it_is() {
        let verdict = |dir: &Path| {
            let hosting = Hosting {
                device_plugin_dir: Some(dir.to_owned()),
                dra_registry_dir: None,
            };
            hosting.check().map_err(|fault| fault.message)
        };
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(verdict(dir.path()), Ok(()));
        std::fs::write(dir.path().join(KUBELET_FILES[0]), "").unwrap();
        for dir in [dir.path(), &Path::new(KUBELET_ROOT).join("device-plugins")] {
            assert!(verdict(dir).unwrap_err().contains("a kubelet's directory"));
        }
        assert!(
            verdict("plugins".as_ref())
                .unwrap_err()
                .contains("absolute")
        );
    }
}
