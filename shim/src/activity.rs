//! The calls in flight: since when, about what, and whom each waits for.

use std::borrow::Cow;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_agent::text::brief;
use serde::{Deserialize, Serialize};
use slab::Slab;

use crate::sync::lock;

const RUNTIME: &str = "the runtime";

static CALLS: Mutex<Calls> = Mutex::new(Calls {
    in_flight: Slab::new(),
    last_began: None,
});

static KUBELET_CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

tokio::task_local! {
    /// The call that this task works on.
    static CURRENT: Call;
}

struct Calls {
    in_flight: Slab<Entry>,
    last_began: Option<Instant>,
}

struct Entry {
    method: &'static str,
    began: Instant,
    subject: Subject,
    waits_for: Cow<'static, str>,
    /// It is between two `await`s, where only a disk can keep it long.
    is_on_a_thread: bool,
    /// How long the runtime had the caller's own request.
    forwarded: Option<Duration>,
}

/// Either part is empty until it is known.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Subject {
    pub pod: String,
    pub container: String,
    #[serde(skip)]
    pub pod_uid: String,
}

/// One call as `cri-shim status` shows it.
#[derive(Serialize, Deserialize)]
pub struct InFlight {
    pub method: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub seconds: f64,
    pub waits_for: String,
}

/// Listed for as long as it lives.
#[derive(Clone)]
pub(crate) struct Call(Arc<Key>);

struct Key(usize);

impl Call {
    pub(crate) fn begin(method: &'static str) -> Self {
        let began = Instant::now();
        let mut calls = lock(&CALLS);
        calls.last_began = Some(began);
        Self(Arc::new(Key(calls.in_flight.insert(Entry {
            method,
            began,
            subject: Subject::default(),
            waits_for: RUNTIME.into(),
            is_on_a_thread: false,
            forwarded: None,
        }))))
    }

    /// Within `work`, the functions of this module are about this call.
    pub(crate) fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), work)
    }

    /// The time so far, and the runtime's part of it if the request was forwarded.
    pub(crate) fn times(&self) -> (Duration, Option<Duration>) {
        let entry = &lock(&CALLS).in_flight[self.0.0];
        (entry.began.elapsed(), entry.forwarded)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        lock(&CALLS).in_flight.remove(self.0);
    }
}

/// `None` outside of a call, as in the background.
fn with_current<T>(work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
    let key = CURRENT.try_with(|call| call.0.0).ok()?;
    lock(&CALLS).in_flight.get_mut(key).map(work)
}

/// Lets `work`, which is to run on another thread, be about the current call.
pub(crate) fn on_a_thread<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CURRENT.get().scope(async move {
        let mut work = pin!(work);
        poll_fn(|context| {
            with_current(|entry| entry.is_on_a_thread = true);
            let polled = work.as_mut().poll(context);
            with_current(|entry| entry.is_on_a_thread = false);
            polled
        })
        .await
    })
}

pub(crate) fn method() -> &'static str {
    with_current(|entry| entry.method).unwrap_or_default()
}

pub fn subject() -> Subject {
    with_current(|entry| entry.subject.clone()).unwrap_or_default()
}

pub(crate) fn is_about(pod: &str, pod_uid: &str, container: &str) {
    let [pod, pod_uid, container] = [pod, pod_uid, container].map(|name| brief(name).into());
    with_current(|entry| {
        entry.subject = Subject {
            pod,
            container,
            pod_uid,
        }
    });
}

/// Names whom `work` waits for. Unless told, a call waits for the runtime.
pub async fn waiting_for<T>(
    party: impl Into<Cow<'static, str>>,
    work: impl Future<Output = T>,
) -> T {
    let before = with_current(|entry| std::mem::replace(&mut entry.waits_for, party.into()));
    let result = work.await;
    with_current(|entry| entry.waits_for = before.unwrap_or_default());
    result
}

/// Counts the time of `forwarding` as the runtime's. The shim's own questions count as the shim's.
pub(crate) async fn forwarded<T>(forwarding: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let result = forwarding.await;
    with_current(|entry| entry.forwarded = Some(began.elapsed()));
    result
}

/// The longest-waiting first.
pub(crate) fn in_flight() -> Vec<InFlight> {
    let describe = |(_, entry): (usize, &Entry)| InFlight {
        method: entry.method.to_owned(),
        subject: entry.subject.clone(),
        seconds: entry.began.elapsed().as_secs_f64(),
        waits_for: if entry.is_on_a_thread {
            "the disk".into()
        } else {
            entry.waits_for.to_string()
        },
    };
    let mut calls: Vec<_> = lock(&CALLS).in_flight.iter().map(describe).collect();
    calls.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    calls
}

/// Counted for as long as it lives. Health checks and crictl call the shim too, so calls alone do
/// not show that the kubelet does.
pub(crate) struct KubeletConnection(());

impl KubeletConnection {
    /// `None` if the process is no kubelet, and holds none.
    pub(crate) fn of(pid: i32) -> Option<Self> {
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
        ["kubelet", "kubelite", "k3s"]
            .iter()
            .any(|start| name.starts_with(start))
            .then(|| {
                KUBELET_CONNECTIONS.fetch_add(1, Ordering::Relaxed);
                Self(())
            })
    }
}

impl Drop for KubeletConnection {
    fn drop(&mut self) {
        KUBELET_CONNECTIONS.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(crate) fn kubelet_connections() -> usize {
    KUBELET_CONNECTIONS.load(Ordering::Relaxed)
}

pub(crate) fn last_call() -> Option<Instant> {
    lock(&CALLS).last_began
}
