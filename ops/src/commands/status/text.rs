//! The status for people.

use cri_shim_agent::pull::History;
use cri_shim_agent::text::size;
use cri_shim_daemon::node::pulls_in_progress::PullInProgress;
use cri_shim_daemon::state::namespace_labels::LabelWatch;
use cri_shim_daemon::state::pool::Pool;

use super::Status;
use super::containers::Container;
use crate::commands::output::{inert, table};
use crate::commands::running_pods::Stale;

pub(super) fn describe(status: &Status) -> String {
    let sections = [
        peers(status),
        containers(&status.containers),
        pods("POD TO RE-CREATE", &status.pods_to_recreate),
        pods(
            "POD THAT WOULD BE REFUSED",
            &status.pods_that_would_be_refused,
        ),
        status
            .pools
            .iter()
            .map(|pool| describe_pool(pool, &status.containers))
            .collect(),
        calls(status),
        pulls_in_progress(&status.pulls.in_progress),
        pulls(&status.pulls.failed),
    ];
    let filled = sections
        .iter()
        .map(|section| section.trim_end())
        .filter(|s| !s.is_empty());
    inert(&filled.collect::<Vec<_>>().join("\n\n"))
}

fn peers(status: &Status) -> String {
    let silent = |error: &Option<String>| {
        format!("does not answer ({})", error.as_deref().unwrap_or_default())
    };
    let daemon = &status.daemon;
    let runtime = &status.runtime;
    let mut text = format!(
        "Daemon: {}\nRuntime: {}\n",
        (daemon.answer.as_ref()).map_or_else(
            || silent(&daemon.error),
            |d| format!("cri-shim {}", d.version)
        ),
        (runtime.answer.as_ref()).map_or_else(|| silent(&runtime.error), |r| r.name.clone()),
    );
    let daemons_error = daemon.answer.as_ref().and_then(|d| d.config_error.as_ref());
    if let Some(error) = status.config_error.as_ref().or(daemons_error) {
        text += &format!("The last good configuration is in force: {error}\n");
    }
    if let Some(daemon) = &daemon.answer {
        text += &format!("Isolation policy: {}\n", daemon.isolation_policy);
        if let Some(error) = &daemon.config_copy_error {
            text += &format!("No last good copy of the configuration is kept: {error}\n");
        }
        if !daemon.awaiting_restart.is_empty() {
            text += &format!(
                "Changes that need a restart: {}\n",
                daemon.awaiting_restart.join(", ")
            );
        }
        if let Some(LabelWatch::Failing(reason)) = &daemon.label_watch {
            text += &format!("Namespaces' labels cannot be watched: {}\n", inert(reason));
        }
        if daemon.pod_watch_is_failing {
            text += "The API server cannot be watched; the daemon's log says why\n";
        }
    }
    text
}

fn containers(containers: &[Container]) -> String {
    if containers.is_empty() {
        return "Containers: none".into();
    }
    let describe = |Container {
                        pod,
                        name,
                        id,
                        plan,
                        kernel,
                        findings,
                        ..
                    }: &Container| {
        let held = [
            kernel
                .host_ids
                .as_ref()
                .map(|ids| format!("host ids {ids}")),
            kernel.swap_max.as_ref().map(|swap| format!("swap {swap}")),
            kernel.cpus.as_ref().map(|cpus| format!("CPUs {cpus}")),
        ];
        let held: Vec<String> = held.into_iter().flatten().collect();
        let mut lines = vec![
            format!("Pod {pod}, container {name} ({id:.13})"),
            format!(
                "  plan    {}",
                plan.as_ref().map_or("none".into(), ToString::to_string)
            ),
            format!(
                "  kernel  {}",
                if held.is_empty() {
                    "unreadable".into()
                } else {
                    held.join("; ")
                }
            ),
        ];
        lines.extend(
            findings
                .iter()
                .map(|finding| format!("  note    {finding}")),
        );
        lines
            .iter()
            .map(|line| line.replace('\n', " ") + "\n")
            .collect::<String>()
    };
    containers.iter().map(describe).collect()
}

fn pods(title: &str, pods: &[Stale]) -> String {
    if pods.is_empty() {
        return String::new();
    }
    let rows = pods
        .iter()
        .map(|stale| [stale.pod.clone(), stale.reason.clone()]);
    table([title, "REASON"], rows)
}

fn describe_pool(pool: &Pool, containers: &[Container]) -> String {
    let title = match pool.name.as_str() {
        "id_ranges" => "Id ranges",
        "exclusive_cpus" => "Exclusive CPUs",
        resource => resource,
    };
    let mut text = match (&pool.error, pool.size) {
        (Some(error), _) => format!("{title}: {error}\n"),
        (None, Some(size)) => format!(
            "{title}: {} used, {} free\n",
            pool.used,
            size.saturating_sub(pool.used)
        ),
        (None, None) => format!("{title}: {} used\n", pool.used),
    };
    for holder in &pool.holders {
        let by_pod = |container: &Container| {
            let name = holder
                .name
                .strip_prefix(&container.sandbox_id)?
                .strip_prefix('/')?;
            Some(format!("{}, container {name}", container.pod))
        };
        let name = containers
            .iter()
            .find_map(by_pod)
            .unwrap_or_else(|| holder.name.clone());
        text += &format!("  {}  {}\n", holder.has, name.replace('\n', " "));
    }
    text
}

fn calls(status: &Status) -> String {
    let Some(daemon) = &status.daemon.answer else {
        return String::new();
    };
    if daemon.calls_in_flight.is_empty() {
        return "Calls in flight: none".into();
    }
    let rows = daemon.calls_in_flight.iter().map(|call| {
        let method = call.method.clone();
        let subject = call.subject.clone();
        [
            method,
            subject.pod,
            subject.container,
            format!("{:.1}", call.seconds),
            call.waits_for.clone(),
        ]
    });
    table(
        ["CALL IN FLIGHT", "POD", "CONTAINER", "SECONDS", "WAITS FOR"],
        rows,
    )
}

pub(super) fn pulls_in_progress(pulls: &[PullInProgress]) -> String {
    if pulls.is_empty() {
        return "Pulls in progress: none".into();
    }
    let bytes = |bytes: Option<u64>| bytes.map_or("-".into(), size);
    let row = |pull: &PullInProgress| {
        [
            pull.image.clone(),
            pull.pod.clone(),
            pull.seconds.to_string(),
            pull.state().into(),
            bytes(pull.bytes_done),
            bytes(pull.bytes_total),
            bytes(pull.bytes_per_second),
        ]
    };
    table(
        [
            "PULL IN PROGRESS",
            "POD",
            "SECONDS",
            "STATE",
            "DONE",
            "TOTAL",
            "PER SECOND",
        ],
        pulls.iter().map(row),
    )
}

fn pulls(pulls: &History) -> String {
    if pulls.failures_by_cause.is_empty() {
        return "Failed pulls: none recorded".into();
    }
    let totals = pulls.failures_by_cause.iter();
    let totals: Vec<_> = totals.map(|(cause, n)| format!("{cause} {n}")).collect();
    let mut text = format!("Failed pulls: {}\n", totals.join(", "));
    for last in &pulls.images {
        let message = last.message.replace('\n', " ");
        text += &format!(
            "\n{}\n  failures: {}, the last at {}\n  {message}\n",
            last.image, last.count, last.time
        );
    }
    text
}
