//! A pod as the watcher holds it: its facts, and the two keys that place it in the watch.

use std::borrow::Cow;
use std::sync::Arc;

use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::Pod;
use kube::core::{NamespaceResourceScope, ObjectMeta, Resource};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Clone, Debug)]
pub(super) struct WatchedPod {
    metadata: ObjectMeta,
    /// An unreadable manifest is an error here and not in the list, which it would fail as a whole.
    pub(super) facts: Result<Arc<PodFacts>, String>,
}

impl WatchedPod {
    pub(super) fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }
}

impl<'de> Deserialize<'de> for WatchedPod {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let object = Value::deserialize(input)?;
        let text = |key: &str| object["metadata"][key].as_str().map(str::to_owned);
        let metadata = ObjectMeta {
            uid: text("uid"),
            resource_version: text("resourceVersion"),
            ..ObjectMeta::default()
        };
        let facts = match Pod::deserialize(&object) {
            Ok(pod) => Ok(Arc::new(pod.facts())),
            Err(error) => Err(error.to_string()),
        };
        Ok(Self { metadata, facts })
    }
}

impl Resource for WatchedPod {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Pod".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "pods".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
