//! User namespaces: those that the shim assigns, and those that the node agent asks for.

mod census;
mod container;
mod host_paths;
mod image_volumes;
mod ledger;
mod obstacles;
mod volumes;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use cri_shim_agent::id_range::{Claim, Demand, HostIds, IDS_PER_POD, IdRange};
use cri_shim_oci::Plan;
use cri_shim_oci::plan::{IdMapping, IdSpan};
use cri_shim_proto::cri::{self, ContainerConfig, NamespaceOption};
use tokio::sync::Mutex;
use tonic::async_trait;
use tracing::warn;

use self::census::Census;
pub(super) use self::container::FollowSandbox;
pub(super) use self::image_volumes::ImageVolumes;
use self::ledger::Ledger;
use super::pools::{Holder, Pool};
use super::{Feature, Pod, Reservation, SandboxPlan};
use crate::activity::waiting_for;
use crate::config::{Config, Mode};
use crate::holds::lock;
use crate::refusal::Refusal;
use crate::runtime::{Family, Labels, Runtime};

/// The sandbox label that records an assigned range. Its value has a colon, which Kubernetes
/// forbids in labels, so not even a pod that was made without the shim can carry a forged one.
pub(crate) const RANGE_LABEL: &str = "cri-shim/userns-range";
pub(super) const ANNOTATION: &str = "cri-shim/userns";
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
    match annotations.get(ANNOTATION).map(String::as_str) {
        Some(value) if value != "auto" => {
            let value: String = value.chars().take(40).collect();
            Err(Refusal::Invalid(format!(
                "annotation {ANNOTATION} is {value:?}; its only value is \"auto\""
            )))
        }
        _ if config.userns.covers(namespace) => {
            Ok(Some("add its namespace to [userns] exempt_namespaces"))
        }
        asked => Ok(asked.map(|_| "remove its cri-shim/userns annotation")),
    }
}

