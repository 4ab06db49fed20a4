//! LimitedSwap: gathers the facts that decide a container's swap limit, and writes it into requests.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::qos::Qos;
use cri_shim_agent::quantity::parse_bytes;
use cri_shim_agent::swap::{
    MEMORY_REQUEST_ANNOTATION, SWAP_MAX, SWAP_MAX_ANNOTATION, Sent, Swap, SwapControl, SwapFacts,
    SwapSource, decide,
};
use cri_shim_oci::Plan;
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};
use tonic::async_trait;
use tracing::warn;

use super::edit::Edited;
use super::{Edit, Pod, Update};
use crate::config::{Config, Mode, SwapBehavior};
use crate::error::CallError;
use crate::machine::Machine;
use crate::node::runtime::Labels;
use crate::state::pending::Reservation;

pub(super) struct LimitedSwap {
    machine: Arc<Machine>,
}

impl LimitedSwap {
    pub(super) fn new(machine: &Arc<Machine>) -> Self {
        Self {
            machine: Arc::clone(machine),
        }
    }
}

fn sent(resources: &LinuxContainerResources, memory_request: Option<u64>) -> Sent<'_> {
    Sent {
        memory_limit: resources.memory_limit(),
        memory_and_swap: resources.memory_swap_limit_in_bytes,
        swap_max: resources.unified.get(SWAP_MAX).map(String::as_str),
        memory_request,
    }
}

#[async_trait]
impl Edit for LimitedSwap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn annotations(&self) -> &'static [&'static str] {
        &[SWAP_MAX_ANNOTATION, MEMORY_REQUEST_ANNOTATION]
    }

    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.swap.mode
    }

    async fn plan_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), CallError> {
        if !pod.is_verifiable() {
            return Ok(());
        }
        let pod_max = size_annotation(&pod.config.annotations, SWAP_MAX_ANNOTATION)?;
        let annotated = size_annotation(&container.annotations, MEMORY_REQUEST_ANNOTATION)?;
        let is_critical = is_static(&pod.config.annotations)
            || pod.facts.as_ref().is_some_and(|facts| facts.critical);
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
        facts.learn(
            sent(&resources, annotated),
            pod.container_facts(container),
            self.machine.swap_control,
        )?;

        let is_asked = pod_max.or(annotated).is_some() || resources.unified.contains_key(SWAP_MAX);
        let awaits_manifest =
            pod.policy.pods.kubeconfig.is_some() && pod.container_facts(container).is_none();
        let reason = match decide(facts, self.machine.swap_control, self.machine.capacity()?) {
            // Where swap cannot be limited, only a container that asked about it needs a plan.
            Ok(Swap {
                not_enforced: Some(reason),
                ..
            }) if !is_asked => reason,
            Ok(swap) => {
                plan.swap = Some(swap);
                return Ok(());
            }
            Err(_) if awaits_manifest => {
                plan.swap = Some(Swap {
                    bytes: 0,
                    source: SwapSource::ApiServer,
                    control: self.machine.swap_control,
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

    fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), CallError> {
        let Some(swap) = &mut plan.swap else {
            return Ok(());
        };
        let annotated = size_annotation(update.annotations, MEMORY_REQUEST_ANNOTATION);
        let annotated = annotated.unwrap_or_else(|refusal| {
            let (pod, container, reason) = (&plan.pod, &plan.container, refusal.to_string());
            warn!(pod, container, reason, "keeping the earlier memory request");
            None
        });
        let manifest = update.facts.and_then(|pod| pod.container(&plan.container));
        let mut facts = swap.facts;
        facts.learn(
            sent(update.resources, annotated),
            manifest,
            self.machine.swap_control,
        )?;
        if let Some(pod) = update.facts {
            facts.eligible = Some(pod.qos == Qos::Burstable && !pod.critical);
        }
        // Only then, or a `swapon` would reach running containers at some chance moment.
        if facts != swap.facts
            && let Ok(decided) = decide(facts, swap.control, self.machine.capacity()?)
        {
            *swap = decided;
        }
        Ok(())
    }

    fn rewrite_resources(
        &self,
        resources: &mut Editor<LinuxContainerResources>,
        sent: &LinuxContainerResources,
        plan: &Plan,
        is_update: bool,
    ) -> Edited {
        let Some(swap) = &plan.swap else {
            return Ok(());
        };
        let both = LinuxContainerResources::MEMORY_SWAP_LIMIT_IN_BYTES;
        // With a new memory limit and no word on swap, runtimes take away what the kubelet had granted.
        let changes_memory =
            is_update && (sent.memory_limit_in_bytes != 0 || sent.memory_swap_limit_in_bytes != 0);
        let would_be_lost =
            changes_memory && swap.is_held() && !sent.unified.contains_key(SWAP_MAX);
        if swap.control != SwapControl::V2 {
            if swap.is_imposed() && sent.memory_limit().is_some() {
                resources.set_int(both, sent.memory_limit_in_bytes);
            }
            resources.remove_keys(LinuxContainerResources::UNIFIED, |key| {
                key == SWAP_MAX.as_bytes()
            })?;
        } else if swap.is_imposed() || would_be_lost {
            resources.clear(both);
            resources.insert(LinuxContainerResources::UNIFIED, SWAP_MAX, &swap.text())?;
        }
        Ok(())
    }

    fn restate(&self, plan: &Plan, update: &mut LinuxContainerResources) {
        match plan.held_swap() {
            Some(swap) if swap.control == SwapControl::V2 => {
                update.unified.insert(SWAP_MAX.into(), swap.text());
            }
            Some(swap) => {
                let limit = swap.facts.memory_limit.unwrap_or_default();
                let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(-1);
                update.memory_limit_in_bytes = signed(limit);
                update.memory_swap_limit_in_bytes = signed(limit.saturating_add(swap.bytes));
            }
            None => {}
        }
    }
}

fn size_annotation(annotations: &Labels, key: &str) -> Result<Option<u64>, CallError> {
    let size = annotations
        .get(key)
        .map(|text| parse_bytes(text))
        .transpose();
    size.map_err(|error| Refusal::invalid_argument(format!("annotation {key}: {error}")).into())
}
