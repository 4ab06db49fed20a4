//! Watches, and a copy in memory of what one has shown.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::mem;

use futures_util::stream::{BoxStream, StreamExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

/// It never ends. A failure is logged and yields `None`, and the watch then waits longer and longer.
pub(super) fn watch<K>(
    api: Api<K>,
    selection: watcher::Config,
) -> BoxStream<'static, Option<Event<K>>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let logged = |event: watcher::Result<Event<K>>| {
        event
            .inspect_err(|error| println!("cannot watch {}: {error}", K::plural(&())))
            .ok()
    };
    watcher(api, selection)
        .default_backoff()
        .map(logged)
        .boxed()
}

pub(super) fn named(name: &str) -> watcher::Config {
    // The server's cache has an index by name.
    watcher::Config::default()
        .fields(&format!("metadata.name={name}"))
        .any_semantic()
}

/// What is kept of each object, by its name.
pub(super) struct Mirror<V> {
    pub(super) items: BTreeMap<String, V>,
    /// The list that is arriving.
    listed: BTreeMap<String, V>,
    /// Whether the first list has arrived.
    pub(super) is_complete: bool,
}

impl<V> Default for Mirror<V> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            listed: BTreeMap::new(),
            is_complete: false,
        }
    }
}

impl<V> Mirror<V> {
    pub(super) fn take<K: Resource>(&mut self, event: Event<K>, keep: impl FnOnce(K) -> V) {
        match event {
            Event::Init => self.listed.clear(),
            Event::InitApply(object) => drop(self.listed.insert(object.name_any(), keep(object))),
            Event::InitDone => {
                self.items = mem::take(&mut self.listed);
                self.is_complete = true;
            }
            Event::Apply(object) => drop(self.items.insert(object.name_any(), keep(object))),
            Event::Delete(object) => drop(self.items.remove(&object.name_any())),
        }
    }
}
