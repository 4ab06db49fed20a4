//! Builds every part of the daemon once.

use std::sync::Arc;

use super::extension::{Extension, StartExtension};
use super::state::StateReader;
use crate::config::LiveConfig;
use crate::cri::{Lookup, Pulls};
use crate::edits::Edits;
use crate::enforce::{
    Background, Conditions, CpusetConflicts, FuseMountKeeper, Limits, LostNamespaces, Reconciler,
    Verifier,
};
use crate::machine::Machine;
use crate::node::api_server::ApiServer;
use crate::node::capabilities::HandlerCapabilities;
use crate::node::events;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::node::sandboxes::Sandboxes;
use crate::proxy::Upstream;
use crate::state::namespace_labels::NamespaceLabels;
use crate::state::plans::Plans;

/// What the methods share with each other and with the work in the background.
pub(super) struct Parts {
    pub(super) lookup: Arc<Lookup>,
    pub(super) pulls: Arc<Pulls>,
    pub(super) capabilities: Arc<HandlerCapabilities>,
    pub(super) background: Background,
    pub(super) enforcers: Enforcers,
    api_server: Option<ApiServer>,
    pub(super) extension: Arc<dyn Extension>,
}

/// The parts that keep a running container as it was planned.
pub(super) struct Enforcers {
    pub(super) limits: Arc<Limits>,
    pub(super) verifier: Arc<Verifier>,
    pub(super) cpuset_conflicts: Arc<CpusetConflicts>,
    pub(super) lost_namespaces: Arc<LostNamespaces>,
    pub(super) fuse_mount_keeper: Arc<FuseMountKeeper>,
}

impl Parts {
    /// It also starts the watches, the sender of Events and the extension.
    pub(super) fn start(config: &LiveConfig, upstream: &Upstream, extend: StartExtension) -> Self {
        let at_start = config.get();
        let runtime = Arc::new(Runtime::new(upstream.clone(), at_start.runtime));
        let machine = Arc::new(Machine::detect());
        let plans = Arc::new(Plans::new(&at_start));
        let background = Background::default();
        let api_server = ApiServer::of(&at_start.pods);
        let labels = api_server
            .clone()
            .filter(|_| at_start.userns.namespace_labels)
            .map(|server| {
                let background = background.clone();
                NamespaceLabels::start(server, config.clone(), move || background.collect_soon())
            });
        let lookup = Arc::new(Lookup {
            config: config.clone(),
            runtime: runtime.clone(),
            sandboxes: Arc::new(Sandboxes::new(runtime.clone())),
            pods: Arc::new(PodWatch::start(api_server.clone())),
            labels,
            edits: Arc::new(Edits::new(config, &runtime, &machine, &plans)),
            plans,
        });
        if let Some(server) = api_server.clone() {
            events::start(server);
        }
        let capabilities = Arc::new(HandlerCapabilities::new(config.clone(), runtime.clone()));
        capabilities.refresh();
        Self {
            pulls: Arc::new(Pulls::new(config, &runtime)),
            enforcers: Enforcers::new(&lookup, &machine, &background),
            extension: extend(lookup.clone(), background.clone()),
            lookup,
            capabilities,
            background,
            api_server,
        }
    }

    pub(super) fn reconciler(&self) -> Arc<Reconciler> {
        let is_on = self.lookup.config.get().pods.conditions;
        let conditions = self
            .api_server
            .clone()
            .filter(|_| is_on)
            .map(|server| Conditions {
                server,
                config: self.lookup.config.clone(),
                pods: self.lookup.pods.clone(),
                verifier: self.enforcers.verifier.clone(),
                evidence: Default::default(),
            });
        Arc::new(Reconciler {
            config: self.lookup.config.clone(),
            runtime: self.lookup.runtime.clone(),
            pods: self.lookup.pods.clone(),
            plans: self.lookup.plans.clone(),
            edits: self.lookup.edits.clone(),
            extension: self.extension.clone(),
            limits: self.enforcers.limits.clone(),
            verifier: self.enforcers.verifier.clone(),
            cpuset_conflicts: self.enforcers.cpuset_conflicts.clone(),
            fuse_mount_keeper: self.enforcers.fuse_mount_keeper.clone(),
            background: self.background.clone(),
            conditions: conditions.map(Arc::new),
            has_listed: Default::default(),
            saw_no_plans: Default::default(),
            unreadable_plans: Default::default(),
        })
    }

    pub(super) fn state_reader(&self) -> Arc<StateReader> {
        Arc::new(StateReader {
            config: self.lookup.config.clone(),
            pods: self.lookup.pods.clone(),
            labels: self.lookup.labels.clone(),
            edits: self.lookup.edits.clone(),
            extension: self.extension.clone(),
            pulls: self.pulls.clone(),
            reading: Arc::default(),
        })
    }

    /// Tells the parts that another configuration is in force.
    pub(super) fn reloaded(&self) {
        self.lookup.edits.id_ranges.reloaded();
        self.capabilities.refresh();
        self.background.verify_soon();
    }
}

impl Enforcers {
    fn new(lookup: &Lookup, machine: &Arc<Machine>, background: &Background) -> Self {
        let limits = Arc::new(Limits {
            runtime: lookup.runtime.clone(),
            machine: machine.clone(),
            pods: lookup.pods.clone(),
            plans: lookup.plans.clone(),
            edits: lookup.edits.clone(),
            in_flight: Default::default(),
        });
        let verifier = Arc::new(Verifier {
            runtime: lookup.runtime.clone(),
            machine: machine.clone(),
            plans: lookup.plans.clone(),
            limits: limits.clone(),
            background: background.clone(),
        });
        let cpuset_conflicts = Arc::new(CpusetConflicts {
            config: lookup.config.clone(),
            runtime: lookup.runtime.clone(),
            machine: machine.clone(),
            sandboxes: lookup.sandboxes.clone(),
            plans: lookup.plans.clone(),
            cpus: lookup.edits.cpus.clone(),
            limits: limits.clone(),
            background: background.clone(),
            shared_starts: Default::default(),
        });
        let lost_namespaces = Arc::new(LostNamespaces {
            runtime: lookup.runtime.clone(),
            background: background.clone(),
        });
        let fuse_mount_keeper = Arc::new(FuseMountKeeper {
            runtime: lookup.runtime.clone(),
            fuse_mounts: lookup.edits.fuse_mounts.clone(),
            background: background.clone(),
            unsound: Default::default(),
        });
        Self {
            limits,
            verifier,
            cpuset_conflicts,
            lost_namespaces,
            fuse_mount_keeper,
        }
    }
}
