//! Removes the plans, bindings and receipts of containers and sandboxes that are gone.
//!
//! The shim remembers which tokens and ids have files, so that a removal touches only its own. The
//! sweep of each minute finds the files that others have written.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use cri_shim_agent::gc::UNKNOWN_OUTCOME_GRACE;
use cri_shim_agent::plan::PLAN_LABEL;
use cri_shim_oci::{PlanToken, RuntimeId, state_file};
use cri_shim_proto::cri::Container;
use tracing::warn;

use super::{Plans, stem_of};
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::{RuntimeSnapshot, is_running};
use crate::sync::lock;

/// The tokens and ids that have a file in `run_dir`, or a plan in memory. The id of a container
/// without a label comes with the token of its plan, once that has been looked up.
pub(super) type Index = HashMap<String, Option<PlanToken>>;

impl Plans {
    pub(super) fn remember(&self, stem: String) {
        lock(&self.index).entry(stem).or_default();
    }

    /// Removes the known files of what is gone. Returns the snapshot, if there was need of one.
    pub async fn collect(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
    ) -> Result<Option<Arc<RuntimeSnapshot>>, CallError> {
        // Directories that are believed to be empty cost nothing to list.
        if lock(&self.index).is_empty() {
            self.read_index()?;
        }
        self.collect_indexed(runtime).await
    }

    /// Does the same for all files, whoever wrote them.
    pub(crate) async fn sweep(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
    ) -> Result<Option<Arc<RuntimeSnapshot>>, CallError> {
        self.read_index()?;
        self.collect_indexed(runtime).await
    }

    /// Looks for the plan of one running container, since a wipe takes them all.
    pub(crate) fn seem_wiped(&self, containers: &[Container]) -> bool {
        let running = containers.iter().filter(|container| is_running(container));
        let mut tokens = running.filter_map(|container| container.labels.get(PLAN_LABEL));
        let stored = tokens.find(|token| lock(&self.index).contains_key(*token));
        stored.is_some_and(|token| !self.has_files(token))
    }

    pub(super) fn has_files(&self, stem: &str) -> bool {
        let Ok(stem) = stem.parse() else {
            return false;
        };
        self.run_dir
            .files_of(&stem)
            .iter()
            .any(|file| file.exists())
    }

    fn read_index(&self) -> Result<(), CallError> {
        // What is written during the listing may be missing from it, and must stay in the index.
        let mut vanished: HashSet<String> = lock(&self.index).keys().cloned().collect();
        for id in lock(&self.in_memory).keys() {
            vanished.remove(id.as_str());
        }
        let mut has_strays = false;
        for file in self.run_dir.files()? {
            let stem = stem_of(&file);
            if stem.parse::<RuntimeId>().is_ok() {
                vanished.remove(stem);
                self.remember(stem.to_owned());
            } else {
                has_strays = true;
            }
        }
        lock(&self.index).retain(|stem, _| !vanished.contains(stem));
        // A wrapper may have been killed while it wrote a receipt.
        if has_strays
            && let Err(error) =
                state_file::remove_unfinished(self.run_dir.path(), UNKNOWN_OUTCOME_GRACE)
        {
            warn!(%error, "cannot remove an unfinished file");
        }
        Ok(())
    }

    async fn collect_indexed(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
    ) -> Result<Option<Arc<RuntimeSnapshot>>, CallError> {
        if lock(&self.index).is_empty() {
            return Ok(None);
        }
        let snapshot = runtime.snapshot().await?;
        let containers = snapshot.containers().await?;
        let bound = Vec::from_iter(containers.iter().filter_map(|c| self.unlabelled_token(c)));
        let mut listed: HashSet<&String> = bound.iter().collect();
        listed.extend(snapshot.sandboxes.iter().map(|sandbox| &sandbox.id));
        for container in containers {
            listed.insert(&container.id);
            listed.extend(container.labels.get(PLAN_LABEL));
        }

        let mut index = lock(&self.index);
        let is_listed = |stem: &String| listed.contains(stem);
        let stems = index.keys().cloned();
        let expired = self.pending.expired(stems, is_listed, snapshot.asked_at);
        for stem in &expired {
            index.remove(stem);
        }
        drop(index);
        self.remove(
            expired
                .iter()
                .filter_map(|stem| stem.parse().ok())
                .collect(),
        );
        Ok(Some(snapshot))
    }

    /// The token of a container that has a plan and no label. Its binding is read only once.
    fn unlabelled_token(&self, container: &Container) -> Option<String> {
        if container.labels.contains_key(PLAN_LABEL) {
            return None;
        }
        let known = *lock(&self.index).get(&container.id)?;
        if let Some(token) = known {
            return Some(token.to_string());
        }
        let token = self.find(&container.id, &container.labels).ok()??.token;
        lock(&self.index).insert(container.id.clone(), Some(token));
        Some(token.to_string())
    }

    fn remove(self: &Arc<Self>, mut stems: Vec<RuntimeId>) {
        for stem in &stems {
            lock(&self.in_memory).remove(stem);
        }
        let mut files = stems.iter().flat_map(|stem| self.run_dir.files_of(stem));
        // The next sweep finds whatever is left.
        if let Err(error) = files.try_for_each(|file| state_file::remove(&file)) {
            warn!(%error, "cannot reconcile");
        }
        stems.retain(|stem| stem.as_str().parse::<PlanToken>().is_ok());
        if !stems.is_empty() {
            self.remove_copies_soon(stems);
        }
    }
}
