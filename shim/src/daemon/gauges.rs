//! The metrics that are read from the daemon's state at each scrape.

use std::time::Instant;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};

use super::state::DaemonState;
use crate::state::namespace_labels::LabelWatch;
use crate::{activity, metrics};

type Labelled = Family<Vec<(&'static str, String)>, Gauge>;

/// The text of one scrape.
pub(super) fn render(state: &DaemonState, started: Instant) -> Result<String, std::fmt::Error> {
    let mut registry = metrics::registry();
    let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
    for (name, help, value) in [
        (
            "calls_in_flight",
            "Calls that have no answer yet",
            number(state.calls_in_flight.len()),
        ),
        (
            "pulls_in_progress",
            "Pulls that have not ended",
            number(state.pulls_in_progress.len()),
        ),
        (
            "pulls_stalled",
            "Those of them that have not moved for a minute",
            number(
                state
                    .pulls_in_progress
                    .iter()
                    .filter(|pull| pull.stalled)
                    .count(),
            ),
        ),
        (
            "kubelet_connections",
            "0 while the kubelet is down, or goes round the shim",
            number(state.kubelet_connections),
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
        (
            "label_watch_is_failing",
            "1 while namespaces' labels cannot be watched",
            matches!(state.label_watch, Some(LabelWatch::Failing(_))).into(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let silence = activity::last_call().unwrap_or(started).elapsed();
    registry.register(
        "seconds_since_last_call",
        "Since a call arrived, or else since the start",
        ConstGauge::new(silence.as_secs_f64()),
    );

    let policy = &state.isolation_policy;
    let list = |globs: &[String]| globs.join(",").escape_default().to_string();
    let in_force = Labelled::default();
    let unisolated = Labelled::default();
    let mode = ("mode", policy.mode.clone());
    unisolated.get_or_create(&vec![mode.clone()]).set(0);
    // A namespace's label may give its pods the other mode.
    let enforced = state.unisolated_pods - state.audited_pods;
    for (mode, count) in [("audit", state.audited_pods), ("enforce", enforced)] {
        if count > 0 {
            unisolated
                .get_or_create(&vec![("mode", mode.into())])
                .set(number(count));
        }
    }
    let labels = vec![
        mode,
        ("auto_namespaces", list(&policy.auto_namespaces)),
        ("exempt_namespaces", list(&policy.exempt_namespaces)),
        ("privileged_namespaces", list(&policy.privileged_namespaces)),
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

    let size = Labelled::default();
    let used = Labelled::default();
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
