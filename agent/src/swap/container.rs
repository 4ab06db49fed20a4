//! A container's swap limit, at its create and through its updates.

use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};

use super::{
    MEMORY_REQUEST_ANNOTATION, SWAP_MAX, SWAP_MAX_ANNOTATION, Sent, Swap, SwapFacts, SwapSource,
};
use crate::decide::{Update, Warning};
use crate::facts::{Decided, Facts};
use crate::plan::Plan;
use crate::pod::Pod;
use crate::pods::manifest::is_static;
use crate::policy::SwapBehavior;
use crate::qos::Qos;
use crate::quantity::parse_bytes;
use crate::{Labels, Refusal};

pub(crate) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    node: &Facts,
    plan: &mut Plan,
) -> Decided<()> {
    let (capacity, control) = node.memory()?;
    let pod_max = size_annotation(&pod.config.annotations, SWAP_MAX_ANNOTATION)?;
    let annotated = size_annotation(&container.annotations, MEMORY_REQUEST_ANNOTATION)?;
    let is_critical =
        is_static(&pod.config.annotations) || pod.manifest.as_ref().is_some_and(|m| m.critical);
    let mut facts = SwapFacts {
        eligible: if is_critical {
            Some(false)
        } else {
            pod.qos().map(|qos| qos == Qos::Burstable)
        },
        ceiling: match pod.policy.swap.behavior {
            SwapBehavior::NoSwap => Some(0),
            SwapBehavior::LimitedSwap => pod_max,
        },
        override_agent: pod.policy.swap.override_agent,
        ..SwapFacts::default()
    };
    let resources = container.resources().cloned().unwrap_or_default();
    let manifest = pod.manifest_of(container);
    facts.learn(sent(&resources, annotated), manifest, control)?;

    let is_asked = pod_max.or(annotated).is_some() || resources.unified.contains_key(SWAP_MAX);
    let not_enforced = |reason| format!("swap is not enforced: {reason}");
    match super::decide(facts, control, capacity) {
        // Where swap cannot be limited, only a container that asked about it needs a plan.
        Ok(Swap {
            not_enforced: Some(reason),
            ..
        }) if !is_asked => plan.unenforced.push(not_enforced(reason)),
        Ok(swap) => plan.swap = Some(swap),
        Err(_) if pod.policy.reads_manifests && manifest.is_none() => {
            plan.swap = Some(Swap {
                bytes: 0,
                source: SwapSource::ApiServer,
                control,
                facts,
                not_enforced: Some("the API server has yet to tell of its pod".into()),
            });
        }
        Err(unknown) => plan.unenforced.push(not_enforced(unknown.to_string())),
    }
    Ok(())
}

pub(crate) fn update(
    plan: &Plan,
    update: Update<'_>,
    node: &Facts,
) -> Decided<(Plan, Vec<Warning>)> {
    let mut plan = plan.clone();
    let mut warnings = Vec::new();
    let Some(swap) = &mut plan.swap else {
        return Ok((plan, warnings));
    };
    let (capacity, control) = node.memory()?;
    let annotated = size_annotation(update.annotations, MEMORY_REQUEST_ANNOTATION);
    let annotated = annotated.unwrap_or_else(|refusal| {
        warnings.push(Warning::KeepsMemoryRequest(refusal));
        None
    });
    let manifest = update
        .manifest
        .and_then(|pod| pod.container(&plan.container));
    let mut facts = swap.facts;
    facts.learn(sent(update.resources, annotated), manifest, control)?;
    if let Some(pod) = update.manifest {
        facts.eligible = Some(pod.qos == Qos::Burstable && !pod.critical);
    }
    // The limit changes only with the container's own facts, or a `swapon` would reach running
    // containers at some chance moment.
    if facts != swap.facts
        && let Ok(decided) = super::decide(facts, swap.control, capacity)
    {
        *swap = decided;
    }
    Ok((plan, warnings))
}

fn sent(resources: &LinuxContainerResources, memory_request: Option<u64>) -> Sent<'_> {
    Sent {
        memory_limit: resources.memory_limit(),
        memory_and_swap: resources.memory_swap_limit_in_bytes,
        swap_max: resources.unified.get(SWAP_MAX).map(String::as_str),
        memory_request,
    }
}

fn size_annotation(annotations: &Labels, key: &str) -> Result<Option<u64>, Refusal> {
    let size = annotations.get(key).map(|text| parse_bytes(text));
    size.transpose()
        .map_err(|error| Refusal::invalid_argument(format!("annotation {key}: {error}")))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::{Case, manifest};

    const GI: u64 = 1 << 30;

    fn burstable() -> Case {
        let mut case = Case::plain();
        let mut manifest = manifest();
        manifest.containers[0].memory_request = GI;
        case.pod.manifest = Some(Arc::new(manifest));
        case
    }

    #[test]
    fn the_request_gives_a_share_that_policy_and_annotation_only_lower() {
        let bytes = |case: &Case| case.plan().swap.unwrap().bytes;
        let mut case = burstable();
        assert_eq!(bytes(&case), GI / 2);
        let annotations = &mut case.pod.config.annotations;
        annotations.insert(SWAP_MAX_ANNOTATION.into(), "1Ki".into());
        assert_eq!(bytes(&case), 1024);
        case.pod.policy.swap.behavior = SwapBehavior::NoSwap;
        assert_eq!(bytes(&case), 0);
    }

    #[test]
    fn a_manifest_that_comes_late_completes_the_plan() {
        let mut case = Case::plain();
        assert!(case.plan().unenforced[0].contains("its QoS class is unknown"));
        case.pod.policy.reads_manifests = true;
        let waiting = case.plan();
        assert!(waiting.held_swap().is_none());

        let (updated, _) = burstable().update(update, &waiting).unwrap();
        assert_eq!(updated.held_swap().unwrap().bytes, GI / 2);
    }

    #[test]
    fn a_swapon_does_not_reach_a_running_container() {
        let mut case = burstable();
        let plan = case.plan();
        case.node.capacity.swap *= 2;
        assert_eq!(case.update(update, &plan).unwrap().0, plan);
    }
}
