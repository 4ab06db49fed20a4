//! The pulls in flight. They are looked at once a second, and not at all while there are none.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use cri_shim_agent::pull::progress::{Phase, Progress, Seen};
use cri_shim_agent::text::size;
use cri_shim_proto::cri::PodSandboxMetadata;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::events::{self, Reason};
use super::runtime::{Downloads, Runtime};
use crate::metrics::{self, Event};
use crate::sync::lock;
use crate::threads::SERVICES;

const INTERVAL: Duration = Duration::from_secs(1);
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before the next Event doubles from the one to the other.
const FIRST_EVENT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// One pull, as `cri-shim status` shows it. What the runtime does not show is null.
#[derive(Clone, Serialize, Deserialize)]
pub struct PullInProgress {
    pub image: String,
    /// `namespace/name`, or empty.
    pub pod: String,
    pub seconds: u64,
    pub phase: Option<Phase>,
    pub bytes_done: Option<u64>,
    pub bytes_total: Option<u64>,
    pub bytes_per_second: Option<u64>,
    pub(crate) stalled: bool,
}

struct Pull {
    /// Without secrets.
    image: String,
    pod: PodSandboxMetadata,
    began: (Instant, SystemTime),
    progress: Progress,
    next_event: Duration,
    was_stalled: bool,
}

#[derive(Default)]
struct Table {
    pulls: BTreeMap<u64, Pull>,
    last_key: u64,
    is_watched: bool,
}

pub(crate) struct PullsInProgress {
    /// `None` where another service does the pulling.
    runtime: Option<Arc<Runtime>>,
    table: Mutex<Table>,
}

/// Listed for as long as it lives. Unless it is told otherwise, it ends as cancelled.
pub struct Listed<'a> {
    all: &'a PullsInProgress,
    key: u64,
    pub result: &'static str,
}

impl PullInProgress {
    /// Its phase, or that it is stalled.
    pub fn state(&self) -> &'static str {
        if self.stalled {
            "stalled"
        } else {
            self.phase.map_or("in progress", Phase::name)
        }
    }
}

impl fmt::Display for PullInProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} after {} s", self.state(), self.seconds)?;
        if let Some((done, total)) = self.bytes_done.zip(self.bytes_total) {
            write!(f, ", {} of {}", size(done), size(total))?;
        }
        match self
            .bytes_per_second
            .filter(|_| self.phase == Some(Phase::Downloading))
        {
            Some(rate) => write!(f, ", at {}/s", size(rate)),
            None => Ok(()),
        }
    }
}

impl Pull {
    fn describe(&self) -> PullInProgress {
        let bytes = self.progress.bytes();
        let now = Instant::now();
        PullInProgress {
            image: self.image.clone(),
            pod: if self.pod.name.is_empty() {
                String::new()
            } else {
                format!("{}/{}", self.pod.namespace, self.pod.name)
            },
            seconds: (now - self.began.0).as_secs(),
            phase: self.progress.phase(),
            bytes_done: bytes.map(|bytes| bytes.done),
            bytes_total: bytes.map(|bytes| bytes.total),
            bytes_per_second: self.progress.bytes_per_second(),
            stalled: self.progress.stalled_for(now).is_some(),
        }
    }

    fn announce(&mut self) {
        let shown = self.describe();
        let age = self.began.0.elapsed();
        let has_stalled = shown.stalled && !self.was_stalled;
        self.was_stalled = shown.stalled;
        if has_stalled {
            metrics::count(Event::PullStall);
            warn!(
                image = shown.image,
                pod = shown.pod,
                progress = shown.to_string(),
                "a pull has stalled"
            );
        } else if age < self.next_event {
            return;
        }
        self.next_event = age + age.min(LONGEST_PAUSE);
        let (reason, advice) = if shown.stalled {
            (
                Reason::PullStalled,
                "; nothing has arrived for a minute, so check the registry and the network",
            )
        } else {
            (Reason::PullProgress, "")
        };
        events::report(
            &self.pod,
            &self.image,
            reason,
            &format!("Pulling image \"{}\": {shown}{advice}", self.image),
        );
    }
}

impl PullsInProgress {
    pub(crate) fn new(runtime: Option<Arc<Runtime>>) -> Self {
        Self {
            runtime,
            table: Mutex::default(),
        }
    }

    pub(crate) fn begin(self: &Arc<Self>, image: String, pod: PodSandboxMetadata) -> Listed<'_> {
        let began = (Instant::now(), SystemTime::now());
        let mut table = lock(&self.table);
        table.last_key += 1;
        let key = table.last_key;
        table.pulls.insert(
            key,
            Pull {
                image,
                pod,
                began,
                progress: Progress::new(began.0),
                next_event: FIRST_EVENT,
                was_stalled: false,
            },
        );
        if !std::mem::replace(&mut table.is_watched, true) {
            SERVICES.spawn(Arc::clone(self).watch());
        }
        Listed {
            all: self,
            key,
            result: "cancelled",
        }
    }

    /// The oldest first.
    pub(crate) fn list(&self) -> Vec<PullInProgress> {
        lock(&self.table)
            .pulls
            .values()
            .map(Pull::describe)
            .collect()
    }

    async fn watch(self: Arc<Self>) {
        let mut downloads = Downloads::default();
        loop {
            sleep(INTERVAL).await;
            let pulls = {
                let mut table = lock(&self.table);
                table.is_watched = !table.pulls.is_empty();
                Vec::from_iter(
                    table
                        .pulls
                        .iter()
                        .map(|(&key, pull)| (key, pull.image.clone(), pull.began.1)),
                )
            };
            if pulls.is_empty() {
                return;
            }
            let asked = Vec::from_iter(
                pulls
                    .iter()
                    .map(|(_, image, began)| (image.as_str(), *began)),
            );
            let seen = self.look(&mut downloads, &asked).await;
            let mut table = lock(&self.table);
            for (index, (key, ..)) in pulls.iter().enumerate() {
                if let Some(pull) = table.pulls.get_mut(key) {
                    pull.progress.record(
                        seen.get(index).copied().unwrap_or(Seen::Nothing),
                        Instant::now(),
                    );
                    pull.announce();
                }
            }
        }
    }

    /// Empty if the runtime cannot be asked.
    async fn look(&self, downloads: &mut Downloads, pulls: &[(&str, SystemTime)]) -> Vec<Seen> {
        let Some(runtime) = &self.runtime else {
            return Vec::new();
        };
        let looked = timeout(LOOK_TIMEOUT, downloads.look(runtime, pulls))
            .await
            .ok();
        let looked = looked.and_then(|looked| {
            looked
                .inspect_err(|status| {
                    debug!(
                        reason = status.message(),
                        "cannot see how far pulls have come"
                    )
                })
                .ok()
        });
        looked.unwrap_or_default()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let Some(pull) = lock(&self.all.table).pulls.remove(&self.key) else {
            return;
        };
        metrics::time_pull(self.result, pull.began.0.elapsed());
        let shown = pull.describe();
        if self.result != "succeeded" && shown.seconds > 0 {
            info!(
                image = shown.image,
                pod = shown.pod,
                result = self.result,
                progress = shown.to_string(),
                "a pull ended early"
            );
        }
    }
}
