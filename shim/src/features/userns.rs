//! User namespaces: those that the shim assigns, and those that the node agent asks for.

mod census;
mod container;
mod ledger;
mod obstacles;
mod volumes;

use std::collections::BTreeSet;
use std::sync::Arc;

use cri_shim_agent::id_range::{Claim, HostIds, IdRange};
use cri_shim_oci::Plan;
use cri_shim_oci::plan::{IdMapping, IdSpan};
use cri_shim_proto::cri::{self, ContainerConfig, NamespaceOption};
use tokio::sync::Mutex;
use tonic::async_trait;
use tracing::warn;
use wildmatch::WildMatch;

use self::census::Census;
pub(super) use self::container::FollowSandbox;
use self::ledger::Ledger;
use super::pools::{Holder, Pool};
use super::{Feature, Pod, Reservation, SandboxPlan};
use crate::activity::waiting_for;
use crate::config::{Config, Mode};
use crate::refusal::Refusal;
use crate::runtime::{Family, Labels, Runtime};

/// The sandbox label that records an assigned range. Its value has a colon, which Kubernetes
/// forbids in labels, so not even a pod that was made without the shim can carry a forged one.
pub(crate) const RANGE_LABEL: &str = "cri-shim/userns-range";
const ANNOTATION: &str = "cri-shim/userns";
const SUBORDINATE_FILES: [&str; 2] = ["/etc/subuid", "/etc/subgid"];

pub(crate) fn assigned_range(sandbox_labels: &Labels) -> Option<IdRange> {
    sandbox_labels.get(RANGE_LABEL)?.parse().ok()
}

/// The mapping of the user namespace that `options` ask for.
pub(crate) fn sent_mapping(options: Option<&NamespaceOption>) -> Option<IdMapping> {
    let sent = options?.user_namespace()?;
    Some(mapping(&sent.uids, &sent.gids))
}

fn mapping(uids: &[cri::IdMapping], gids: &[cri::IdMapping]) -> IdMapping {
    let span = |line: &cri::IdMapping| IdSpan {
        container: line.container_id,
        host: line.host_id,
        count: line.length,
    };
    IdMapping {
        uids: uids.iter().map(span).collect(),
        gids: gids.iter().map(span).collect(),
    }
}

/// Users and groups alike, since an assigned range serves as both.
fn host_ids(mapping: &IdMapping) -> Vec<HostIds> {
    let spans = mapping.uids.iter().chain(&mapping.gids);
    spans.map(|span| (*span).into()).collect()
}

/// If the shim is to isolate a pod of this namespace and these annotations: how to undo that.
pub(crate) fn isolation_demand(
    config: &Config,
    namespace: &str,
    annotations: &Labels,
) -> Result<Option<&'static str>, Refusal> {
    let any = |globs: &[String]| globs.iter().any(|g| WildMatch::new(g).matches(namespace));
    match annotations.get(ANNOTATION).map(String::as_str) {
        Some(value) if value != "auto" => {
            let value: String = value.chars().take(40).collect();
            Err(Refusal::Invalid(format!(
                "annotation {ANNOTATION} is {value:?}; its only value is \"auto\""
            )))
        }
        _ if any(&config.userns.auto_namespaces) && !any(&config.userns.exempt_namespaces) => {
            Ok(Some("add its namespace to [userns] exempt_namespaces"))
        }
        asked => Ok(asked.map(|_| "remove its cri-shim/userns annotation")),
    }
}

