//! PullImage and ImageStatus: name the cause of a failure, and keep secrets out of errors.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use cri_shim_agent::policy::Mode;
use cri_shim_agent::pull::{Attempts, Cause, Credentials, Failure, Redactor, Sent};
use cri_shim_proto::cri::{AuthConfig, ImageSpec, ImageStatusRequest, PullImageRequest};
use tokio::time::timeout;
use tonic::{Code, Status};
use tracing::{debug, info};

use crate::activity;
use crate::config::LiveConfig;
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::pulls_in_progress::PullsInProgress;
use crate::node::runtime::Runtime;
use crate::proxy::{Reply, Request, UnaryCall};
use crate::state::pull_history::PullHistory;
use crate::sync::lock;

const SIZE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Pulls {
    config: LiveConfig,
    attempts: Mutex<Attempts>,
    history: PullHistory,
    runtime: Arc<Runtime>,
    pub in_progress: Arc<PullsInProgress>,
}

impl Pulls {
    pub(crate) fn new(config: &LiveConfig, runtime: &Arc<Runtime>) -> Self {
        let pulling = config
            .get()
            .image_endpoint
            .is_none()
            .then(|| Arc::clone(runtime));
        Self {
            config: config.clone(),
            attempts: Mutex::default(),
            runtime: Arc::clone(runtime),
            in_progress: Arc::new(PullsInProgress::new(pulling)),
            history: PullHistory::open(&config.get().run_dir),
        }
    }

    fn mode(&self) -> Mode {
        let config = self.config.get();
        config.mode_of(config.pulls.mode)
    }

    pub(super) fn redact(&self, reply: &mut Reply) -> Result<(), Status> {
        self.amend(reply, None, &Redactor::default())
    }

    pub(crate) fn are_read(&self) -> bool {
        self.mode() != Mode::Off
    }

    /// A compressed request would be refused, and no wording is worth failing a status call.
    pub(crate) fn reads_status(&self, request: &Request) -> bool {
        self.are_read() && !request.headers().contains_key("grpc-encoding")
    }

    pub(crate) async fn pull(self: Arc<Self>, call: UnaryCall) -> Result<Reply, CallError> {
        // A malformed request is the runtime's to refuse.
        let request: PullImageRequest = call.decode().unwrap_or_default();
        let spec = request.image.unwrap_or_default();
        let image = spec.image.clone();
        let auth = request.auth.unwrap_or_default();
        let credentials = credentials(&auth);
        let pod = request.sandbox_config.and_then(|config| config.metadata);
        let pod = pod.unwrap_or_default();
        activity::is_about(&format!("{}/{}", pod.namespace, pod.name), &pod.uid, "");
        let pod_key = format!("{}/{}/{}", pod.namespace, pod.name, pod.uid);

        let attempt = lock(&self.attempts).begin(&pod_key, &image, &credentials, Instant::now());
        let back_off = lock(&self.attempts).back_off(attempt);
        if let Some(text) = back_off.filter(|_| self.config.get().pulls.backoff) {
            if self.mode() == Mode::Enforce {
                debug!(pod = pod.name, text, "withheld a pull");
                return Err(Status::unknown(text).into());
            }
            info!(pod = pod.name, text, "audit: would withhold a pull");
        }

        // A caller that cancels ends this future here, so nothing below counts that against a pull.
        let deadline = call.deadline();
        let redactor = Redactor::new(&credentials);
        let name = Failure::image_name(&image, &redactor);
        let mut listed = self.in_progress.begin(name.clone(), pod);
        let reply = call.forward().await;
        listed.result = if reply.as_ref().is_ok_and(|reply| reply.code() == Code::Ok) {
            "succeeded"
        } else {
            "failed"
        };
        drop(listed);
        let mut reply = reply?;
        if reply.code() == Code::Ok {
            lock(&self.attempts).succeeded(attempt);
            self.history.pulled(&name);
            self.count_bytes(spec);
            return Ok(reply);
        }

        let now = Instant::now();
        let sent = Sent::of(&credentials, SystemTime::now());
        let failure = Failure::explain_pull(&image, &reply.error_bytes(), &redactor, Some(sent));
        let caller_gave_up = deadline.is_some_and(|deadline| now >= deadline);
        let runtime_is_down = failure.cause.is_none() && reply.code() == Code::Unavailable;
        let failure = (!caller_gave_up && !runtime_is_down).then(|| {
            self.record(&failure);
            lock(&self.attempts).failed(attempt, failure, now)
        });
        self.amend(&mut reply, failure, &redactor)?;
        Ok(reply)
    }

    /// The kubelet asks this first, so a name that CRI-O cannot resolve never gets to a pull.
    pub(crate) async fn image_status(self: Arc<Self>, call: UnaryCall) -> Result<Reply, CallError> {
        let request: ImageStatusRequest = call.decode().unwrap_or_default();
        let mut reply = call.forward().await?;
        if reply.code() != Code::Ok {
            let image = request.image.unwrap_or_default();
            let redactor = Redactor::default();
            let failure = Some(Failure::explain(
                &image.image,
                &reply.error_bytes(),
                &redactor,
            ))
            .filter(|failure| failure.cause == Some(Cause::InvalidImageName))
            .inspect(|failure| self.record(failure));
            self.amend(&mut reply, failure, &redactor)?;
        }
        Ok(reply)
    }

    /// In the background, and only for a scraper.
    fn count_bytes(&self, image: ImageSpec) {
        let runtime = Arc::clone(&self.runtime);
        let config = self.config.get();
        if config.metrics_address.is_some() {
            tokio::spawn(async move {
                if let Ok(Ok(Some(size))) = timeout(SIZE_TIMEOUT, runtime.image_size(image)).await {
                    metrics::count_pulled_bytes(size);
                }
            });
        }
    }

    fn record(&self, failure: &Failure) {
        let Failure { image, text, .. } = failure;
        info!(image, cause = failure.reason(), text, "a pull failed");
        metrics::count(Event::PullFailure(failure.reason()));
        self.history.failed(failure);
    }

    /// Gives an error the text of its cause, if it has one; else only takes its secrets out.
    fn amend(
        &self,
        reply: &mut Reply,
        failure: Option<Failure>,
        redactor: &Redactor,
    ) -> Result<(), Status> {
        if self.mode() != Mode::Enforce || reply.code() == Code::Ok {
            return Ok(());
        }
        reply.remove_metadata(|value| redactor.finds_secret_in(value));
        if let Some(failure) = failure.filter(|failure| failure.cause.is_some()) {
            // The kubelet looks for a reason only in the text of code Unknown.
            return reply.set_error(Code::Unknown, failure.text);
        }
        let redacted = match redactor.redact(&reply.error_bytes()) {
            Cow::Borrowed(_) => return Ok(()),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        };
        reply.set_error(reply.code(), redacted)
    }
}

fn credentials(auth: &AuthConfig) -> Credentials<'_> {
    Credentials {
        username: &auth.username,
        password: &auth.password,
        auth: &auth.auth,
        identity_token: &auth.identity_token,
        registry_token: &auth.registry_token,
    }
}
