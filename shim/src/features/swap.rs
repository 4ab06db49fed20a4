//! Gathers the facts that decide a container's swap limit.

use std::sync::Arc;

use cri_shim_agent::pods::ContainerFacts;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::qos::Qos;
use cri_shim_agent::quantity::parse_bytes;
use cri_shim_agent::swap::decide;
use cri_shim_oci::Plan;
use cri_shim_oci::plan::{self, SWAP_MAX, SwapControl, SwapFacts, SwapSource};
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};
use tonic::async_trait;
use tracing::warn;

use super::{Feature, Pod, Reservation, Update};
use crate::config::{Config, Mode, SwapBehavior};
use crate::node::Node;
use crate::refusal::Refusal;
use crate::runtime::Labels;

pub(super) const MEMORY_REQUEST: &str = "cri-shim/memory-request";
pub(super) const POD_SWAP_MAX: &str = "cri-shim/swap-max";

pub(super) struct Swap {
    node: Arc<Node>,
}

impl Swap {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        let node = Arc::clone(node);
        Self { node }
    }

    /// Adds what a create or an update tells. What it does not tell stays as it was.
    fn learn(
        &self,
        facts: &mut SwapFacts,
        resources: &LinuxContainerResources,
        manifest: Option<&ContainerFacts>,
        annotated: Option<u64>,
    ) -> Result<(), Refusal> {
        facts.memory_limit = resources.memory_limit().or(facts.memory_limit);
        facts.sent = sent_swap(resources, facts.memory_limit)?.or(facts.sent);
        if self.node.swap_control != SwapControl::V2 && resources.unified.contains_key(SWAP_MAX) {
            // The runtime would refuse the key, so it goes, and with it what it granted.
            facts.ceiling = Some(0);
        }
        if let Some(manifest) = manifest {
            facts.memory_request = Some(manifest.memory_request);
            facts.own_memory_limit = manifest.memory_limit;
            facts.request_from_api_server = true;
        } else if !facts.request_from_api_server {
            facts.memory_request = annotated.or(facts.memory_request);
            facts.own_memory_limit = facts.memory_limit;
        }
        Ok(())
    }
}

#[async_trait]
impl Feature for Swap {
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.swap.mode
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), Refusal> {
        if !pod.is_verifiable() {
            return Ok(());
        }
        let pod_max = size_annotation(&pod.config.annotations, POD_SWAP_MAX)?;
        let annotated = size_annotation(&container.annotations, MEMORY_REQUEST)?;
        let is_critical =
            is_static(&pod.config.annotations) || pod.facts.is_some_and(|facts| facts.critical);
        let mut facts = SwapFacts {
            eligible: match is_critical {
                true => Some(false),
                false => pod.qos().map(|qos| qos == Qos::Burstable),
            },
            ceiling: match pod.policy.swap.behavior {
                SwapBehavior::NoSwap => Some(0),
                SwapBehavior::LimitedSwap => pod_max,
            },
            override_agent: pod.policy.swap.override_agent,
            ..SwapFacts::default()
        };
        let resources = container.resources().cloned().unwrap_or_default();
        self.learn(
            &mut facts,
            &resources,
            pod.container_facts(container),
            annotated,
        )?;

        let is_asked = pod_max.or(annotated).is_some() || resources.unified.contains_key(SWAP_MAX);
        let awaits_manifest =
            pod.policy.pods.kubeconfig.is_some() && pod.container_facts(container).is_none();
        let reason = match decide(facts, self.node.swap_control, self.node.capacity()?) {
            // Where swap cannot be limited, only a container that asked about it needs a plan.
            Ok(plan::Swap {
                not_enforced: Some(reason),
                ..
            }) if !is_asked => reason,
            Ok(swap) => {
                plan.swap = Some(swap);
                return Ok(());
            }
            Err(_) if awaits_manifest => {
                plan.swap = Some(plan::Swap {
                    bytes: 0,
                    source: SwapSource::ApiServer,
                    control: self.node.swap_control,
                    facts,
                    not_enforced: Some("the API server has yet to tell of its pod".into()),
                });
                return Ok(());
            }
            Err(unknown) => unknown.to_string(),
        };
        plan.unenforced
            .push(format!("swap is not enforced: {reason}"));
        Ok(())
    }

    fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), Refusal> {
        let Some(swap) = &mut plan.swap else {
            return Ok(());
        };
        let annotated = size_annotation(update.annotations, MEMORY_REQUEST);
        let annotated = annotated.unwrap_or_else(|refusal| {
            let (pod, container, reason) = (&plan.pod, &plan.container, refusal.to_string());
            warn!(pod, container, reason, "keeping the earlier memory request");
            None
        });
        let manifest = update.facts.and_then(|pod| pod.container(&plan.container));
        let mut facts = swap.facts;
        self.learn(&mut facts, update.resources, manifest, annotated)?;
        if let Some(pod) = update.facts {
            facts.eligible = Some(pod.qos == Qos::Burstable && !pod.critical);
        }
        // Only then, or a `swapon` would reach running containers at some chance moment.
        if facts != swap.facts
            && let Ok(decided) = decide(facts, swap.control, self.node.capacity()?)
        {
            *swap = decided;
        }
        Ok(())
    }
}

fn size_annotation(annotations: &Labels, key: &str) -> Result<Option<u64>, Refusal> {
    let size = annotations
        .get(key)
        .map(|text| parse_bytes(text))
        .transpose();
    size.map_err(|error| Refusal::Invalid(format!("annotation {key}: {error}")))
}

/// The swap alone. CRI's own field counts memory too, and `unified` wins over it.
fn sent_swap(
    resources: &LinuxContainerResources,
    limit: Option<u64>,
) -> Result<Option<u64>, Refusal> {
    let both = resources.memory_swap_limit_in_bytes;
    match resources.unified.get(SWAP_MAX).map(|text| text.trim()) {
        Some("max") => Ok(Some(plan::Swap::UNLIMITED)),
        // The kernel's own suffixes are binary.
        Some(text) => match text.strip_suffix(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']) {
            Some(_) => parse_bytes(&format!("{}i", text.to_uppercase())),
            None => text.parse().or_else(|_| parse_bytes(text)),
        }
        .map(Some)
        .map_err(|error| Refusal::Invalid(format!("{SWAP_MAX}: {error}"))),
        None if both == -1 => Ok(Some(plan::Swap::UNLIMITED)),
        None => {
            Ok((u64::try_from(both).ok().zip(limit))
                .and_then(|(both, limit)| both.checked_sub(limit)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agents_swap_is_read_from_either_field() {
        for (unified, limit, both, expected) in [
            (None, 100, 0, None),
            (None, 0, 0, None),
            (None, 100, 100, Some(0)),
            (None, 100, 130, Some(30)),
            (None, 100, -1, Some(plan::Swap::UNLIMITED)),
            (Some("7"), 100, 130, Some(7)),
            (Some("2m"), 0, 0, Some(2 << 20)),
            (Some("max"), 0, 0, Some(plan::Swap::UNLIMITED)),
        ] {
            let resources = LinuxContainerResources {
                memory_limit_in_bytes: limit,
                memory_swap_limit_in_bytes: both,
                unified: unified
                    .iter()
                    .map(|v: &&str| (SWAP_MAX.into(), (*v).into()))
                    .collect(),
                ..LinuxContainerResources::default()
            };
            assert_eq!(
                sent_swap(&resources, resources.memory_limit()).unwrap(),
                expected,
                "{resources:?}"
            );
        }
    }
}
