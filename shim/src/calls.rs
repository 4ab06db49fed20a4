//! The calls that the shim reads. All others, stop and list among them, go straight through.

mod create;
mod hints;
mod limits;
mod lost_namespace;
mod neighbours;
mod pull;
mod reconcile;
mod restore;
mod rewrite;
mod sandbox;
mod start;
mod status;
mod update;
mod verify;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::pods::PodWatch;
use cri_shim_oci::RunDir;
use http_body_util::Full;
use tokio::sync::Notify;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use tracing::warn;

use self::limits::Visits;
use self::neighbours::SharedStarts;
use self::pull::Pulls;
pub(crate) use self::pull::history_file;
use self::sandbox::Sandbox;
use self::status::Survey;
use crate::activity::{self, Call, Subject};
use crate::config::{Config, IsolationPolicy, LiveConfig, Mode};
use crate::daemon_state::{self, DaemonState};
use crate::features::{self, Features, Hosting};
use crate::holds::{Holds, lock};
use crate::keyed_locks::KeyedLocks;
use crate::metrics::{self, Event, Measured};
use crate::node::Node;
use crate::plans::{Planned, Plans};
use crate::proxy::{Reply, Request, Response, UnaryCall, Upstream};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::threads::{DISK, SERVICES, TEXT, Threads};

/// For the state files, so that `status` and a scrape get an answer while a disk hangs.
const POOLS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Shim {
    config: LiveConfig,
    is_measuring: bool,
    runtime: Arc<Runtime>,
    features: Features,
    hosting: Hosting,
    node: Arc<Node>,
    pods: Option<PodWatch>,
    run_dir: RunDir,
    plans: Arc<Plans>,
    /// Over the files in `run_dir`, by token or id.
    holds: Holds,
    /// By whole id. What it holds of a sandbox never changes.
    sandboxes: Mutex<HashMap<String, Sandbox>>,
    shared_starts: SharedStarts,
    visits: Visits,
    /// Serves the ImageService: the runtime, unless `image_endpoint` names another.
    images: Upstream,
    pulls: Pulls,
    survey: Survey,
    reconcile_soon: Notify,
    /// Whether the background pass has seen the runtime's containers yet.
    has_listed: AtomicBool,
    /// Whether some container's plan was made without its pod's manifest.
    awaits_pods: AtomicBool,
    /// Of background work, by name, so that work which hangs is not begun again.
    jobs: KeyedLocks<String>,
}

/// The method of a call to the CRI. Kubelets before 1.26 may speak v1alpha2, whose fields match.
fn cri_method(path: &str) -> Option<&str> {
    let versions = ["/runtime.v1.", "/runtime.v1alpha2."];
    versions
        .into_iter()
        .find_map(|version| path.strip_prefix(version))
}

impl Shim {
    pub(crate) fn new(live: LiveConfig, upstream: Upstream, images: Upstream) -> Self {
        let config = &*live.get();
        let runtime = Arc::new(Runtime::new(upstream, config.runtime));
        let node = Arc::new(Node::detect());
        let plans = Arc::new(Plans::new(config));
        let watch = |kubeconfig| {
            let (watch, following) = PodWatch::new(kubeconfig, config.pods.node_name());
            SERVICES.spawn(following);
            watch
        };
        Self {
            is_measuring: config.metrics_address.is_some(),
            features: Features::new(config, &runtime, &node, &plans),
            hosting: Hosting::start(config, &runtime),
            runtime,
            node,
            pods: config.pods.kubeconfig.clone().map(watch),
            run_dir: RunDir::new(&config.run_dir),
            plans,
            jobs: KeyedLocks::default(),
            holds: Holds::default(),
            sandboxes: Mutex::default(),
            shared_starts: SharedStarts::default(),
            visits: Visits::default(),
            images,
            pulls: Pulls::new(&live),
            survey: Survey::default(),
            reconcile_soon: Notify::new(),
            has_listed: AtomicBool::new(false),
            awaits_pods: AtomicBool::new(false),
            config: live,
        }
    }

    fn policy(&self) -> Arc<Config> {
        self.config.get()
    }

    pub(crate) fn reloaded(self: &Arc<Self>) {
        self.features.userns.reloaded();
        self.survey_handlers();
        self.reconcile_soon.notify_one();
    }

    pub(crate) async fn state(&self) -> DaemonState {
        let pools = timeout(POOLS_TIMEOUT, self.pools()).await;
        let (config_error, awaiting_restart) = self.config.caveats();
        DaemonState {
            version: env!("CARGO_PKG_VERSION").into(),
            config_error,
            config_copy_error: self.config.copy_error(),
            isolation_policy: IsolationPolicy::of(&self.policy()),
            unisolated_pods: self.features.userns.unisolated_pods(),
            awaiting_restart,
            pod_watch_is_failing: self.pods.as_ref().is_some_and(PodWatch::is_failing),
            calls_in_flight: activity::in_flight(),
            pools: pools.unwrap_or_default(),
        }
    }

    async fn pools(&self) -> Vec<features::Pool> {
        let alone = self.jobs.lock(&"pools".into()).await;
        let (policy, node) = (self.policy(), Arc::clone(&self.node));
        let ended = self.features.userns.ended_pods();
        let stock = self.hosting.stock().await;
        DISK.run(async move {
            let _alone = alone;
            features::pools(&policy, &node, stock, &ended)
        })
        .await
    }

