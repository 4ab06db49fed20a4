//! The calls that the shim reads. All others, stop and list among them, go straight through.

mod create;
mod hints;
mod limits;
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
use std::sync::{Arc, Mutex};

use cri_shim_agent::pods::PodWatch;
use cri_shim_oci::plan::PLAN_LABEL;
use cri_shim_oci::{BadName, PlanToken, RunDir, RuntimeId};
use http_body_util::Full;
use tokio::sync::Notify;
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
use crate::config::{Config, LiveConfig, Mode};
use crate::daemon_state::{self, DaemonState};
use crate::features::{self, Features, Hosting};
use crate::holds::{Holds, lock};
use crate::metrics::{self, Event, Measured};
use crate::node::Node;
use crate::proxy::{Reply, Request, Response, UnaryCall, Upstream};
use crate::refusal::{Refusal, blocking};
use crate::runtime::{Labels, Runtime};

pub(crate) struct Shim {
    config: LiveConfig,
    is_measuring: bool,
    runtime: Arc<Runtime>,
    features: Features,
    hosting: Hosting,
    node: Arc<Node>,
    pods: Option<PodWatch>,
    run_dir: RunDir,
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
}

/// A container that has a plan.
pub(crate) struct Planned {
    pub(crate) id: RuntimeId,
    pub(crate) token: PlanToken,
    labels: Labels,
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
        let run_dir = RunDir::new(&config.run_dir);
        if let Err(error) = run_dir.prepare() {
            warn!(%error, "containers that need a plan will be refused");
        }
        let watch = |kubeconfig| PodWatch::start(kubeconfig, config.pods.node_name());
        Self {
            is_measuring: config.metrics_address.is_some(),
            features: Features::new(config, &runtime, &node),
            hosting: Hosting::start(config, &runtime),
            runtime,
            node,
            pods: config.pods.kubeconfig.clone().map(watch),
            run_dir,
            holds: Holds::default(),
            sandboxes: Mutex::default(),
            shared_starts: SharedStarts::default(),
            visits: Visits::default(),
            images,
            pulls: Pulls::new(&live),
            survey: Survey::default(),
            reconcile_soon: Notify::new(),
            config: live,
        }
    }

    fn policy(&self) -> Arc<Config> {
        self.config.get()
    }

    pub(crate) fn reloaded(self: &Arc<Self>) {
        self.features.reloaded();
        self.survey_handlers();
        self.reconcile_soon.notify_one();
    }

    pub(crate) async fn state(&self) -> DaemonState {
        let (policy, node, stock) = (
            self.policy(),
            Arc::clone(&self.node),
            self.hosting.stock().await,
        );
        let pools = blocking(move || features::pools(&policy, &node, stock)).await;
        let (config_error, awaiting_restart) = self.config.caveats();
        DaemonState {
            version: env!("CARGO_PKG_VERSION").into(),
            config_error,
            awaiting_restart,
            pod_watch_is_failing: self.pods.as_ref().is_some_and(PodWatch::is_failing),
            calls_in_flight: activity::in_flight(),
            pools: pools.unwrap_or_default(),
        }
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
            true => &self.images,
            false => &upstream,
        };
        let result = if is_read(method) {
            // Boxed, so that the calls which only pass through do not carry this future's size.
            Box::pin(call.scope(self.read(method, request, upstream))).await
        } else if self.is_measuring {
            Box::pin(call.scope(activity::forwarded(upstream.send(request)))).await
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
        let Some(status) = self.runtime.container(id).await? else {
            return Ok(None);
        };
        Ok(Planned::find(&self.run_dir, &status.id, &status.labels)?)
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

async fn forward(call: UnaryCall) -> Result<Reply, Status> {
    activity::forwarded(call.forward()).await
}

impl Planned {
    /// By its label or, for one that was given a plan while it ran, by its binding.
    pub(crate) fn find(
        run_dir: &RunDir,
        id: &str,
        labels: &Labels,
    ) -> Result<Option<Self>, BadName> {
        let token = match labels.get(PLAN_LABEL) {
            Some(token) => Some(token.parse()?),
            None => id.parse().ok().and_then(|id| run_dir.binding(&id).ok()?),
        };
        let planned = |token| {
            let (id, labels) = (id.parse()?, labels.clone());
            Ok(Self { id, token, labels })
        };
        token.map(planned).transpose()
    }
}
