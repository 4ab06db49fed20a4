//! How much swap a container gets.

pub(crate) mod container;
mod limit;
mod sent;

pub use self::limit::{SWAP_MAX, Swap, SwapControl, SwapFacts, SwapSource};
pub use self::sent::Sent;

pub const MEMORY_REQUEST_ANNOTATION: &str = "cri-shim/memory-request";
pub const SWAP_MAX_ANNOTATION: &str = "cri-shim/swap-max";

/// The node's capacity, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub memory: u64,
    pub swap: u64,
}

/// Too little is known to set or verify a limit.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum Unknown {
    #[error("its QoS class is unknown; set [pods] kubeconfig, or send a kubepods cgroup_parent")]
    Qos,
    #[error(
        "its memory request is unknown; set [pods] kubeconfig, or send cri-shim/memory-request"
    )]
    Request,
}

pub fn decide(facts: SwapFacts, control: SwapControl, node: Capacity) -> Result<Swap, Unknown> {
    let ours = match (facts.eligible, facts.memory_request) {
        (None, _) => Err(Unknown::Qos),
        (Some(false), _) => Ok((0, SwapSource::QosClass)),
        (Some(true), None) => Err(Unknown::Request),
        (Some(true), Some(request)) => {
            let source = if facts.request_from_api_server {
                SwapSource::ApiServer
            } else {
                SwapSource::RequestAnnotation
            };
            Ok((limited_swap(request, facts.own_memory_limit, node), source))
        }
    };
    let overrides = facts.override_agent && facts.memory_request.is_some() && ours.is_ok();
    let due = match facts.sent {
        Some(sent) if !overrides => Ok((sent, SwapSource::Kubelet)),
        _ => ours,
    };
    let lowered = match (due, facts.ceiling) {
        (Ok((bytes, _)), Some(ceiling)) if ceiling < bytes => (ceiling, SwapSource::Ceiling),
        // Runtimes give a container with a memory limit no swap, and a ceiling must not grant any.
        (Err(_), Some(_)) if facts.memory_limit.is_some() => (0, SwapSource::Ceiling),
        (Err(_), Some(ceiling)) => (ceiling, SwapSource::Ceiling),
        (due, _) => due?,
    };
    let (bytes, source) = match (control, lowered) {
        (SwapControl::V1, (1.., source)) if source != SwapSource::Kubelet => {
            (0, SwapSource::CgroupV1)
        }
        _ => lowered,
    };
    let obstacle = match control {
        SwapControl::Absent => Some("the kernel does not account for swap"),
        SwapControl::V1 if facts.memory_limit.is_none() => {
            Some("cgroup v1 limits swap only together with memory")
        }
        _ => None,
    };
    Ok(Swap {
        bytes,
        source,
        control,
        facts,
        not_enforced: obstacle.map(str::to_owned),
    })
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "the kubelet divides first, in floating point, and truncates; so must we, to agree"
)]
fn limited_swap(request: u64, limit: Option<u64>, node: Capacity) -> u64 {
    if Some(request) == limit || request > node.memory {
        return 0;
    }
    (request as f64 / node.memory as f64 * node.swap as f64) as u64
}

#[cfg(test)]
mod tests {
    use SwapSource::*;

    use super::*;

    const MI: u64 = 1 << 20;
    const NODE: Capacity = Capacity {
        memory: 4_016_008 * 1024,
        swap: 1_048_572 * 1024,
    };
    /// What the kernel, which counts pages, showed under kubelet 1.34 on such a node for 256 MiB.
    const KUBELETS: u64 = 70_086_656;

    fn burstable(request: Option<u64>) -> SwapFacts {
        SwapFacts {
            eligible: Some(true),
            memory_request: request,
            memory_limit: Some(512 * MI),
            own_memory_limit: Some(512 * MI),
            ..SwapFacts::default()
        }
    }

    fn in_pages(facts: SwapFacts, control: SwapControl) -> (u64, SwapSource) {
        let swap = decide(facts, control, NODE).unwrap();
        (swap.bytes / 4096 * 4096, swap.source)
    }

    #[test]
    fn nothing_is_guessed() {
        let decide = |facts| decide(facts, SwapControl::V2, NODE);
        assert_eq!(decide(burstable(None)), Err(Unknown::Request));
        let mut facts = burstable(Some(MI));
        facts.eligible = None;
        assert_eq!(decide(facts), Err(Unknown::Qos));
    }

    #[test]
    fn the_kubelets_value_stands_and_a_ceiling_only_lowers() {
        for (sent, memory_limit, ceiling, expected) in [
            (Some(MI), Some(MI), None, (MI, Kubelet)),
            (Some(MI), Some(MI), Some(2 * MI), (MI, Kubelet)),
            (Some(Swap::UNLIMITED), Some(MI), Some(MI), (MI, Ceiling)),
            (None, Some(MI), Some(MI), (0, Ceiling)),
            (None, None, Some(MI), (MI, Ceiling)),
        ] {
            let facts = SwapFacts {
                sent,
                memory_limit,
                ceiling,
                ..burstable(None)
            };
            assert_eq!(in_pages(facts, SwapControl::V2), expected, "{facts:?}");
        }
    }

    #[test]
    fn the_kubelet_is_overridden_only_on_request_and_with_a_known_request() {
        for (override_agent, request, expected) in [
            (false, Some(256 * MI), (0, Kubelet)),
            (true, None, (0, Kubelet)),
            (true, Some(256 * MI), (KUBELETS, RequestAnnotation)),
        ] {
            let facts = SwapFacts {
                sent: Some(0),
                override_agent,
                ..burstable(request)
            };
            assert_eq!(in_pages(facts, SwapControl::V2), expected, "{facts:?}");
        }
    }

    #[test]
    fn v1_grants_nothing_and_what_the_kernel_cannot_hold_says_so() {
        let mut facts = burstable(Some(256 * MI));
        assert_eq!(in_pages(facts, SwapControl::V1), (0, CgroupV1));
        let is_held = |facts, control| decide(facts, control, NODE).unwrap().not_enforced.is_none();
        assert!(is_held(facts, SwapControl::V1) && !is_held(facts, SwapControl::Absent));
        facts.memory_limit = None;
        assert!(is_held(facts, SwapControl::V2) && !is_held(facts, SwapControl::V1));
    }

    #[test]
    fn limits_never_sum_to_more_than_the_nodes_swap() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            // Up to 16 TiB, in the KiB that the kernel reports.
            let [memory, swap] = [(); 2].map(|()| {
                let bits = rng.u32(1..=34);
                rng.u64(1..1 << bits) << 10
            });
            let node = Capacity { memory, swap };
            let mut left = memory;
            let mut sum = 0;
            while left > 0 {
                let request = rng.u64(1..=left);
                left -= request;
                sum += limited_swap(request, None, node);
            }
            assert!(sum <= swap, "{sum} on {node:?}");
        }
    }
}
