//! What a runtime does by itself, from its version and its configuration.
//!
//! No CRI field says whether CDI or a user namespace will be honoured or silently dropped.

mod handler;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cri_shim_cdi::SpecVersion;
use cri_shim_proto::cri::{RuntimeFeatures, VersionResponse};
use serde::Deserialize;
use serde_json::Value;

pub use self::handler::{Handler, HandlerKind, OciRuntime, Wrapper};
use crate::Labels;

/// With this annotation a pod picks containerd's handler `untrusted` without naming it.
const UNTRUSTED: &str = "io.kubernetes.cri.untrusted-workload";

/// The major, minor and patch numbers of a version.
pub type Release = [u32; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Containerd,
    CriO,
    Other,
}

/// What the runtime does by itself, where detection gets it wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeOverrides {
    pub cdi: Option<bool>,
    pub user_namespaces: Option<bool>,
    pub id_mapped_mounts: Option<bool>,
    pub user_namespaces_host_network: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub family: Family,
    pub release: Release,
    /// For messages: "containerd 1.7.24".
    pub name: String,
    /// The newest CDI spec that it surely reads; `None` if it ignores CDI requests.
    pub newest_cdi_spec: Option<SpecVersion>,
    pub user_namespaces: bool,
    /// Whether a pod in a user namespace can be in the node's network.
    pub user_namespaces_host_network: bool,
    pub id_mapped_mounts: bool,
    /// Whether it knows a mount's `recursive_read_only`. It then honours that or fails the create.
    pub recursive_read_only: bool,
    /// Whether, in a user namespace, the files of an image's `VOLUME` come to belong to nobody.
    pub misowns_image_volumes: bool,
    /// Whether it may id-map a volume that is an image. Verification tells if it has.
    pub maps_image_mounts: bool,
    /// Whether it lets all users ping, but for those of a pod in a user namespace.
    pub allows_ping: bool,
    /// Whether its containers have `CAP_MKNOD` unless they drop it.
    pub gives_mknod: bool,
    /// Whether, in a user namespace, it has every CDI mount id-mapped. Otherwise it has none mapped.
    pub maps_cdi_mounts: bool,
    /// Where containerd keeps the files that it binds into every container.
    pub root_dir: PathBuf,
    /// Where it reads CDI specs, if it says.
    pub cdi_spec_dirs: Option<Vec<PathBuf>>,
    /// Where it reads its CNI configuration, if it says.
    pub cni_conf_dir: Option<PathBuf>,
    pub default_handler: String,
    /// By name; `""` is the default one.
    handlers: BTreeMap<String, Handler>,
}

