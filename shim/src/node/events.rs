//! Events on pods. They are queued and sent in the background, so no call waits for the API server.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use cri_shim_proto::cri::PodSandboxMetadata;
use http::header::CONTENT_TYPE;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::api_server::{self, Failure};
use super::pod_watch::failure;
use crate::config;
use crate::sync::lock;
use crate::threads::SERVICES;

/// More than these are dropped. With the pause, a node sends at most five a second.
const QUEUE: usize = 256;
const PAUSE: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The most that the API server takes as an Event's note.
const LONGEST_MESSAGE: usize = 1024;
const MOST_REMEMBERED: usize = 4096;

static EVENTS: OnceLock<Events> = OnceLock::new();

#[derive(Clone, Copy, Debug, Hash)]
pub enum Reason {
    LostToIsolation,
    PullProgress,
    PullStalled,
    Refused,
    WouldBeRefused,
}

struct Event {
    pod: PodSandboxMetadata,
    reason: Reason,
    message: String,
    time: SystemTime,
}

struct Events {
    queue: mpsc::Sender<Event>,
    hasher: RandomState,
    /// Until when each pod is not told of each reason again.
    quiet: Mutex<HashMap<u64, Instant>>,
}

impl Reason {
    /// The kubelet retries a refused pod every few seconds.
    fn quiet_for(self) -> Duration {
        Duration::from_secs(match self {
            Self::PullProgress | Self::PullStalled => 20,
            Self::Refused | Self::WouldBeRefused => 300,
            // As long as the API server keeps an Event by default.
            Self::LostToIsolation => 3600,
        })
    }
}

/// Without a kubeconfig, nothing is ever sent.
pub fn start(config: &config::Pods) {
    if let Some(kubeconfig) = config.kubeconfig.clone() {
        let (queue, queued) = mpsc::channel(QUEUE);
        EVENTS.get_or_init(|| Events {
            queue,
            hasher: RandomState::new(),
            quiet: Mutex::default(),
        });
        SERVICES.spawn(send_all(kubeconfig, config.node_name(), queued));
    }
}

/// `about` is a container or an image. Each is limited by itself.
pub fn report(pod: &PodSandboxMetadata, about: &str, reason: Reason, message: &str) {
    let Some(events) = EVENTS
        .get()
        .filter(|_| !pod.name.is_empty() && !pod.namespace.is_empty())
    else {
        return;
    };
    let (key, now) = (
        events.hasher.hash_one((&pod.uid, about, reason)),
        Instant::now(),
    );
    let mut quiet = lock(&events.quiet);
    quiet.retain(|_, until| now < *until);
    if quiet.contains_key(&key) || quiet.len() >= MOST_REMEMBERED {
        return;
    }
    let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
    if events
        .queue
        .try_send(Event {
            pod: pod.clone(),
            reason,
            message,
            time: SystemTime::now(),
        })
        .is_ok()
    {
        quiet.insert(key, now + reason.quiet_for());
    }
}

async fn send_all(kubeconfig: PathBuf, node: String, mut queued: mpsc::Receiver<Event>) {
    let mut is_failing = false;
    while let Some(event) = queued.recv().await {
        let send = async {
            Ok::<_, Failure>(
                api_server::client(&kubeconfig)
                    .await?
                    .request_text(event.request(&node)?)
                    .await?,
            )
        };
        let sent = timeout(TIMEOUT, send)
            .await
            .unwrap_or_else(|_| Err("it does not answer".into()));
        if let (Err(error), false) = (&sent, is_failing) {
            warn!(
                reason = failure::describe(&**error),
                "cannot send Events to the API server"
            );
        }
        is_failing = sent.is_err();
        sleep(PAUSE).await;
    }
}

impl Event {
    fn request(&self, node: &str) -> Result<http::Request<Vec<u8>>, Failure> {
        let PodSandboxMetadata {
            name,
            uid,
            namespace,
        } = &self.pod;
        let time = humantime::format_rfc3339_seconds(self.time).to_string();
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "cri-shim-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
            "type": if matches!(self.reason, Reason::PullProgress) { "Normal" } else { "Warning" },
            "reason": format!("{:?}", self.reason),
            "message": self.message,
            "source": {"component": "cri-shim", "host": node},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        });
        let namespace =
            percent_encoding::utf8_percent_encode(namespace, percent_encoding::NON_ALPHANUMERIC);
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/events"));
        Ok(request
            .header(CONTENT_TYPE, "application/json")
            .body(serde_json::to_vec(&event)?)?)
    }
}
