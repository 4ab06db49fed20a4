//! The part of the operator's configuration that decides what pods and containers get.

use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::cpu::CpuSet;
use crate::userns::host_paths::HostPaths;
use crate::userns::id_range::{IDS_PER_POD, IdRange};
use crate::userns::labels::{Coverage, Labelled};
use crate::userns::namespaces::matches_any;

#[derive(Clone, Debug)]
pub struct Policy {
    /// The mode of each feature whose own section sets none.
    pub mode: Mode,
    pub cdi_mode: Option<Mode>,
    pub userns: Userns,
    /// It is empty unless `[userns] namespace_labels` is on.
    pub labelled: Arc<Labelled>,
    pub swap: Swap,
    pub cpu: Cpu,
    /// Whether the operator has let isolated pods into the node's network.
    pub allows_host_network: bool,
    /// Whether pods' manifests are read from the API server.
    pub reads_manifests: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Userns,
    Cdi,
    Swap,
    Cpu,
}

impl Feature {
    pub const ALL: [Self; 4] = [Self::Userns, Self::Cdi, Self::Swap, Self::Cpu];

    /// The name of its section, and its label in the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Userns => "userns",
            Self::Cdi => "cdi",
            Self::Swap => "swap",
            Self::Cpu => "cpu",
        }
    }
}

impl Policy {
    pub fn mode_of(&self, feature: Feature) -> Mode {
        let own = match feature {
            Feature::Userns => self.userns.mode,
            Feature::Cdi => self.cdi_mode,
            Feature::Swap => self.swap.mode,
            Feature::Cpu => self.cpu.mode,
        };
        own.unwrap_or(self.mode)
    }

    pub fn enforces(&self, feature: Feature) -> bool {
        self.mode_of(feature) == Mode::Enforce
    }

    pub fn features_in(&self, mode: Mode) -> impl Iterator<Item = Feature> {
        let all = Feature::ALL.into_iter();
        all.filter(move |&feature| self.mode_of(feature) == mode)
    }

    pub fn has_any_in(&self, mode: Mode) -> bool {
        let is_labelled_so = |namespace: &String| {
            let coverage = self.coverage(namespace);
            coverage.is_some() && coverage == Coverage::of_mode(mode)
        };
        self.features_in(mode).next().is_some() || self.labelled.keys().any(is_labelled_so)
    }

    /// How the isolation policy covers a Kubernetes namespace: by its label or by a pattern,
    /// whichever is stricter.
    pub fn coverage(&self, namespace: &str) -> Option<Coverage> {
        let by_mode = Coverage::of_mode(self.mode_of(Feature::Userns))?;
        if self.userns.exempts(namespace) {
            return None;
        }
        let by_pattern = self.userns.names(namespace).then_some(by_mode);
        by_pattern.max(self.labelled.get(namespace).copied())
    }

    /// Whether a label that is not known yet could make the policy for this namespace stricter.
    pub fn depends_on_label_of(&self, namespace: &str) -> bool {
        let is_enforced_by_pattern = self.enforces(Feature::Userns) && self.userns.names(namespace);
        self.reads_labels() && !self.userns.exempts(namespace) && !is_enforced_by_pattern
    }

    pub fn reads_labels(&self) -> bool {
        self.userns.namespace_labels && self.mode_of(Feature::Userns) != Mode::Off
    }

    /// The policy for the pods of one namespace, whose label may enforce what is else only audited.
    #[must_use]
    pub fn for_namespace(mut self, namespace: &str) -> Self {
        if self.coverage(namespace) == Some(Coverage::Enforce) {
            self.userns.mode = Some(Mode::Enforce);
        }
        let own = self.labelled.get_key_value(namespace);
        let own = own.map(|(name, coverage)| (name.clone(), *coverage));
        self.labelled = Arc::new(Labelled::from_iter(own));
        self
    }

    pub fn is_off(&self) -> bool {
        !self.has_any_in(Mode::Enforce) && !self.has_any_in(Mode::Audit)
    }

    /// The same policy with all that is audited enforced.
    #[must_use]
    pub fn as_enforced(&self) -> Self {
        let enforced = |feature| match self.mode_of(feature) {
            Mode::Audit => Some(Mode::Enforce),
            mode => Some(mode),
        };
        let mut policy = self.clone();
        policy.userns.mode = enforced(Feature::Userns);
        for coverage in Arc::make_mut(&mut policy.labelled).values_mut() {
            *coverage = Coverage::Enforce;
        }
        policy.cdi_mode = enforced(Feature::Cdi);
        policy.swap.mode = enforced(Feature::Swap);
        policy.cpu.mode = enforced(Feature::Cpu);
        policy
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Enforce,
    /// Log what `Enforce` would do, and change nothing.
    Audit,
    Off,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Off => "off",
        }
    }
}