impl Profile {
    /// `config` is the `config` document of a verbose `Status`. `handler_of` tells what stands behind
    /// a binary that it names.
    pub fn new(
        version: &VersionResponse,
        config: &Value,
        features: RuntimeFeatures,
        overrides: RuntimeOverrides,
        handler_of: impl Fn(&str) -> Handler,
    ) -> Self {
        let family = match version.runtime_name.as_str() {
            "containerd" => Family::Containerd,
            "cri-o" => Family::CriO,
            _ => Family::Other,
        };
        let release = release(&version.runtime_version);
        let (cdi, user_namespaces, id_mapped_mounts) = match family {
            Family::Containerd => {
                let enabled = config["enableCDI"]
                    .as_bool()
                    .unwrap_or(release >= [2, 0, 0]);
                (
                    enabled && release >= [1, 7, 2],
                    release >= [1, 7, 0],
                    release >= [2, 0, 0],
                )
            }
            Family::CriO => (
                release >= [1, 28, 0],
                release >= [1, 25, 0],
                release >= [1, 27, 0],
            ),
            // Its devices are left to it, but no pod's isolation rests on a guess.
            Family::Other => (true, false, false),
        };
        let cdi_spec_dirs = match family {
            Family::CriO => &config["crio"]["CDISpecDirs"],
            _ => &config["cdiSpecDirs"],
        };
        let (handlers, default_handler) = handlers(config, handler_of);
        Self {
            family,
            release,
            name: match version.runtime_name.as_str() {
                "" => "this runtime".to_owned(),
                name => format!("{name} {}", version.runtime_version),
            },
            newest_cdi_spec: overrides
                .cdi
                .unwrap_or(cdi)
                .then(|| newest_cdi_spec(family, release)),
            user_namespaces: overrides.user_namespaces.unwrap_or(user_namespaces),
            id_mapped_mounts: overrides.id_mapped_mounts.unwrap_or(id_mapped_mounts),
            user_namespaces_host_network: overrides.user_namespaces_host_network.unwrap_or(
                features.user_namespaces_host_network
                    || family == Family::Containerd && release >= [2, 3, 0],
            ),
            recursive_read_only: family == Family::Containerd && release >= [2, 0, 0]
                || family == Family::CriO && release >= [1, 30, 0],
            misowns_image_volumes: family == Family::Containerd
                && matches!(release, [2, 0, ..=6] | [2, 1, ..=4])
                && config["ignoreImageDefinedVolumes"] != true,
            maps_image_mounts: family == Family::Containerd && release >= [2, 2, 0],
            allows_ping: config["enableUnprivilegedICMP"] == true,
            gives_mknod: match config["crio"]["DefaultCapabilities"].as_array() {
                Some(names) => names
                    .iter()
                    .any(|name| name == "MKNOD" || name == "CAP_MKNOD"),
                None => family == Family::Containerd,
            },
            maps_cdi_mounts: family == Family::Containerd && release >= [2, 4, 0],
            root_dir: config["containerdRootDir"]
                .as_str()
                .unwrap_or("/var/lib")
                .into(),
            cdi_spec_dirs: Vec::deserialize(cdi_spec_dirs).ok(),
            cni_conf_dir: text(&config["cni"]["confDir"]).map(Into::into),
            default_handler: default_handler.to_owned(),
            handlers,
        }
    }

    /// What its version alone tells.
    pub fn of_version(version: &VersionResponse, overrides: RuntimeOverrides) -> Self {
        let unknown = |_: &str| Handler::without_binary(HandlerKind::Unknown);
        Self::new(
            version,
            &Value::Null,
            RuntimeFeatures::default(),
            overrides,
            unknown,
        )
    }

    /// The handler of a pod that has these annotations and is run with the one `named`.
    pub fn handler_for(&self, named: &str, annotations: &Labels) -> String {
        let is_untrusted = annotations
            .get(UNTRUSTED)
            .is_some_and(|value| value == "true");
        match self.family {
            Family::Containerd if is_untrusted => "untrusted".into(),
            _ => named.into(),
        }
    }

    pub fn handler_kind(&self, handler: &str) -> HandlerKind {
        self.handlers
            .get(handler)
            .map_or(HandlerKind::Unknown, |handler| handler.kind)
    }

    /// `None` unless it is known to be runc or crun.
    pub fn oci_runtime(&self, handler: &str) -> Option<OciRuntime> {
        self.handlers.get(handler)?.oci_runtime
    }

    /// Where the handler's wrapper looks for plans, if it is configured with one.
    pub fn wrapper_run_dir(&self, handler: &str) -> Option<&Path> {
        Some(&self.handlers.get(handler)?.wrapper.as_ref()?.run_dir)
    }

    pub fn handler_names(&self) -> impl Iterator<Item = &str> {
        self.handlers.keys().map(String::as_str)
    }

    /// The named handlers that call runc or crun, each with its binary as it is configured.
    pub fn plain_handlers(&self) -> impl Iterator<Item = (&str, &Path)> {
        let is_plain = |(name, handler): &(&String, &Handler)| {
            !name.is_empty() && handler.kind == HandlerKind::Plain
        };
        let plain = self.handlers.iter().filter(is_plain);
        plain.filter_map(|(name, handler)| Some((name.as_str(), handler.binary.as_deref()?)))
    }

    /// The wrapper that the handler is configured with.
    pub fn wrapper(&self, handler: &str) -> Option<&Wrapper> {
        self.handlers.get(handler)?.wrapper.as_ref()
    }
}

/// The leading numbers of a version such as `v1.7.24`, `1.6.20~ds1` or `v2.0.5-k3s1`.
pub fn release(version: &str) -> Release {
    let mut numbers = version
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit());
    [(); 3].map(|()| numbers.next().and_then(|n| n.parse().ok()).unwrap_or(0))
}

