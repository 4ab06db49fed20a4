//! Which pod has which host ids.
//!
//! They are not in a [`Store`](super::store::Store): a range is a pod's through all of its
//! sandboxes, and the runtime's own record of a sandbox outranks the files.

mod allocations;
mod files;
mod listing;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use cri_shim_agent::refusal::Kind;
use cri_shim_agent::userns::IdMapping;
use cri_shim_agent::userns::id_range::{Demand, HostIds, IDS_PER_POD, IdRange};
use tokio::sync::Mutex;

use self::allocations::Allocations;
use self::listing::Lister;
pub use self::listing::pod_key;
use super::pending::Reservation;
use super::pool::{Holder, Pool};
use crate::activity::waiting_for;
use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::sync::lock;

const SUBORDINATE_FILES: [&str; 2] = ["/etc/subuid", "/etc/subgid"];

pub struct IdRanges {
    allocations: Allocations,
    /// Waited for without a thread, so that a hung `state_dir` takes only one.
    turn: Mutex<()>,
    lister: Lister,
    /// Lets one call ask for the sandboxes' statuses for all that are waiting, as after a reboot.
    first_listing: Mutex<()>,
    seen: std::sync::Mutex<Seen>,
}

/// From the last listing.
#[derive(Default)]
struct Seen {
    /// The [`setting`] at that time. Under others, the kubelet's ranges may have gone unrecorded.
    under: Option<(bool, Option<IdRange>)>,
    unisolated_pods: usize,
    ended_pods: HashSet<String>,
}

/// A pod that asks for host ids.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    /// See [`pod_key`].
    pub pod: &'a str,
    pub policy: &'a Config,
    pub dry_run: bool,
}

/// Users and groups alike, since an assigned range serves as both.
fn host_ids(mapping: &IdMapping) -> Vec<HostIds> {
    let spans = mapping.uids.iter().chain(&mapping.gids);
    spans.map(|span| (*span).into()).collect()
}

/// An audit plans as if it enforced, and from the same listing.
fn setting(policy: &Config) -> (bool, Option<IdRange>) {
    (
        policy.mode_of(policy.userns.mode) != Mode::Off,
        policy.userns.pool,
    )
}

impl Applicant<'_> {
    fn serve(
        self,
        allocations: &Allocations,
        pool: IdRange,
        count: u32,
    ) -> Result<IdRange, CallError> {
        let demand = Demand {
            count,
            ..Demand::new(self.pod, pool)
        };
        match self.dry_run {
            true => allocations.preview(demand),
            false => allocations.assign(demand),
        }
    }
}

