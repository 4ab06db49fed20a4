//! Prometheus metrics. No label's value comes from a pod or a caller.

mod calls;
mod pulls;

use std::sync::LazyLock;

use cri_shim_agent::drift::Cause;
use cri_shim_agent::plan::Part;
use cri_shim_agent::policy::Mode;
use cri_shim_agent::pull::Failure;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

pub(crate) use self::calls::{Measured, method_label};
pub(crate) use self::pulls::{count_pulled_bytes, time_pull};
use crate::activity;

type Labels = Vec<(&'static str, &'static str)>;

/// The name and the help of each counter.
const COUNTERS: [(&str, &str); 11] = [
    ("edits", "Parts of plans, enforced or only audited"),
    (
        "refusals",
        "Calls that the shim refused, or under audit would have",
    ),
    (
        "repairs",
        "Limits that the shim had set, found changed and set again",
    ),
    (
        "differences",
        "Findings of a verification that differ from a plan and were left",
    ),
    (
        "not_enforced",
        "Containers whose swap was left alone, for lack of facts or of a controller",
    ),
    (
        "updates_on_reserved_cpus",
        "Updates forwarded with reserved CPUs, for lack of others",
    ),
    ("pull_failures", "Failed pulls"),
    (
        "unverified",
        "Started containers that could not be compared with their plan",
    ),
    (
        "log_lines_dropped",
        "Lines that were lost because the log's reader had stalled",
    ),
    (
        "layer_losses",
        "Containers that were stopped because their FUSE layer had died, or its volume was mounted anew",
    ),
    (
        "pull_stalls",
        "Times that a pull has not moved for a minute",
    ),
];

static COUNTS: LazyLock<[Family<Labels, Counter>; COUNTERS.len()]> =
    LazyLock::new(Default::default);

pub(crate) enum Event {
    Edit(&'static str, Mode),
    Refusal(Mode),
    Repair(&'static str),
    Difference,
    NotEnforced,
    UpdateOnReservedCpus,
    PullFailure(&'static str),
    Unverified(Cause),
    LogLineDropped,
    LayerLost,
    PullStall,
}

pub(crate) fn count(event: Event) {
    add(event, activity::method(), 1);
}

/// Gives each counter its series at 0. Prometheus sees no increase in a series that begins at 1.
pub(crate) fn start_at_zero() {
    const PLANNED: [&str; 3] = ["RunPodSandbox", "RestorePod", "CreateContainer"];
    const ONLY_READ: [&str; 5] = [
        "StartContainer",
        "UpdateContainerResources",
        "StopPodSandbox",
        "PullImage",
        "ImageStatus",
    ];
    let mut events = vec![
        Event::Difference,
        Event::NotEnforced,
        Event::UpdateOnReservedCpus,
        Event::LogLineDropped,
        Event::LayerLost,
        Event::PullStall,
    ];
    for mode in [Mode::Enforce, Mode::Audit] {
        events.extend(["userns", "cdi", "swap", "cpu"].map(|name| Event::Edit(name, mode)));
        for method in PLANNED {
            add(Event::Refusal(mode), method, 0);
        }
    }
    for method in ONLY_READ {
        add(Event::Refusal(Mode::Enforce), method, 0);
    }
    events.extend(["swap", "cpu"].map(Event::Repair));
    events.extend([Cause::Exited, Cause::Handler, Cause::Unreadable].map(Event::Unverified));
    events.extend(Failure::reasons().map(Event::PullFailure));
    for event in events {
        add(event, "", 0);
    }
    calls::start_at_zero(&PLANNED);
    pulls::start_at_zero();
}

fn add(event: Event, method: &'static str, amount: u64) {
    let [
        edits,
        refusals,
        repairs,
        differences,
        not_enforced,
        updates,
        pulls,
        unverified,
        dropped_lines,
        layer_losses,
        stalls,
    ] = &*COUNTS;
    let (family, labels) = match event {
        Event::Edit(feature, mode) => (edits, vec![("feature", feature), ("mode", mode.name())]),
        Event::Refusal(mode) => (refusals, vec![("method", method), ("mode", mode.name())]),
        Event::Repair(feature) => (repairs, vec![("feature", feature)]),
        Event::Difference => (differences, Vec::new()),
        Event::NotEnforced => (not_enforced, Vec::new()),
        Event::UpdateOnReservedCpus => (updates, Vec::new()),
        Event::PullFailure(cause) => (pulls, vec![("cause", cause)]),
        Event::Unverified(cause) => match cause.label() {
            Some(reason) => (unverified, vec![("reason", reason)]),
            None => return,
        },
        Event::LayerLost => (layer_losses, Vec::new()),
        Event::PullStall => (stalls, Vec::new()),
        Event::LogLineDropped => (dropped_lines, Vec::new()),
    };
    family.get_or_create(&labels).inc_by(amount);
}

pub(crate) fn count_edits<'a>(parts: impl Iterator<Item = &'a dyn Part>, mode: Mode) {
    for part in parts.filter(|part| part.is_counted()) {
        count(Event::Edit(part.name(), mode));
    }
}

/// Holds all counters and histograms. A scrape adds the gauges.
pub(crate) fn registry() -> Registry {
    let mut registry = Registry::with_prefix("cri_shim");
    calls::register(&mut registry);
    pulls::register(&mut registry);
    for ((name, help), family) in COUNTERS.into_iter().zip(&*COUNTS) {
        registry.register(name, help, family.clone());
    }
    registry
}