fn demand(pod: Pod<'_>) -> Result<Option<&'static str>, Refusal> {
    isolation_demand(pod.policy, pod.config.namespace(), &pod.config.annotations)
}

/// As opposed to a pod that has only asked for a user namespace.
fn is_under_policy(pod: Pod<'_>) -> bool {
    let userns = &pod.policy.userns;
    pod.policy.mode_of(userns.mode) == Mode::Enforce && userns.covers(pod.config.namespace())
}

/// Stands for a range that is not assigned. From the inside they are all alike.
fn any_range(policy: &Config) -> IdRange {
    let first = (policy.userns.pool).map_or(IDS_PER_POD, |pool| pool.mapping().uids[0].host);
    IdRange::new(first.into(), IDS_PER_POD.into()).expect("a pool holds at least one range")
}

/// The range that this running pod would have if user namespaces were enforced, not audited.
pub(super) fn range_if_enforced(pod: Pod<'_>) -> Option<IdRange> {
    let would_get_one = pod.policy.mode_of(pod.policy.userns.mode) == Mode::Audit
        && pod.agents_mapping.is_none()
        && matches!(demand(pod), Ok(Some(_)));
    pod.range.or(would_get_one.then(|| any_range(pod.policy)))
}

fn open_ledger(config: &Config) -> Ledger {
    let dir = config.state_dir.join("id-ranges");
    Ledger::new(dir, SUBORDINATE_FILES.map(Into::into).into())
}

/// The node agent's ranges are listed too, and count as used where they fall within the pool.
/// Those of `ended` pods do not, since the next pod can have them.
pub(super) fn pool(config: &Config, ended: &HashSet<String>) -> Result<Pool, Refusal> {
    let (claims, pool) = (open_ledger(config).claims()?, config.userns.pool);
    let is_within = |ids: &HostIds| pool.is_none_or(|pool| ids.overlaps(pool.into()));
    let used: BTreeSet<_> = claims
        .iter()
        .filter(|claim| !ended.contains(&claim.pod))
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
    /// Lets one call list the runtime for all that are waiting, as after a reboot.
    first_listing: Mutex<()>,
    seen: std::sync::Mutex<Seen>,
}

/// From the last listing.
#[derive(Default)]
struct Seen {
    /// The [`setting`] at that time. Under others, the agent's ranges may have gone unrecorded.
    under: Option<(bool, Option<IdRange>)>,
    unisolated_pods: usize,
    ended_pods: HashSet<String>,
}

impl Userns {
    pub(super) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        Self {
            ledger: open_ledger(config),
            turn: Mutex::default(),
            first_listing: Mutex::default(),
            seen: std::sync::Mutex::default(),
            census: Census::new(Arc::clone(runtime)),
        }
    }

    async fn with_ledger<T>(&self, work: impl FnOnce(&Ledger) -> T) -> T {
        let _turn = waiting_for("the disk", self.turn.lock()).await;
        work(&self.ledger)
    }

    /// The runtime's sandboxes outrank our files, which may have been lost.
    async fn catch_up(&self, policy: &Config) -> Result<(), Refusal> {
        let listing = self.census.take(policy).await?;
        let seen = Seen {
            under: Some(setting(policy)),
            unisolated_pods: listing.unisolated.len(),
            ended_pods: &listing.pods - &listing.live_pods,
        };
        self.with_ledger(|ledger| ledger.agree_with(listing)).await;
        *lock(&self.seen) = seen;
        Ok(())
    }

    /// Decides from memory. Only the first decision, and a refusal, are worth listing all pods for.
    async fn decide<T>(
        &self,
        policy: &Config,
        decision: impl Fn(&Ledger) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let first_listing = self.first_listing.lock().await;
        if lock(&self.seen).under != Some(setting(policy)) {
            self.catch_up(policy).await?;
        }
        drop(first_listing);
        if let Ok(decided) = self.with_ledger(&decision).await {
            return Ok(decided);
        }
        self.catch_up(policy).await?;
        self.with_ledger(|ledger| {
            loop {
                match decision(ledger) {
                    Err(Refusal::Exhausted(_))
                        if policy.userns.pool.is_some_and(|pool| ledger.reclaim(pool)) => {}
                    decided => return decided,
                }
            }
        })
        .await
    }

    fn owner(&self, pod: Pod<'_>, reservation: &mut Reservation) -> String {
        let owner = census::owner(pod.config.metadata.as_ref());
        reservation.holds.push(self.ledger.hold(owner.clone()));
        owner
    }

    async fn assign(
        &self,
        pod: Pod<'_>,
        reservation: &mut Reservation,
    ) -> Result<IdRange, Refusal> {
        let pool = pod.policy.userns.pool.ok_or_else(|| {
            Refusal::Unmet(
                "it needs a user namespace, and no host ids are set aside; add a line such as \
                 pool = \"1048576:7208960\" under [userns] in cri-shim's configuration"
                    .into(),
            )
        })?;
        obstacles::sandbox_ids(pod.config, &any_range(pod.policy).mapping())?;
        let owner = self.owner(pod, reservation);
        self.decide(pod.policy, |ledger| {
            serve(pod, ledger, Demand::new(&owner, pool))
        })
        .await
    }

    /// The agent's own range stands. If the shim has given some of it to another pod, this one
    /// gets a range of the pool in its place.
    async fn admit(
        &self,
        pod: Pod<'_>,
        sent: &IdMapping,
        reservation: &mut Reservation,
    ) -> Result<Option<IdRange>, Refusal> {
        obstacles::sandbox_ids(pod.config, sent)?;
        let (owner, ids, pool) = (
            self.owner(pod, reservation),
            host_ids(sent),
            pod.policy.userns.pool,
        );
        let ends = sent
            .uids
            .iter()
            .chain(&sent.gids)
            .map(|span| span.container.saturating_add(span.count));
        let count = ends.fold(IDS_PER_POD, u32::max);
        let decision = |ledger: &Ledger| match pool {
            Some(pool) if ledger.must_move(&owner, &ids) => serve(
                pod,
                ledger,
                Demand {
                    count,
                    ..Demand::new(&owner, pool)
                },
            )
            .map(Some),
            _ => ledger
                .admit(&owner, &ids, pool.is_some() && !pod.dry_run)
                .map(|()| None),
        };
        self.decide(pod.policy, decision).await
    }

    /// Frees the ranges of pods that are gone. It runs in every mode.
    pub(crate) async fn reconcile(&self, policy: &Config) -> Result<(), Refusal> {
        let is_on = policy.mode_of(policy.userns.mode) != Mode::Off && policy.userns.is_set();
        if is_on || !self.with_ledger(Ledger::is_empty).await? {
            self.catch_up(policy).await?;
        }
        if !is_on {
            lock(&self.seen).unisolated_pods = 0;
        }
        Ok(())
    }

    pub(crate) fn reloaded(&self) {
        lock(&self.seen).under = None;
    }

    pub(crate) async fn has_no_ranges(&self) -> bool {
        self.with_ledger(Ledger::is_empty).await.unwrap_or(false)
    }

    pub(crate) fn unisolated_pods(&self) -> usize {
        lock(&self.seen).unisolated_pods
    }

    pub(crate) fn ended_pods(&self) -> HashSet<String> {
        lock(&self.seen).ended_pods.clone()
    }
}

/// An audit plans as if it enforced, and from the same listing.
fn setting(policy: &Config) -> (bool, Option<IdRange>) {
    (
        policy.mode_of(policy.userns.mode) != Mode::Off,
        policy.userns.pool,
    )
}

fn serve(pod: Pod<'_>, ledger: &Ledger, demand: Demand<'_>) -> Result<IdRange, Refusal> {
    match pod.dry_run {
        true => ledger.preview(demand),
        false => ledger.assign(demand),
    }
}

#[async_trait]
impl Feature for Userns {
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.userns.mode
    }

    async fn plan_sandbox(
        &self,
        pod: Pod<'_>,
        plan: &mut SandboxPlan,
        reservation: &mut Reservation,
    ) -> Result<(), Refusal> {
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
        plan.range = match sent {
            Some(sent) => self.admit(pod, &sent, reservation).await?,
            None => {
                // One privileged container, such as that of `kubectl debug`, makes the kubelet ask
                // for this. That container is refused, and the pod's others must still run.
                plan.drops_privileged = pod.config.is_privileged();
                Some(self.assign(pod, reservation).await?)
            }
        };
        Ok(())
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
        } else if !pod.dry_run && matches!(demand(pod), Ok(Some(_))) {
            warn!(
                pod = pod.name(),
                "runs without a user namespace until it is re-created: it predates the policy"
            );
        }
        Ok(())
    }
}
