//! The configuration file's keys and their defaults.

mod endpoint;
mod file;
mod hosting;
mod lapse;
mod last_good;
mod live;
mod sockets;
mod userns;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use cri_shim_agent::policy::{Cpu, CpuPolicy, Mode, Policy, Swap, SwapBehavior, Userns};
use cri_shim_agent::runtime::RuntimeOverrides;
use cri_shim_agent::userns::labels::Labelled;
use cri_shim_oci::DEFAULT_RUN_DIR;
use serde::Deserialize;

pub use self::endpoint::Endpoint;
pub(crate) use self::file::Loaded;
pub use self::file::{ConfigFile, parse};
pub use self::lapse::{omit_unused_recent_keys, state_every_policy_key};
pub use self::last_good::NOT_ENFORCED_MARK;
pub use self::live::{LiveConfig, RESTART_KEYS};
pub use self::sockets::SocketFlags;
pub use self::userns::IsolationPolicy;

pub const DEFAULT_FILE: &str = "/etc/cri-shim/config.toml";
pub const DEFAULT_SOCKET: &str = "/run/cri-shim/cri-shim.sock";
/// The commented file of the defaults.
pub const PACKAGED: &str = include_str!("../../packaging/config.toml");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Endpoint,
    pub runtime_endpoint: Option<Endpoint>,
    pub image_endpoint: Option<Endpoint>,
    pub state_dir: PathBuf,
    pub run_dir: PathBuf,
    pub mode: Mode,
    pub drain_seconds: u16,
    pub metrics_address: Option<SocketAddr>,
    pub runtime: RuntimeOverrides,
    pub cdi: Cdi,
    pub hosting: hosting::Hosting,
    pub userns: Userns,
    pub pods: Pods,
    pub swap: Swap,
    pub cpu: Cpu,
    pub pulls: Pulls,
    /// It comes from the API server, and not from the file.
    #[serde(skip)]
    pub labelled: Arc<Labelled>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Endpoint::at(DEFAULT_SOCKET),
            runtime_endpoint: None,
            image_endpoint: None,
            state_dir: "/var/lib/cri-shim".into(),
            run_dir: DEFAULT_RUN_DIR.into(),
            mode: Mode::Enforce,
            drain_seconds: 10,
            metrics_address: None,
            runtime: RuntimeOverrides::default(),
            cdi: Cdi::default(),
            hosting: hosting::Hosting::default(),
            userns: Userns::default(),
            pods: Pods::default(),
            swap: Swap::default(),
            cpu: Cpu::default(),
            pulls: Pulls::default(),
            labelled: Arc::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cdi {
    pub mode: Option<Mode>,
    pub spec_dirs: Vec<PathBuf>,
}

impl Default for Cdi {
    fn default() -> Self {
        Self {
            mode: None,
            spec_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pods {
    pub kubeconfig: Option<PathBuf>,
    node_name: Option<String>,
    pub conditions: bool,
}

impl Pods {
    /// By default the kubelet's own: the host's name in lower case.
    pub(crate) fn node_name(&self) -> String {
        let host = || {
            Some(
                nix::sys::utsname::uname()
                    .ok()?
                    .nodename()
                    .to_str()?
                    .to_lowercase(),
            )
        };
        self.node_name.clone().or_else(host).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pulls {
    pub mode: Option<Mode>,
    pub(crate) backoff: bool,
}

/// A value that the types admit but the shim would not carry out.
struct Fault {
    key: &'static str,
    message: String,
}

impl Config {
    /// A feature's mode, given what its own section sets.
    pub fn mode_of(&self, section: Option<Mode>) -> Mode {
        section.unwrap_or(self.mode)
    }

    /// The keys that decide what pods and containers get.
    pub fn policy(&self) -> Policy {
        Policy {
            mode: self.mode,
            cdi_mode: self.cdi.mode,
            userns: self.userns.clone(),
            labelled: Arc::clone(&self.labelled),
            swap: self.swap.clone(),
            cpu: self.cpu.clone(),
            allows_host_network: self.runtime.user_namespaces_host_network == Some(true),
            reads_manifests: self.pods.kubeconfig.is_some(),
        }
    }

    pub(crate) fn assigns_cpus(&self) -> bool {
        self.cpu.policy == CpuPolicy::Static && self.mode_of(self.cpu.mode) == Mode::Enforce
    }

    /// Whether a kubelet that went round the shim would run pods as host root against the policy.
    pub fn enforces_isolation(&self) -> bool {
        match self.mode_of(self.userns.mode) {
            Mode::Enforce => self.userns.may_cover_any(),
            // A namespace may get the label at any moment.
            Mode::Audit => self.userns.namespace_labels,
            Mode::Off => false,
        }
    }

    fn check(&self) -> Result<(), Fault> {
        let fault = |key, message| Err(Fault { key, message });
        for (key, path) in [
            ("state_dir", Some(&self.state_dir)),
            ("run_dir", Some(&self.run_dir)),
            ("kubeconfig", self.pods.kubeconfig.as_ref()),
        ] {
            if let Some(path) = path.filter(|path| !path.is_absolute()) {
                return fault(key, format!("{path:?} must be an absolute path"));
            }
        }
        for (key, is_on) in [
            ("namespace_labels", self.userns.namespace_labels),
            ("conditions", self.pods.conditions),
        ] {
            if is_on && self.pods.kubeconfig.is_none() {
                return fault(key, "it needs the API server; set [pods] kubeconfig".into());
            }
        }
        // It goes into a field selector.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        if let Some(name) = &self.pods.node_name
            && (name.is_empty() || !name.chars().all(is_plain))
        {
            return fault("node_name", format!("{name:?} is not a node's name"));
        }
        for (key, endpoint) in [
            ("runtime_endpoint", &self.runtime_endpoint),
            ("image_endpoint", &self.image_endpoint),
        ] {
            if endpoint.as_ref() == Some(&self.listen) {
                let own = &self.listen;
                return fault(
                    key,
                    format!("{own} is cri-shim's own socket; name the runtime's"),
                );
            }
        }
        userns::check(&self.userns)?;
        self.hosting.check()
    }
}
