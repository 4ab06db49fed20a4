//! Status: tells the node agent under which handlers the wrapper makes user namespaces whole.
//!
//! A kubelet refuses `hostUsers: false` unless Status lists the feature, and containerd 1.7 lists
//! none. The call itself only reads the last survey's result, so it never waits for a probe.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_proto::cri::{RuntimeHandler, RuntimeHandlerFeatures, StatusResponse};
use tokio::time::timeout;
use tonic::Status;
use tracing::info;

use super::Shim;
use crate::config::Mode;
use crate::holds::lock;
use crate::proxy::{Reply, Response};
use crate::runtime::mount_probe::{self, Verdict};
use crate::runtime::{HandlerKind, Profile};
use crate::threads::DISK;

/// How soon a change of the OCI runtime or of its settings shows. It also bounds one survey.
const MAX_AGE: Duration = Duration::from_secs(60);

/// By handler: the part that keeps it from giving a pod a whole user namespace, if any does.
type Findings = BTreeMap<String, Result<(), String>>;

#[derive(Default)]
pub(super) struct Survey {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    findings: Findings,
    /// The runtime that was last surveyed, and when that began.
    last: Option<(Arc<Profile>, Instant)>,
    under_way: bool,
}

impl Survey {
    /// Empty unless some handler has the feature.
    fn handlers(&self) -> Vec<RuntimeHandler> {
        let findings = &lock(&self.state).findings;
        if !findings.values().any(Result::is_ok) {
            return Vec::new();
        }
        let handler = |(name, finding): (&String, &Result<(), String>)| RuntimeHandler {
            name: name.clone(),
            features: Some(RuntimeHandlerFeatures {
                user_namespaces: finding.is_ok(),
            }),
        };
        findings.iter().map(handler).collect()
    }
}

impl Shim {
    pub(super) async fn status(
        self: &Arc<Self>,
        forwarding: impl Future<Output = Result<Response, Status>>,
    ) -> Result<Response, Status> {
        self.survey_handlers();
        let response = forwarding.await?;
        let runtime_handlers = self.survey.handlers();
        if runtime_handlers.is_empty() {
            return Ok(response);
        }
        let mut reply = Reply::read(response).await?;
        // A runtime that lists its handlers speaks for itself.
        let sent = reply.message::<StatusResponse>();
        if sent.is_some_and(|sent| sent.runtime_handlers.is_empty()) {
            reply.append(&StatusResponse {
                runtime_handlers,
                ..StatusResponse::default()
            });
        }
        Ok(reply.into_response())
    }

    /// Brings the survey up to date, in the background.
    pub(crate) fn survey_handlers(self: &Arc<Self>) {
        let (survey, policy) = (&self.survey, self.policy());
        if policy.mode_of(policy.userns.mode) != Mode::Enforce {
            let mut state = lock(&survey.state);
            (state.findings, state.last) = Default::default();
            return;
        }
        if std::mem::replace(&mut lock(&survey.state).under_way, true) {
            return;
        }
        let shim = Arc::clone(self);
        DISK.spawn(async move {
            let _ = timeout(MAX_AGE, shim.survey_if_stale()).await;
            lock(&shim.survey.state).under_way = false;
        });
    }

    async fn survey_if_stale(&self) {
        let Ok(runtime) = self.runtime.profile().await else {
            return;
        };
        let is_fresh = |(surveyed, at): &(Arc<Profile>, Instant)| {
            Arc::ptr_eq(surveyed, &runtime) && at.elapsed() < MAX_AGE
        };
        if lock(&self.survey.state).last.as_ref().is_some_and(is_fresh) {
            return;
        }
        let (began, mut findings) = (Instant::now(), Findings::new());
        if runtime.user_namespaces && !runtime.id_mapped_mounts {
            for handler in runtime.handler_names() {
                findings.insert(handler.into(), self.examine(&runtime, handler).await);
            }
        }
        let mut state = lock(&self.survey.state);
        for (handler, finding) in &findings {
            match finding {
                _ if state.findings.get(handler) == Some(finding) => {}
                Ok(()) => info!(handler, "advertising user namespaces"),
                Err(reason) => info!(handler, reason, "not advertising user namespaces"),
            }
        }
        state.findings = findings;
        state.last = Some((runtime, began));
    }

    async fn examine(&self, runtime: &Profile, handler: &str) -> Result<(), String> {
        if runtime.handler_kind(handler) == HandlerKind::Unknown {
            return Err("it is not runc or crun".into());
        }
        if runtime.wrapper_run_dir(handler) != Some(self.run_dir.path()) {
            return Err("it does not call cri-shim-oci with this run_dir".into());
        }
        match runtime.wrapped_runtime_maps(handler).await {
            Some((_, true)) => {}
            Some((binary, false)) => {
                return Err(format!("{binary:?} predates runc 1.2 and crun 1.9"));
            }
            None => return Err("its OCI runtime does not answer `features`".into()),
        }
        // Every pod has files there that must be mapped.
        let dir = &runtime.root_dir;
        match &mount_probe::ask(vec![dir.clone()]).await[0].verdict {
            Verdict::Mappable => Ok(()),
            other => Err(format!("the kernel does not id-map {dir:?}: {other:?}")),
        }
    }
}