fn demand(pod: Pod<'_>) -> Result<Option<&'static str>, Refusal> {
    let metadata = pod.config.metadata.as_ref();
    let namespace = metadata.map_or("", |metadata| &metadata.namespace);
    isolation_demand(pod.policy, namespace, &pod.config.annotations)
}

fn open_ledger(config: &Config) -> Ledger {
    let dir = config.state_dir.join("id-ranges");
    Ledger::new(dir, SUBORDINATE_FILES.map(Into::into).into())
}

/// The node agent's ranges are listed too, and count as used where they fall within the pool.
pub(super) fn pool(config: &Config) -> Result<Pool, Refusal> {
    let (claims, pool) = (open_ledger(config).claims()?, config.userns.pool);
    let is_within = |ids: &HostIds| pool.is_none_or(|pool| ids.overlaps(pool.into()));
    let used: BTreeSet<_> = claims
        .iter()
        .map(|claim| claim.ids)
        .filter(is_within)
        .collect();
    let holder = |claim: Claim| Holder {
        name: claim.pod,
        has: claim.ids.to_string(),
    };
    Ok(Pool {
        size: pool.map(|pool| pool.capacity() as usize),
        used: used.len(),
        holders: claims.into_iter().map(holder).collect(),
        ..Pool::default()
    })
}

pub(crate) struct Userns {
    ledger: Ledger,
    /// Waited for without a thread, so that a hung `state_dir` takes only one.
    turn: Mutex<()>,
    census: Census,
}

impl Userns {
    pub(super) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        Self {
            ledger: open_ledger(config),
            turn: Mutex::default(),
            census: Census::new(Arc::clone(runtime)),
        }
    }

    async fn with_ledger<T>(&self, work: impl FnOnce(&Ledger) -> T) -> T {
        let _turn = waiting_for("the disk", self.turn.lock()).await;
        work(&self.ledger)
    }

    /// The runtime's sandboxes outrank our files, which may have been lost.
    async fn catch_up(&self, policy: &Config) -> Result<(), Refusal> {
        let listing = self.census.take(policy.userns.pool.is_some()).await?;
        self.with_ledger(|ledger| ledger.agree_with(listing)).await;
        Ok(())
    }

    /// Decides from memory. Only the first decision, and a refusal, are worth listing all pods for.
    async fn decide<T>(
        &self,
        policy: &Config,
        decision: impl Fn(&Ledger) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if self.ledger.has_seen_runtime()
            && let Ok(decided) = self.with_ledger(&decision).await
        {
            return Ok(decided);
        }
        self.catch_up(policy).await?;
        self.with_ledger(decision).await
    }

    fn owner(&self, pod: Pod<'_>, plan: &mut SandboxPlan) -> String {
        let owner = census::owner(pod.config.metadata.as_ref());
        if !pod.dry_run {
            plan.holds.push(self.ledger.hold(owner.clone()));
        }
        owner
    }

    async fn assign(&self, pod: Pod<'_>, plan: &mut SandboxPlan) -> Result<(), Refusal> {
        let pool = pod.policy.userns.pool.ok_or_else(|| {
            Refusal::Unmet(
                "it needs a user namespace, and no host ids are set aside; add a line such as \
                 pool = \"1048576:7208960\" under [userns] in cri-shim's configuration"
                    .into(),
            )
        })?;
        obstacles::sandbox_ids(pod.config, &obstacles::any_range())?;
        let (owner, dry_run) = (self.owner(pod, plan), pod.dry_run);
        let assign = move |ledger: &Ledger| match dry_run {
            true => ledger.preview(&owner, pool),
            false => ledger.assign(&owner, pool),
        };
        plan.range = Some(self.decide(pod.policy, assign).await?);
        Ok(())
    }

    /// The agent's own range stands, unless the shim has given some of it to another pod.
    async fn admit(
        &self,
        pod: Pod<'_>,
        sent: &IdMapping,
        plan: &mut SandboxPlan,
    ) -> Result<(), Refusal> {
        obstacles::sandbox_ids(pod.config, sent)?;
        let (owner, ids) = (self.owner(pod, plan), host_ids(sent));
        let record = pod.policy.userns.pool.is_some() && !pod.dry_run;
        self.decide(pod.policy, move |ledger| ledger.admit(&owner, &ids, record))
            .await
    }
}

#[async_trait]
impl Feature for Userns {
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.userns.mode
    }

    async fn plan_sandbox(&self, pod: Pod<'_>, plan: &mut SandboxPlan) -> Result<(), Refusal> {
        let sent = sent_mapping(pod.config.namespace_options());
        match demand(pod)? {
            Some(undo) => {
                obstacles::runtime(pod)?;
                obstacles::sandbox(pod, sent.is_some(), undo)?;
            }
            // A runtime that we don't know may well honour the agent's request.
            None if sent.is_none() || pod.runtime.family == Family::Other => return Ok(()),
            None => obstacles::runtime(pod)?,
        }
        match sent {
            Some(sent) => self.admit(pod, &sent, plan).await,
            None => self.assign(pod, plan).await,
        }
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), Refusal> {
        if container::must_follow(pod, container) {
            return Ok(());
        }
        if let Some(sent) = sent_mapping(container.namespace_options()) {
            if pod.runtime.family != Family::Other {
                plan.user_namespace = Some(container::as_sent(pod, container, sent).await?);
            }
        } else if matches!(demand(pod), Ok(Some(_))) {
            if pod.dry_run {
                // For the refusals that enforcing would bring.
                container::supplied(pod, container, obstacles::any_range()).await?;
            } else {
                warn!(
                    pod = pod.name(),
                    "runs without a user namespace until it is re-created: it predates the policy"
                );
            }
        }
        Ok(())
    }
}

impl Userns {
    /// Frees the ranges of pods that are gone. It runs in every mode.
    pub(crate) async fn reconcile(&self, policy: &Config) -> Result<(), Refusal> {
        let assigns = policy.userns.pool.is_some() && self.ledger.has_seen_runtime();
        if !assigns && self.with_ledger(Ledger::is_empty).await? {
            return Ok(());
        }
        self.catch_up(policy).await
    }

    /// Without a pool, or while off, the agent's ranges went unrecorded.
    pub(crate) fn reloaded(&self) {
        self.ledger.forget_runtime();
    }
}
