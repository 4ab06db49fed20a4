//! Prometheus metrics. No label's value comes from a pod or a caller.

mod calls;
mod server;

use std::sync::LazyLock;
use std::time::Instant;

use cri_shim_oci::Plan;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

pub(crate) use self::calls::{Measured, method_label};
pub(crate) use self::server::serve;
use crate::activity;
use crate::config::Mode;
use crate::daemon_state::DaemonState;

type Labels = Vec<(&'static str, &'static str)>;

/// By name, with its help.
const COUNTERS: [(&str, &str); 9] = [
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
        "Findings of a read-back that differ from a plan and were left",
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
];

static COUNTS: LazyLock<[Family<Labels, Counter>; COUNTERS.len()]> =
    LazyLock::new(Default::default);
static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) enum Event {
    Edit(&'static str, Mode),
    Refusal(Mode),
    Repair(&'static str),
    Difference,
    NotEnforced,
    UpdateOnReservedCpus,
    PullFailure(&'static str),
    Unverified(&'static str),
    LogLineDropped,
}

pub(crate) fn count(event: Event) {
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
    ] = &*COUNTS;
    let (family, labels) = match event {
        Event::Edit(feature, mode) => (edits, vec![("feature", feature), ("mode", mode.name())]),
        Event::Refusal(mode) => (
            refusals,
            vec![("method", activity::method()), ("mode", mode.name())],
        ),
        Event::Repair(feature) => (repairs, vec![("feature", feature)]),
        Event::Difference => (differences, Vec::new()),
        Event::NotEnforced => (not_enforced, Vec::new()),
        Event::UpdateOnReservedCpus => (updates, Vec::new()),
        Event::PullFailure(cause) => (pulls, vec![("cause", cause)]),
        Event::Unverified(reason) => (unverified, vec![("reason", reason)]),
        Event::LogLineDropped => (dropped_lines, Vec::new()),
    };
    family.get_or_create(&labels).inc();
}

pub(crate) fn count_edits(plan: &Plan, mode: Mode) {
    for (feature, is_edited) in [
        ("cdi", plan.devices.is_some()),
        ("userns", plan.user_namespace.is_some()),
        ("swap", plan.imposed_swap().is_some()),
        ("cpu", plan.imposed_cpus().is_some()),
    ] {
        if is_edited {
            count(Event::Edit(feature, mode));
        }
    }
}

/// The text of one scrape.
fn render(state: &DaemonState) -> Result<String, std::fmt::Error> {
    let mut registry = Registry::with_prefix("cri_shim");
    calls::register(&mut registry);
    for ((name, help), family) in COUNTERS.into_iter().zip(&*COUNTS) {
        registry.register(name, help, family.clone());
    }
    let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
    for (name, help, value) in [
        (
            "calls_in_flight",
            "Calls that have no answer yet",
            number(state.calls_in_flight.len()),
        ),
        (
            "config_is_stale",
            "1 while the file is bad and an earlier one is in force",
            state.config_error.is_some().into(),
        ),
        (
            "config_copy_is_missing",
            "1 while state_dir has no copy of the configuration in force",
            state.config_copy_error.is_some().into(),
        ),
        (
            "pod_watch_is_failing",
            "1 while the API server cannot be watched",
            state.pod_watch_is_failing.into(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let silence = activity::last_call().unwrap_or(*STARTED).elapsed();
    registry.register(
        "seconds_since_last_call",
        "Since a call arrived, or else since the start",
        ConstGauge::new(silence.as_secs_f64()),
    );

    let policy = &state.isolation_policy;
    let list = |globs: &[String]| globs.join(",").escape_default().to_string();
    let [in_force, unisolated] = [(); 2].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
    let mode = ("mode", policy.mode.clone());
    unisolated
        .get_or_create(&vec![mode.clone()])
        .set(number(state.unisolated_pods));
    let labels = vec![
        mode,
        ("auto_namespaces", list(&policy.auto_namespaces)),
        ("exempt_namespaces", list(&policy.exempt_namespaces)),
    ];
    in_force.get_or_create(&labels).set(1);
    registry.register(
        "isolation_policy",
        "Always 1; its labels are the policy in force",
        in_force,
    );
    registry.register(
        "unisolated_pods",
        "Running pods that lack the user namespace which the policy asks for",
        unisolated,
    );

    let [size, used] = [(); 2].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
    for pool in &state.pools {
        let labels = vec![("pool", pool.name.clone())];
        used.get_or_create(&labels).set(number(pool.used));
        if let Some(count) = pool.size {
            size.get_or_create(&labels).set(number(count));
        }
    }
    registry.register(
        "pool_size",
        "Id ranges, CPUs or devices that there are",
        size,
    );
    registry.register("pool_used", "Those of them that are given out", used);

    let mut text = String::new();
    encode(&mut text, &registry).map(|()| text)
}
