//! The common provisioners of hostPath PersistentVolumes, and what a directory's name tells of the
//! namespace that it was made for.

/// Each makes one directory for each volume, directly below its own.
pub(super) const PROVISIONERS: [(&str, Naming); 4] = [
    ("/opt/local-path-provisioner", Naming::LocalPath),
    ("/var/local-path-provisioner", Naming::LocalPath),
    ("/var/lib/rancher/k3s/storage", Naming::LocalPath),
    (
        "/var/snap/microk8s/common/default-storage",
        Naming::MicroK8s,
    ),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Naming {
    /// `<volume>_<namespace>_<claim>`, none of which can hold an underscore. Early releases used the
    /// volume's name alone.
    LocalPath,
    /// `<namespace>-<claim>-pvc-<UID>`, where both the namespace and the claim can hold dashes.
    MicroK8s,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    ThisNamespace,
    Another,
    /// The name fits this namespace, and others too.
    Unclear,
}

impl Naming {
    pub(super) fn owner(self, directory: &str, namespace: &str) -> Owner {
        match self {
            Self::LocalPath => match Vec::from_iter(directory.split('_'))[..] {
                [_, named, _] if named == namespace => Owner::ThisNamespace,
                [_, _, _] => Owner::Another,
                _ => Owner::Unclear,
            },
            Self::MicroK8s => {
                let Some((names, _uid)) = directory.rsplit_once("-pvc-") else {
                    return Owner::Unclear;
                };
                if !names.starts_with(&format!("{namespace}-")) {
                    Owner::Another
                } else if names.matches('-').count() == 1 {
                    Owner::ThisNamespace
                } else {
                    Owner::Unclear
                }
            }
        }
    }
}
