//! Events on pods. They are queued and sent in the background, so no call waits for the API server.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use cri_shim_agent::pod::Pod;
use cri_shim_proto::cri::PodSandboxMetadata;
use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::warn;

use super::api_server::{ApiServer, describe, is_namespace};
use crate::sync::lock;
use crate::threads::SERVICES;

/// More than these are dropped. With the pause, a node sends at most five a second.
const QUEUE: usize = 256;
const PAUSE: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The API server takes no longer note in an Event.
const LONGEST_MESSAGE: usize = 1024;
const MOST_REMEMBERED: usize = 4096;

static EVENTS: OnceLock<Events> = OnceLock::new();

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum Reason {
    LostToIsolation,
    PrivilegedInPod,
    PullProgress,
    PullStalled,
    Refused,
    WouldBeRefused,
}

struct Event {
    pod: PodSandboxMetadata,
    reason: Reason,
    message: String,
    time: Timestamp,
}

struct Events {
    queue: mpsc::Sender<Event>,
    hasher: RandomState,
    /// An Event with one of these hashes is not sent again before its time.
    quiet: Mutex<HashMap<u64, Instant>>,
}

impl Reason {
    fn event_type(self) -> &'static str {
        match self {
            Self::PrivilegedInPod | Self::PullProgress => "Normal",
            _ => "Warning",
        }
    }

    /// The kubelet retries a refused pod every few seconds.
    fn quiet_for(self) -> Duration {
        Duration::from_secs(match self {
            Self::PullProgress | Self::PullStalled => 20,
            Self::Refused | Self::WouldBeRefused => 300,
            // The API server keeps an Event this long by default.
            Self::LostToIsolation | Self::PrivilegedInPod => 3600,
        })
    }
}

/// Unless this is called, nothing is ever sent.
pub(crate) fn start(server: ApiServer) {
    let (queue, queued) = mpsc::channel(QUEUE);
    EVENTS.get_or_init(|| Events {
        queue,
        hasher: RandomState::new(),
        quiet: Mutex::default(),
    });
    SERVICES.spawn(send_all(server, queued));
}

/// The same as [`report`], for a pod that a decision is about.
pub(crate) fn report_on(pod: &Pod, container: &str, reason: Reason, message: &str) {
    if let Some(metadata) = &pod.config.metadata {
        report(metadata, container, reason, message);
    }
}

/// `about` is a container or an image. Each is limited by itself.
pub(crate) fn report(pod: &PodSandboxMetadata, about: &str, reason: Reason, message: &str) {
    let Some(events) = EVENTS.get() else {
        return;
    };
    if pod.name.is_empty() || !is_namespace(&pod.namespace) {
        return;
    }
    let key = events.hasher.hash_one((&pod.uid, about, reason));
    let now = Instant::now();
    let mut quiet = lock(&events.quiet);
    quiet.retain(|_, until| now < *until);
    if quiet.contains_key(&key) || quiet.len() >= MOST_REMEMBERED {
        return;
    }
    let event = Event {
        pod: pod.clone(),
        reason,
        message: message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned(),
        time: Timestamp::now(),
    };
    if events.queue.try_send(event).is_ok() {
        quiet.insert(key, now + reason.quiet_for());
    }
}

async fn send_all(server: ApiServer, mut queued: mpsc::Receiver<Event>) {
    let mut is_failing = false;
    while let Some(event) = queued.recv().await {
        let namespace = event.pod.namespace.clone();
        let object = event.into_object(&server.node_name);
        let send = |client| async move {
            let events = Api::namespaced(client, &namespace);
            Ok(events.create(&PostParams::default(), &object).await?)
        };
        let sent = server.call(TIMEOUT, send).await;
        if let Err(error) = &sent
            && !is_failing
        {
            let reason = describe(&**error);
            warn!(reason, "cannot send Events to the API server");
        }
        is_failing = sent.is_err();
        sleep(PAUSE).await;
    }
}

impl Event {
    fn into_object(self, node: &str) -> core::Event {
        core::Event {
            metadata: ObjectMeta {
                generate_name: Some("cri-shim-".into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(self.pod.namespace),
                name: Some(self.pod.name),
                uid: Some(self.pod.uid),
                ..ObjectReference::default()
            },
            type_: Some(self.reason.event_type().into()),
            reason: Some(format!("{:?}", self.reason)),
            message: Some(self.message),
            source: Some(EventSource {
                component: Some("cri-shim".into()),
                host: Some(node.into()),
            }),
            first_timestamp: Some(Time(self.time)),
            last_timestamp: Some(Time(self.time)),
            count: Some(1),
            ..core::Event::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_namespace_goes_into_the_url() {
        let names = ["tenant-1", "", "..", "a/pods?x="];
        assert_eq!(names.map(is_namespace), [true, false, false, false]);
    }

    #[test]
    fn an_event_names_its_pod_and_its_node() {
        let event = Event {
            pod: PodSandboxMetadata {
                name: "web".into(),
                uid: "u1".into(),
                namespace: "shop".into(),
            },
            reason: Reason::Refused,
            message: "why".into(),
            time: Timestamp::from_millisecond(1500).unwrap(),
        };
        let expected = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "cri-shim-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": "shop", "name": "web", "uid": "u1"},
            "type": "Warning",
            "reason": "Refused",
            "message": "why",
            "source": {"component": "cri-shim", "host": "n1"},
            "firstTimestamp": "1970-01-01T00:00:01Z",
            "lastTimestamp": "1970-01-01T00:00:01Z",
            "count": 1,
        });
        assert_eq!(json!(event.into_object("n1")), expected);
    }
}
