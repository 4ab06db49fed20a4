//! Under which handlers the wrapper makes user namespaces whole.
//!
//! A kubelet refuses `hostUsers: false` unless Status lists the feature, and containerd 1.7 lists
//! none. The probes run in the background, so that Status never waits for one.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_agent::facts::Verdict;
use cri_shim_agent::policy::Mode;
use cri_shim_agent::runtime::{HandlerKind, Profile};
use cri_shim_proto::cri::{RuntimeHandler, RuntimeHandlerFeatures};
use tokio::time::timeout;
use tracing::info;

use super::mount_probe;
use super::runtime::{Runtime, maps_mounts};
use crate::config::LiveConfig;
use crate::sync::lock;
use crate::threads::DISK;

/// How soon a change of the OCI runtime or of its settings shows. It also bounds one probe.
const MAX_AGE: Duration = Duration::from_secs(60);

/// By handler: the part that keeps it from giving a pod a whole user namespace, if any does.
type Findings = BTreeMap<String, Result<(), String>>;

pub(crate) struct HandlerCapabilities {
    config: LiveConfig,
    runtime: Arc<Runtime>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    findings: Findings,
    /// The runtime that was last probed, and when that began.
    last: Option<(Arc<Profile>, Instant)>,
    under_way: bool,
}

impl HandlerCapabilities {
    pub(crate) fn new(config: LiveConfig, runtime: Arc<Runtime>) -> Self {
        Self {
            config,
            runtime,
            state: Mutex::default(),
        }
    }

    /// Empty unless some handler has the feature.
    pub(crate) fn handlers(&self) -> Vec<RuntimeHandler> {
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

    /// Brings them up to date, in the background.
    pub(crate) fn refresh(self: &Arc<Self>) {
        let policy = self.config.get();
        let mut state = lock(&self.state);
        if policy.mode_of(policy.userns.mode) != Mode::Enforce {
            (state.findings, state.last) = Default::default();
        } else if !std::mem::replace(&mut state.under_way, true) {
            let this = Arc::clone(self);
            DISK.spawn(async move {
                let _ = timeout(MAX_AGE, this.probe_if_stale(&policy.run_dir)).await;
                lock(&this.state).under_way = false;
            });
        }
    }

    async fn probe_if_stale(&self, run_dir: &Path) {
        let Ok(runtime) = self.runtime.profile().await else {
            return;
        };
        let is_fresh = |(probed, at): &(Arc<Profile>, Instant)| {
            Arc::ptr_eq(probed, &runtime) && at.elapsed() < MAX_AGE
        };
        if lock(&self.state).last.as_ref().is_some_and(is_fresh) {
            return;
        }
        let began = Instant::now();
        let mut findings = Findings::new();
        if runtime.user_namespaces && !runtime.id_mapped_mounts {
            for handler in runtime.handler_names() {
                findings.insert(handler.into(), examine(&runtime, handler, run_dir).await);
            }
        }
        let mut state = lock(&self.state);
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
}

async fn examine(runtime: &Profile, handler: &str, run_dir: &Path) -> Result<(), String> {
    if runtime.handler_kind(handler) == HandlerKind::Unknown {
        return Err("it is not runc or crun".into());
    }
    let wrapper = runtime.wrapper(handler);
    let Some(wrapper) = wrapper.filter(|wrapper| wrapper.run_dir == run_dir) else {
        return Err("it does not call cri-shim-oci with this run_dir".into());
    };
    match maps_mounts(&wrapper.link).await {
        Some(true) => {}
        Some(false) => {
            let binary = &wrapper.oci_runtime;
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
