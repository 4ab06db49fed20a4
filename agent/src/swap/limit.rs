//! A container's swap limit, and the facts that it was decided from. Its JSON form is stored.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The cgroup v2 file, and the `unified` key, that limits swap.
pub const SWAP_MAX: &str = "memory.swap.max";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Swap {
    pub bytes: u64,
    pub source: SwapSource,
    #[serde(default)]
    pub control: SwapControl,
    /// What it was decided from; a resize changes some of these.
    #[serde(default)]
    pub facts: SwapFacts,
    /// Why no limit is held: the node cannot, or the API server has yet to tell of the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_enforced: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SwapSource {
    /// The kubelet sent the value.
    #[serde(rename = "agent")]
    Kubelet,
    /// The pod is not Burstable, or is critical.
    QosClass,
    /// The LimitedSwap formula, from the request in the pod's manifest.
    ApiServer,
    /// The LimitedSwap formula, from the `cri-shim/memory-request` annotation.
    RequestAnnotation,
    /// `NoSwap`, or the pod's `cri-shim/swap-max`.
    Ceiling,
    /// No swap is granted under cgroup v1.
    CgroupV1,
}

/// How a node's kernel limits swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SwapControl {
    #[default]
    V2,
    /// Only as a sum with the memory limit.
    V1,
    Absent,
}

/// What is known of one container; sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SwapFacts {
    /// Whether its pod is Burstable and not critical.
    pub eligible: Option<bool>,
    pub memory_request: Option<u64>,
    pub request_from_api_server: bool,
    /// As in its cgroup, where it may be the pod's.
    pub memory_limit: Option<u64>,
    /// As in its manifest.
    pub own_memory_limit: Option<u64>,
    /// The swap that the kubelet asked for.
    pub sent: Option<u64>,
    /// The most that the node's and the pod's policy allow.
    pub ceiling: Option<u64>,
    pub override_agent: bool,
}

impl Swap {
    /// A number of bytes that stands for no limit.
    pub const UNLIMITED: u64 = u64::MAX;

    /// Whether the kernel is to hold it, whoever chose it.
    pub fn is_held(&self) -> bool {
        self.not_enforced.is_none()
    }

    /// Whether the shim itself chose it, as opposed to one that it verifies or reports.
    pub fn is_imposed(&self) -> bool {
        self.is_held() && self.source != SwapSource::Kubelet
    }

    /// Whether policy forbids any more, whoever chose the value.
    pub fn is_at_ceiling(&self) -> bool {
        self.facts.ceiling == Some(self.bytes)
    }

    /// The value of [`SWAP_MAX`].
    pub fn text(&self) -> String {
        match self.bytes {
            Self::UNLIMITED => "max".to_owned(),
            bytes => bytes.to_string(),
        }
    }
}

impl fmt::Display for Swap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.source {
            SwapSource::Kubelet => "from the kubelet",
            SwapSource::QosClass => "not Burstable, or critical",
            SwapSource::ApiServer => "from the pod's memory request",
            SwapSource::RequestAnnotation => "from cri-shim/memory-request",
            SwapSource::Ceiling => "from NoSwap or cri-shim/swap-max",
            SwapSource::CgroupV1 => "none is granted under cgroup v1",
        };
        match self.bytes {
            Self::UNLIMITED => write!(f, "swap unlimited ({source}")?,
            bytes => write!(f, "swap {bytes} bytes ({source}")?,
        }
        match &self.not_enforced {
            Some(reason) => write!(f, "; not enforced: {reason})"),
            None => write!(f, ")"),
        }
    }
}