impl IdRanges {
    pub fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        let dir = config.state_dir.join("id-ranges");
        Self {
            allocations: Allocations::new(dir, SUBORDINATE_FILES.map(Into::into).into()),
            turn: Mutex::default(),
            lister: Lister::new(Arc::clone(runtime)),
            first_listing: Mutex::default(),
            seen: std::sync::Mutex::default(),
        }
    }

    /// The pod's range of `pool`: the one that it has, else a new one.
    pub async fn assign(
        &self,
        applicant: Applicant<'_>,
        pool: IdRange,
        reservation: &mut Reservation,
    ) -> Result<IdRange, CallError> {
        reservation.add(self.allocations.begin(applicant.pod.into()));
        self.decide(applicant.policy, |all| {
            applicant.serve(all, pool, applicant.policy.userns.ids_per_pod)
        })
        .await
    }

    /// The kubelet's own range stands. If the shim has given some of it to another pod, this one
    /// gets a range of the pool in its place.
    pub async fn admit(
        &self,
        applicant: Applicant<'_>,
        sent: &IdMapping,
        reservation: &mut Reservation,
    ) -> Result<Option<IdRange>, CallError> {
        reservation.add(self.allocations.begin(applicant.pod.into()));
        let (ids, pool) = (host_ids(sent), applicant.policy.userns.pool);
        let ends = sent
            .uids
            .iter()
            .chain(&sent.gids)
            .map(|span| span.container.saturating_add(span.count));
        let count = ends.fold(IDS_PER_POD, u32::max);
        let decision = |all: &Allocations| match pool {
            Some(pool) if all.must_move(applicant.pod, &ids) => {
                applicant.serve(all, pool, count).map(Some)
            }
            _ => all
                .admit(applicant.pod, &ids, pool.is_some() && !applicant.dry_run)
                .map(|()| None),
        };
        self.decide(applicant.policy, decision).await
    }

    /// The range that the pod has from an earlier sandbox.
    pub async fn range_of(&self, applicant: Applicant<'_>) -> Result<Option<IdRange>, CallError> {
        self.decide(applicant.policy, |all| Ok(all.range_of(applicant.pod)))
            .await
    }

    /// Decides from memory. Only the first decision, and a refusal, are worth listing all pods for.
    async fn decide<T>(
        &self,
        policy: &Config,
        decision: impl Fn(&Allocations) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let first_listing = self.first_listing.lock().await;
        if lock(&self.seen).under != Some(setting(policy)) {
            self.catch_up(policy).await?;
        }
        drop(first_listing);
        if let Ok(decided) = self.with(&decision).await {
            return Ok(decided);
        }
        self.catch_up(policy).await?;
        self.with(|all| {
            loop {
                match decision(all) {
                    Err(error)
                        if error.is(Kind::ResourceExhausted)
                            && policy.userns.pool.is_some_and(|pool| all.reclaim(pool)) => {}
                    decided => return decided,
                }
            }
        })
        .await
    }

    async fn with<T>(&self, work: impl FnOnce(&Allocations) -> T) -> T {
        let _turn = waiting_for("the disk", self.turn.lock()).await;
        work(&self.allocations)
    }

    async fn catch_up(&self, policy: &Config) -> Result<(), CallError> {
        let listing = self.lister.take(policy).await?;
        let seen = Seen {
            under: Some(setting(policy)),
            unisolated_pods: listing.unisolated.len(),
            ended_pods: &listing.pods - &listing.live_pods,
        };
        self.with(|all| all.agree_with(listing)).await;
        *lock(&self.seen) = seen;
        Ok(())
    }

    /// Frees the ranges of pods that are gone.
    pub async fn collect(&self, policy: &Config) -> Result<(), CallError> {
        let is_on = policy.mode_of(policy.userns.mode) != Mode::Off && policy.userns.is_set();
        if is_on || !self.with(Allocations::is_empty).await? {
            self.catch_up(policy).await?;
        }
        if !is_on {
            lock(&self.seen).unisolated_pods = 0;
        }
        Ok(())
    }

    pub fn reloaded(&self) {
        lock(&self.seen).under = None;
    }

    pub async fn are_none(&self) -> bool {
        self.with(Allocations::is_empty).await.unwrap_or(false)
    }

    pub fn unisolated_pods(&self) -> usize {
        lock(&self.seen).unisolated_pods
    }

    /// The kubelet's ranges are listed too, and count as used where they fall within the pool.
    /// Those of pods that have ended do not, since the next pod can have them.
    pub async fn pool(&self, policy: &Config) -> Result<Pool, CallError> {
        let pool = policy.userns.pool;
        let claims = self.with(Allocations::claims).await?;
        let ended = &lock(&self.seen).ended_pods;
        let live = claims.iter().filter(|claim| !ended.contains(&claim.pod));
        let is_within = |ids: &HostIds| pool.is_none_or(|pool| ids.overlaps(pool.into()));
        let used: BTreeSet<_> = live.map(|claim| claim.ids).filter(is_within).collect();
        Ok(Pool {
            size: policy.userns.capacity().map(|count| count as usize),
            used: used.len(),
            holders: claims
                .iter()
                .map(|claim| Holder::new(&claim.pod, claim.ids))
                .collect(),
            ..Pool::default()
        })
    }
}
