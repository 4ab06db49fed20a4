//! Follows how the shim on this node fares, and decides when the node can no longer be vouched for.

use std::time::{Duration, Instant};

use cri_shim_daemon::config::{ConfigFile, DEFAULT_FILE, IsolationPolicy};

use super::{fitness, rollout};
use crate::fleet::marks::{Enforced, Report, Vouching};
use crate::install::live;
use crate::install::tree::Tree;

/// A node stays verified through a restart of the shim or the kubelet.
const SERVICE_GRACE: Duration = Duration::from_secs(45);
/// After an outage of the API server, the shim's watch and the manager's own may each pause for
/// half a minute or more.
const LABELS_GRACE: Duration = Duration::from_secs(120);
/// `doctor` runs again after this long, if it has passed and if it has failed.
const EXAMINE_FIT: Duration = Duration::from_secs(600);
const EXAMINE_UNFIT: Duration = Duration::from_secs(20);

pub(super) struct Monitor {
    /// When `doctor` is due again, and what it has found wrong.
    examined: Option<(Instant, Option<String>)>,
    /// When each was last well, or had an excuse.
    service_was_well: Instant,
    labels_were_well: Instant,
}

#[derive(Default)]
pub(super) struct Health {
    /// It is there while the kubelet calls through the shim.
    pub(super) policy: Option<IsolationPolicy>,
    pub(super) fault: Option<String>,
    /// Running `install` again may cure the fault.
    pub(super) may_be_repaired: bool,
    /// `None` leaves those marks as they are.
    pub(super) vouching: Option<Vouching>,
}

impl Health {
    fn unverified(fault: Option<String>, may_be_repaired: bool) -> Self {
        Self {
            policy: None,
            fault,
            may_be_repaired,
            vouching: Some(Vouching::default()),
        }
    }
}

impl Monitor {
    pub(super) fn new() -> Self {
        Self {
            examined: None,
            service_was_well: Instant::now(),
            labels_were_well: Instant::now(),
        }
    }

    /// Something on the node has changed, so `doctor` must run again.
    pub(super) fn forget_diagnosis(&mut self) {
        self.examined = None;
    }

    /// The shim is not to blame for what the manager cannot do either.
    pub(super) fn api_server_has_failed(&mut self) {
        self.labels_were_well = Instant::now();
    }

    /// It also says in `report` what runs on the node.
    pub(super) fn check(&mut self, report: &mut Report) -> Health {
        if !rollout::is_installed() {
            return Health::unverified(None, false);
        }
        report.has_shim = true;
        let config = ConfigFile::default().load();
        report.serves_metrics = config.is_ok_and(|config| config.metrics_address.is_some());
        let served = fitness::ask_daemon().and_then(|daemon| {
            report.version = Some(daemon.version.clone());
            report.policy = Some(daemon.isolation_policy.to_string());
            fitness::require_kubelet(&daemon).map(|()| daemon)
        });
        let daemon = match served {
            Ok(daemon) => daemon,
            Err(error) => return self.without_service(format!("{error:#}")),
        };
        self.service_was_well = Instant::now();
        match fitness::require_labels(&daemon) {
            Ok(()) => self.labels_were_well = Instant::now(),
            // Meanwhile the shim refuses what it cannot know.
            Err(_) if self.labels_were_well.elapsed() < LABELS_GRACE => {}
            Err(error) => return Health::unverified(Some(format!("{error:#}")), false),
        }
        let policy = daemon.isolation_policy;
        let health = match self.diagnosis() {
            Some(fault) => Health::unverified(Some(fault), true),
            None => Health {
                vouching: Some(Vouching {
                    mode: Some(policy.mode.clone()),
                    enforced: Enforced::of(&policy),
                }),
                ..Health::default()
            },
        };
        Health {
            policy: Some(policy),
            ..health
        }
    }

    fn without_service(&mut self, fault: String) -> Health {
        self.examined = None;
        // A kubelet that is down starts no pod, and its drop-in lets it start only with the shim.
        if !live::kubelet_is_active(&Tree::at("/")) {
            self.service_was_well = Instant::now();
        }
        if self.service_was_well.elapsed() > SERVICE_GRACE {
            return Health::unverified(Some(fault), true);
        }
        Health {
            fault: Some(fault),
            ..Health::default()
        }
    }

    fn diagnosis(&mut self) -> Option<String> {
        self.examined.take_if(|(due, _)| *due < Instant::now());
        let examine = || match fitness::examine(DEFAULT_FILE.as_ref()) {
            Ok(()) => (Instant::now() + EXAMINE_FIT, None),
            Err(error) => (Instant::now() + EXAMINE_UNFIT, Some(format!("{error:#}"))),
        };
        self.examined.get_or_insert_with(examine).1.clone()
    }
}
