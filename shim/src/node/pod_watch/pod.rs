//! A pod as the watcher holds it: what the shim keeps of it, and the two keys that place it in the watch.

use std::borrow::Cow;
use std::sync::Arc;

use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::{Pod, is_static};
use cri_shim_agent::userns::condition::Condition;
use cri_shim_proto::cri::PodSandboxMetadata;
use kube::core::{NamespaceResourceScope, ObjectMeta, Resource};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Debug)]
pub(crate) struct KnownPod {
    pub(crate) metadata: PodSandboxMetadata,
    pub(crate) facts: Arc<PodFacts>,
    /// It mirrors a static pod, whose sandbox has another UID.
    pub(crate) is_mirror: bool,
    /// The shim's own, as the API server has it.
    pub(crate) condition: Option<Condition>,
}

#[derive(Clone, Debug)]
pub(super) struct WatchedPod {
    metadata: ObjectMeta,
    /// An unreadable manifest is an error here and not in the list, which it would fail as a whole.
    pub(super) known: Result<Arc<KnownPod>, String>,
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
        let known = match Pod::deserialize(&object) {
            Ok(pod) => Ok(Arc::new(KnownPod {
                metadata: PodSandboxMetadata {
                    name: text("name").unwrap_or_default(),
                    uid: text("uid").unwrap_or_default(),
                    namespace: text("namespace").unwrap_or_default(),
                },
                facts: Arc::new(pod.facts()),
                is_mirror: is_static(&pod.metadata.annotations),
                condition: Condition::in_pod(&object),
            })),
            Err(error) => Err(error.to_string()),
        };
        Ok(Self { metadata, known })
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