fn newest_cdi_spec(family: Family, release: Release) -> SpecVersion {
    let (major, minor) = match (family, release) {
        (Family::Containerd, [1, 7, (34..)] | [2, 0, ..=10] | [2, 1, ..=8]) => (0, 8),
        (Family::Containerd, [..=1, ..]) => (0, 5),
        (Family::Containerd, [2, ..=1, _] | [2, 2, ..=6]) => (1, 0),
        (Family::CriO, [1, ..=30, _]) => (0, 6),
        (Family::CriO, [1, ..=32, _]) => (0, 8),
        (Family::CriO, [1, ..=34, _]) => (1, 0),
        _ => (1, 1),
    };
    SpecVersion::new(major, minor, 0)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// The handlers, and the default one's name.
fn handlers(
    config: &Value,
    handler_of: impl Fn(&str) -> Handler,
) -> (BTreeMap<String, Handler>, &str) {
    let containerd = &config["containerd"];
    let cri_o = &config["crio"];
    let mut handlers = BTreeMap::new();
    let mut add = |name: &str, binary: Option<&str>| {
        let unknown = Handler::without_binary(HandlerKind::Unknown);
        handlers.insert(name.to_owned(), binary.map_or(unknown, &handler_of));
    };
    let default = if let Some(entries) = containerd["runtimes"].as_object() {
        for (name, entry) in entries {
            let is_runc = text(&entry["runtimeType"]).is_some_and(|kind| {
                kind.starts_with("io.containerd.runc.") || kind == "io.containerd.runtime.v1.linux"
            });
            let binary = text(&entry["options"]["BinaryName"]).unwrap_or("runc");
            add(name, is_runc.then_some(binary));
        }
        text(&containerd["defaultRuntimeName"])
    } else if let Some(entries) = cri_o["Runtimes"].as_object() {
        for (name, entry) in entries {
            let binary = text(&entry["RuntimePath"]).unwrap_or(name);
            add(name, (entry["RuntimeType"] != "vm").then_some(binary));
        }
        text(&cri_o["DefaultRuntime"])
    } else {
        // CRI-O before 1.33 does not show its handlers; the usual names mean the usual things.
        let plain = |name: &str| (name.into(), Handler::without_binary(HandlerKind::Plain));
        handlers.extend(["runc", "crun"].map(plain));
        None
    };
    let default = default.unwrap_or("runc");
    if let Some(handler) = handlers.get(default).cloned() {
        handlers.insert(String::new(), handler);
    }
    (handlers, default)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn profile(name: &str, version: &str, config: &Value) -> Profile {
        let version = VersionResponse {
            runtime_name: name.into(),
            runtime_version: version.into(),
        };
        Profile::new(
            &version,
            config,
            RuntimeFeatures::default(),
            RuntimeOverrides::default(),
            |_| Handler::without_binary(HandlerKind::Plain),
        )
    }

    #[test]
    fn abilities_follow_version_and_configuration() {
        for (name, version, enable_cdi, expected) in [
            ("containerd", "1.6.20~ds1", None, (None, false, false)),
            ("containerd", "v1.7.1", Some(true), (None, true, false)),
            ("containerd", "1.7.24", Some(false), (None, true, false)),
            (
                "containerd",
                "v1.7.24-k3s1",
                Some(true),
                (Some("0.5.0"), true, false),
            ),
            (
                "containerd",
                "2.1.9+ds1",
                Some(true),
                (Some("1.0.0"), true, true),
            ),
            ("containerd", "v2.3.0", None, (Some("1.1.0"), true, true)),
            ("containerd", "v2.3.0", Some(false), (None, true, true)),
            ("containerd", "", None, (None, false, false)),
            ("cri-o", "1.34.3", None, (Some("1.0.0"), true, true)),
            ("docker", "27.0.0", None, (Some("1.1.0"), false, false)),
        ] {
            let profile = profile(name, version, &json!({"enableCDI": enable_cdi}));
            let cdi = profile.newest_cdi_spec.map(|version| version.to_string());
            let found = (
                cdi.as_deref(),
                profile.user_namespaces,
                profile.id_mapped_mounts,
            );
            assert_eq!(found, expected, "{name} {version}");
        }
    }
}