    pub(crate) async fn route(
        self: Arc<Self>,
        request: Request,
        upstream: Upstream,
    ) -> Result<Response, Status> {
        let uri = request.uri().clone();
        if uri.path() == daemon_state::PATH {
            let state = serde_json::to_vec(&Box::pin(self.state()).await).unwrap_or_default();
            return Ok(Response::new(Body::new(Full::<bytes::Bytes>::from(state))));
        }
        let method = cri_method(uri.path()).unwrap_or_default();
        let label = metrics::method_label(method);
        let (call, measured) = (
            Call::begin(label),
            self.is_measuring.then(|| Measured::new(label)),
        );
        let upstream = match method.starts_with("ImageService/") {
            true => self.images.clone(),
            false => upstream,
        };
        let result = if is_read(method) {
            let (threads, method) = (threads_for(method), method.to_owned());
            let work = async move { self.read(&method, request, &upstream).await };
            // Boxed, so that the calls which only pass through do not carry this future's size.
            let work = Box::pin(call.clone().scope(work));
            match threads {
                Some(threads) => Box::pin(threads.run(work)).await,
                None => work.await,
            }
        } else if self.is_measuring {
            Box::pin(
                call.clone()
                    .scope(activity::forwarded(upstream.send(request))),
            )
            .await
        } else {
            return upstream.send(request).await;
        };
        match measured {
            Some(measured) => measured.follow(&call, result),
            None => result,
        }
    }

    async fn read(
        self: &Arc<Self>,
        method: &str,
        request: Request,
        upstream: &Upstream,
    ) -> Result<Response, Status> {
        let read = |request| {
            activity::waiting_for("the caller", UnaryCall::read(request, upstream.clone()))
        };
        let pass = |request| activity::forwarded(upstream.send(request));
        let answer = async {
            let reply = match method {
                "RuntimeService/RunPodSandbox" => {
                    Box::pin(self.run_sandbox(read(request).await?)).await
                }
                "RuntimeService/RestorePod" => {
                    Box::pin(self.restore_pod(read(request).await?)).await
                }
                "RuntimeService/CreateContainer" => {
                    Box::pin(self.create(read(request).await?)).await
                }
                "RuntimeService/StartContainer" => Box::pin(self.start(read(request).await?)).await,
                "RuntimeService/UpdateContainerResources" => {
                    Box::pin(self.update(read(request).await?)).await
                }
                "ImageService/PullImage" if self.pulls.are_read() => {
                    Box::pin(self.pulls.pull(read(request).await?)).await
                }
                "ImageService/ImageStatus" if self.pulls.reads_status(&request) => {
                    Box::pin(self.pulls.image_status(read(request).await?)).await
                }
                "RuntimeService/Status" => return Ok(self.status(pass(request)).await?),
                "ImageService/PullImage" | "ImageService/ImageStatus" => {
                    return Ok(pass(request).await?);
                }
                // The rest end something, whose files and reservations can then go.
                _ => {
                    let response = pass(request).await;
                    if method.ends_with("RemovePodSandbox") {
                        lock(&self.sandboxes).clear();
                    }
                    self.reconcile_soon.notify_one();
                    return Ok(response?);
                }
            };
            reply.map(Reply::into_response)
        };
        answer.await.map_err(|refusal| {
            if !matches!(refusal, Refusal::Status(_)) {
                metrics::count(Event::Refusal(Mode::Enforce));
                let (Subject { pod, container }, method) =
                    (activity::subject(), activity::method());
                warn!(
                    method,
                    pod,
                    container,
                    reason = refusal.to_string(),
                    "refused"
                );
            }
            refusal.into()
        })
    }

    /// The container with this id or prefix, if it has a plan.
    async fn planned(&self, id: &str) -> Result<Option<Planned>, Refusal> {
        if self.policy().is_off() && self.plans.are_none() {
            return Ok(None);
        }
        let Some(status) = self.runtime.container(id).await? else {
            return Ok(None);
        };
        Ok(self.plans.find(&status.id, &status.labels)?)
    }
}

/// Whether the shim does more with a call than to pass it on.
fn is_read(method: &str) -> bool {
    matches!(
        method,
        "RuntimeService/RunPodSandbox"
            | "RuntimeService/RestorePod"
            | "RuntimeService/StopPodSandbox"
            | "RuntimeService/RemovePodSandbox"
            | "RuntimeService/CreateContainer"
            | "RuntimeService/StartContainer"
            | "RuntimeService/UpdateContainerResources"
            | "RuntimeService/RemoveContainer"
            | "RuntimeService/Status"
            | "ImageService/PullImage"
            | "ImageService/ImageStatus"
    )
}

/// Stop, remove and Status stay on the proxy's thread, and so wait for no other.
fn threads_for(method: &str) -> Option<&'static Threads> {
    match method {
        "RuntimeService/StopPodSandbox"
        | "RuntimeService/RemovePodSandbox"
        | "RuntimeService/RemoveContainer"
        | "RuntimeService/Status" => None,
        "ImageService/PullImage" | "ImageService/ImageStatus" => Some(&TEXT),
        _ => Some(&DISK),
    }
}

async fn forward(call: UnaryCall) -> Result<Reply, Status> {
    activity::forwarded(call.forward()).await
}
