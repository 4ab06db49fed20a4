//! Which pod has which host ids.
//!
//! They are not in a [`Store`](super::store::Store): a range is a pod's through all of its
//! sandboxes, and the runtime's own record of a sandbox outranks the files.

mod allocations;
mod files;
mod listing;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use cri_shim_agent::policy::{Feature, Mode, Policy};
use cri_shim_agent::refusal::Kind;
use cri_shim_agent::userns::id_range::{HostIds, HostIdsRequest, IdRange, RangeAllocator};
use tokio::sync::Mutex;
use tonic::async_trait;

use self::allocations::Allocations;
use self::listing::{Lister, Listing};
use super::collector::Collector;
use super::pending::{PendingAllocation, Reservation};
use super::pool::{Holder, Pool};
use crate::activity::waiting_for;
use crate::config::Config;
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
    unisolated_pods: UnisolatedPods,
    ended_pods: HashSet<String>,
}

/// The running pods that lack the user namespace which the policy asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct UnisolatedPods {
    pub(crate) all: usize,
    /// Those of them for which it is only audited.
    pub(crate) audited: usize,
}

/// An audit decides as if it enforced, and from the same listing.
fn setting(policy: &Policy) -> (bool, Option<IdRange>) {
    let is_on = policy.mode_of(Feature::Userns) != Mode::Off;
    (is_on, policy.userns.pool)
}

/// The ids that the node's users have for namespaces of their own.
pub fn read_subordinate_ids() -> Result<Vec<HostIds>, CallError> {
    allocations::read_subordinate_ids(&SUBORDINATE_FILES.map(Into::into))
}

/// The ids that the running pods hold, by the runtime's account alone.
pub async fn held_by_running_pods(
    runtime: &Arc<Runtime>,
    policy: &Policy,
) -> Result<RangeAllocator, CallError> {
    let listing = Lister::new(Arc::clone(runtime)).take(policy).await?;
    let mut allocator = RangeAllocator::default();
    for held in listing.held_ids {
        allocator.insert(held);
    }
    Ok(allocator)
}

impl IdRanges {
    pub(crate) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        let dir = config.state_dir.join("id-ranges");
        Self {
            allocations: Allocations::new(dir, SUBORDINATE_FILES.map(Into::into).into()),
            turn: Mutex::default(),
            lister: Lister::new(Arc::clone(runtime)),
            first_listing: Mutex::default(),
            seen: std::sync::Mutex::default(),
        }
    }

    /// Keeps what is known of the pod from the collector while its sandbox is being made.
    pub(crate) fn begin(&self, pod: String) -> PendingAllocation {
        self.allocations.begin(pod)
    }

    /// The pod's range, which is on disk when this returns; `None` if the kubelet's ids stand.
    ///
    /// It decides from memory. Only the first decision, and a refusal, are worth listing all pods.
    pub(crate) async fn serve(
        &self,
        request: &HostIdsRequest,
        policy: &Policy,
        reservation: &mut Reservation,
    ) -> Result<Option<IdRange>, CallError> {
        reservation.add(self.begin(request.pod.clone()));
        self.list_once(policy).await?;
        if let Ok(served) = self.with(|all| all.serve(request)).await {
            return Ok(served);
        }
        self.catch_up(policy, Allocations::agree_with).await?;
        self.with(|all| {
            loop {
                match all.serve(request) {
                    Err(error)
                        if error.is(Kind::ResourceExhausted)
                            && request.pool.is_some_and(|pool| all.reclaim(pool)) => {}
                    served => return served,
                }
            }
        })
        .await
    }

    /// What [`Self::serve`] would answer if it had served the unisolated pods. It writes nothing.
    pub(crate) async fn preview(
        &self,
        request: &HostIdsRequest,
        policy: &Policy,
    ) -> Result<Option<IdRange>, CallError> {
        self.list_once(policy).await?;
        if let Ok(previewed) = self.with(|all| all.preview(request)).await {
            return Ok(previewed);
        }
        self.catch_up(policy, Allocations::take_in).await?;
        self.with(|all| all.preview(request)).await
    }

    /// The range that the pod has from an earlier sandbox. It writes nothing.
    pub(crate) async fn range_of(
        &self,
        pod: &str,
        policy: &Policy,
    ) -> Result<Option<IdRange>, CallError> {
        self.list_once(policy).await?;
        Ok(self.with(|all| all.range_of(pod)).await)
    }

    async fn list_once(&self, policy: &Policy) -> Result<(), CallError> {
        let _alone = self.first_listing.lock().await;
        if lock(&self.seen).under != Some(setting(policy)) {
            self.catch_up(policy, Allocations::take_in).await?;
        }
        Ok(())
    }

    async fn with<T>(&self, work: impl FnOnce(&Allocations) -> T) -> T {
        let _turn = waiting_for("the disk", self.turn.lock()).await;
        work(&self.allocations)
    }

    /// Lists the runtime's sandboxes, and hands the list to `merge`.
    async fn catch_up(
        &self,
        policy: &Policy,
        merge: fn(&Allocations, Listing),
    ) -> Result<(), CallError> {
        let listing = self.lister.take(policy).await?;
        let seen = Seen {
            under: Some(setting(policy)),
            unisolated_pods: UnisolatedPods {
                all: listing.unisolated.len(),
                audited: listing.audited,
            },
            ended_pods: &listing.pods - &listing.live_pods,
        };
        self.with(|all| merge(all, listing)).await;
        *lock(&self.seen) = seen;
        Ok(())
    }

    pub(crate) fn reloaded(&self) {
        lock(&self.seen).under = None;
    }

    pub(crate) async fn are_none(&self) -> bool {
        self.with(Allocations::is_empty).await.unwrap_or(false)
    }

    pub(crate) fn unisolated_pods(&self) -> UnisolatedPods {
        lock(&self.seen).unisolated_pods
    }

    /// The kubelet's ranges are listed too, and count as used where they fall within the pool.
    /// Those of pods that have ended do not, since the next pod can have them. A range that is
    /// larger than usual counts as several, so that a full pool shows as full.
    async fn pool(&self, config: &Config) -> Result<Pool, CallError> {
        let pool = config.userns.pool;
        let held_ids = self.with(Allocations::held_ids).await?;
        let ended = &lock(&self.seen).ended_pods;
        let live = held_ids.iter().filter(|held| !ended.contains(&held.pod));
        let used: BTreeSet<_> = live.map(|held| held.ids).collect();
        let share =
            |ids: HostIds| pool.map_or(1, |pool| ids.share_of(pool, config.userns.ids_per_pod));
        Ok(Pool {
            size: config.userns.capacity().map(|count| count as usize),
            used: used.into_iter().map(share).sum(),
            holders: held_ids
                .iter()
                .map(|held| Holder::new(&held.pod, held.ids))
                .collect(),
            ..Pool::default()
        })
    }
}

#[async_trait]
impl Collector for IdRanges {
    fn name(&self) -> &'static str {
        "userns"
    }

    async fn collect(&self, config: &Config) -> Result<(), CallError> {
        let policy = config.policy();
        let is_on = policy.mode_of(Feature::Userns) != Mode::Off && policy.userns.is_set();
        if is_on || !self.with(Allocations::is_empty).await? {
            self.catch_up(&policy, Allocations::agree_with).await?;
        }
        if !is_on {
            lock(&self.seen).unisolated_pods = UnisolatedPods::default();
        }
        Ok(())
    }

    async fn pools(&self, config: &Config) -> Vec<Pool> {
        let pool = Pool::named("id_ranges", self.pool(config).await);
        Vec::from_iter(Some(pool).filter(Pool::is_shown))
    }
}
