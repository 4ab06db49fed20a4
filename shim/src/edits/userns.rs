//! User namespaces: those that the shim assigns, and those that the kubelet asks for.

mod container;
mod device_mounts;
mod devices;
mod host_paths;
mod image_volumes;
mod layers;
mod mount_losses;
mod parity;
pub(super) mod rewrite;
mod security;
mod volumes;

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::ANNOTATION;
use cri_shim_agent::userns::high_ids::Allocator;
use cri_shim_agent::userns::id_range::{IDS_PER_POD, IdRange};
use cri_shim_agent::userns::namespaces::Reason;
use cri_shim_oci::Plan;
use cri_shim_proto::Editor;
use cri_shim_proto::cri::ContainerConfig;
use tonic::async_trait;
use tracing::warn;

pub(super) use self::devices::can_be_bound;
pub(super) use self::volumes::{examine, layer_for};
use super::edit::Edited;
use super::{Edit, Pod, SandboxPlan};
use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::node::runtime::{Family, Labels, Runtime};
use crate::node::sandboxes::sent_mapping;
use crate::state::fuse_mounts::FuseMounts;
use crate::state::id_ranges::{Applicant, IdRanges, pod_key};
use crate::state::pending::Reservation;
use crate::state::pool::Pool;

pub(super) struct Userns {
    ranges: Arc<IdRanges>,
    layers: Arc<FuseMounts>,
    runtime: Arc<Runtime>,
}

/// Why the shim is to isolate a pod of this namespace and these annotations, if it is.
pub fn isolation_reason(
    config: &Config,
    namespace: &str,
    annotations: &Labels,
) -> Result<Option<Reason>, CallError> {
    Ok(Reason::of(
        config.userns.covers(namespace),
        annotations.get(ANNOTATION).map(String::as_str),
    )?)
}

fn reason(pod: &Pod) -> Result<Option<Reason>, CallError> {
    isolation_reason(&pod.policy, pod.config.namespace(), &pod.config.annotations)
}

fn is_enforced(pod: &Pod) -> bool {
    pod.mode_of(pod.policy.userns.mode) == Mode::Enforce
}

/// As opposed to a pod that has only asked for a user namespace.
fn is_under_policy(pod: &Pod) -> bool {
    is_enforced(pod) && pod.policy.userns.covers(pod.config.namespace())
}

/// Stands for a range that is not assigned. From the inside they are all alike.
fn any_range(policy: &Config) -> IdRange {
    let first = (policy.userns.pool).map_or(IDS_PER_POD, |pool| pool.mapping().uids[0].host);
    let fallback = || IdRange::new(IDS_PER_POD.into(), IDS_PER_POD.into()).expect("it is a range");
    IdRange::new(first.into(), policy.userns.ids_per_pod.into()).unwrap_or_else(|_| fallback())
}

/// The range that this running pod would have if user namespaces were enforced, not audited.
pub(super) fn range_if_enforced(pod: &Pod) -> Option<IdRange> {
    let would_get_one = pod.mode_of(pod.policy.userns.mode) == Mode::Audit
        && pod.sandbox.kubelets_mapping.is_none()
        && matches!(reason(pod), Ok(Some(_)));
    pod.sandbox
        .range
        .or(would_get_one.then(|| any_range(&pod.policy)))
}

impl Userns {
    pub(super) fn new(
        ranges: &Arc<IdRanges>,
        layers: &Arc<FuseMounts>,
        runtime: &Arc<Runtime>,
    ) -> Self {
        Self {
            ranges: Arc::clone(ranges),
            layers: Arc::clone(layers),
            runtime: Arc::clone(runtime),
        }
    }
}

#[async_trait]
impl Edit for Userns {
    fn name(&self) -> &'static str {
        "userns"
    }

    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.userns.mode
    }

    fn annotations(&self) -> &'static [&'static str] {
        &[ANNOTATION]
    }

    /// containerd would start a container that arrives without its sandbox's mapping as host root.
    fn plans_in_every_mode(&self) -> bool {
        true
    }

    async fn plan_sandbox(
        &self,
        pod: &Pod,
        plan: &mut SandboxPlan,
        reservation: &mut Reservation,
    ) -> Result<(), CallError> {
        let sent = sent_mapping(pod.config.namespace_options());
        let (abilities, security) = (security::abilities(pod), security::of_sandbox(&pod.config));
        match reason(pod)? {
            Some(reason) => abilities.admit_pod(&security, sent.is_some(), reason)?,
            // A runtime that we don't know may well honour the kubelet's request.
            None if sent.is_none() || pod.runtime.family == Family::Other => return Ok(()),
            None => abilities.require_user_namespaces()?,
        }
        let applicant = Applicant {
            pod: &pod_key(pod.config.metadata.as_ref()),
            policy: &pod.policy,
            dry_run: pod.dry_run,
        };
        if let Some(sent) = sent {
            security.check_ids(&sent, Allocator::Kubelet)?;
            if is_under_policy(pod) {
                plan.ping_group_range = parity::of_sandbox(pod, &sent)?;
            }
            plan.range = self.ranges.admit(applicant, &sent, reservation).await?;
            return Ok(());
        }
        let pool = pod.policy.userns.pool.ok_or_else(|| {
            Refusal::failed_precondition("it needs a user namespace, and no host ids are set aside")
                .way_out(
                    "add a line such as pool = \"1048576:7208960\" under [userns] in cri-shim's \
                 configuration",
                )
        })?;
        // A pod keeps its size when `ids_per_pod` changes.
        let range = self
            .ranges
            .range_of(applicant)
            .await?
            .unwrap_or_else(|| any_range(&pod.policy));
        security.check_ids(&range.mapping(), Allocator::Shim { pool: Some(pool) })?;
        plan.ping_group_range = parity::of_sandbox(pod, &range.mapping())?;
        // One privileged container, such as that of `kubectl debug`, makes the kubelet ask for
        // this. That container is refused, and the pod's others must still run.
        plan.drops_privileged = pod.config.is_privileged();
        plan.range = Some(self.ranges.assign(applicant, pool, reservation).await?);
        Ok(())
    }

    async fn plan_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), CallError> {
        plan.user_namespace = container::plan(&self.runtime, pod, container, &self.layers).await?;
        if let Some(planned) = &mut plan.user_namespace {
            planned.adjustments.losses.extend(security::loss(pod));
            image_volumes::plan(&self.runtime, pod, container, planned).await?;
        } else if is_enforced(pod) && !pod.dry_run && matches!(reason(pod), Ok(Some(_))) {
            warn!(
                pod = pod.name(),
                "runs without a user namespace until it is re-created: it predates the policy"
            );
        }
        Ok(())
    }

    fn rewrite(
        &self,
        config: &mut Editor<ContainerConfig>,
        sent: &ContainerConfig,
        plan: &Plan,
    ) -> Edited {
        (plan.user_namespace.as_ref())
            .map_or(Ok(()), |planned| rewrite::container(config, sent, planned))
    }

    async fn collect(&self, policy: &Config) -> Result<(), CallError> {
        self.ranges.collect(policy).await
    }

    async fn pools(&self, policy: &Config) -> Vec<Pool> {
        vec![Pool::named("id_ranges", self.ranges.pool(policy).await)]
    }
}