/// The section `[userns]`: whose pods are isolated, with which ids, and on which paths they are root.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Userns {
    pub mode: Option<Mode>,
    #[serde(deserialize_with = "pool_unless_empty")]
    pub pool: Option<IdRange>,
    pub ids_per_pod: u32,
    pub auto_namespaces: Vec<String>,
    pub exempt_namespaces: Vec<String>,
    pub namespace_labels: bool,
    pub host_paths: HostPaths,
    /// Their containers may be privileged in the pod. The policy covers them too.
    pub privileged_namespaces: Vec<String>,
    pub privileged_ids_per_pod: u32,
}

/// It reaches the subordinate ids of rootless tools and of Docker's `dockremap`.
const PRIVILEGED_IDS_PER_POD: u32 = 4 * IDS_PER_POD;

impl Default for Userns {
    fn default() -> Self {
        Self {
            mode: None,
            pool: None,
            ids_per_pod: IDS_PER_POD,
            auto_namespaces: Vec::new(),
            exempt_namespaces: Vec::new(),
            namespace_labels: false,
            host_paths: HostPaths::default(),
            privileged_namespaces: Vec::new(),
            privileged_ids_per_pod: PRIVILEGED_IDS_PER_POD,
        }
    }
}

fn pool_unless_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<IdRange>, D::Error> {
    let text = String::deserialize(input)?;
    let pool = (!text.trim().is_empty()).then(|| text.parse());
    pool.transpose().map_err(D::Error::custom)
}

impl Userns {
    /// Neither a pattern nor a label covers such a Kubernetes namespace.
    pub fn exempts(&self, namespace: &str) -> bool {
        matches_any(&self.exempt_namespaces, namespace)
    }

    /// Whether a pattern covers a Kubernetes namespace that is not exempt.
    fn names(&self, namespace: &str) -> bool {
        matches_any(&self.auto_namespaces, namespace) || self.allows_privileged(namespace)
    }

    /// Only the patterns grant this, and never a label or an annotation.
    pub fn allows_privileged(&self, namespace: &str) -> bool {
        matches_any(&self.privileged_namespaces, namespace) && !self.exempts(namespace)
    }

    pub fn has_patterns(&self) -> bool {
        !self.auto_namespaces.is_empty() || !self.privileged_namespaces.is_empty()
    }

    pub fn may_cover_any(&self) -> bool {
        self.namespace_labels || self.has_patterns()
    }

    /// The size of a new range in this Kubernetes namespace.
    pub fn ids_for(&self, namespace: &str) -> u32 {
        if self.allows_privileged(namespace) {
            self.most_ids_per_pod()
        } else {
            self.ids_per_pod
        }
    }

    pub fn most_ids_per_pod(&self) -> u32 {
        if self.privileged_namespaces.is_empty() {
            self.ids_per_pod
        } else {
            self.ids_per_pod.max(self.privileged_ids_per_pod)
        }
    }

    /// How many ids a pool needs so that it has room for so many pods, whatever their namespaces.
    pub fn ids_for_pods(&self, pods: u32) -> u64 {
        let largest = u64::from(self.most_ids_per_pod());
        // Ranges of two sizes can leave a gap beside each pod that is just too small for the next.
        let gap = if largest == u64::from(self.ids_per_pod) {
            0
        } else {
            largest.saturating_sub(IDS_PER_POD.into())
        };
        u64::from(pods).saturating_mul(largest + gap)
    }

    pub fn is_set(&self) -> bool {
        self.pool.is_some() || self.may_cover_any()
    }

    /// How many pods of the usual size the pool has room for.
    pub fn capacity(&self) -> Option<u32> {
        Some(self.pool?.capacity(self.ids_per_pod))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Swap {
    pub mode: Option<Mode>,
    pub behavior: SwapBehavior,
    pub override_agent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum SwapBehavior {
    #[default]
    LimitedSwap,
    NoSwap,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    pub mode: Option<Mode>,
    pub policy: CpuPolicy,
    pub reserved: CpuSet,
    pub full_pcpus_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuPolicy {
    #[default]
    None,
    Static,
}
