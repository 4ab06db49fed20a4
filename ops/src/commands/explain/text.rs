//! An explanation for people.

use std::collections::BTreeMap;

use cri_shim_agent::swap::{Swap, SwapControl, SwapSource};
use cri_shim_agent::text::{joined, size};

use super::{Explained, Explanation, NodeFacts};
use crate::commands::output::inert;

pub(super) fn describe(explanation: &Explanation) -> String {
    let node = &explanation.node;
    let control = match node.swap_control {
        SwapControl::V2 => "cgroup v2",
        SwapControl::V1 => "cgroup v1",
        SwapControl::Absent => "no swap controller",
    };
    let memory = size(node.memory_bytes);
    let swap = size(node.swap_bytes);
    let mut lines = vec![format!(
        "On an empty node with {memory} of memory, {swap} of swap, {control} and {}:",
        node.runtime
    )];
    for container in &explanation.containers {
        let Explained {
            namespace,
            pod,
            name,
            ..
        } = container;
        lines.push(String::new());
        lines.push(match name.as_str() {
            "" => format!("Pod {namespace}/{pod}"),
            name => format!("Pod {namespace}/{pod}, container {name}"),
        });
        lines.extend(
            effects(container, node)
                .iter()
                .map(|line| format!("  {line}")),
        );
    }
    lines.push(String::new());
    lines.extend(skipped(&explanation.skipped));
    lines.extend(explanation.notes.iter().map(|note| format!("Note: {note}")));
    if lines.last().is_some_and(|line| !line.is_empty()) {
        lines.push(String::new());
    }
    lines.extend(explanation.summary.lines());
    let one_line = |line: &String| inert(&line.replace('\n', " "));
    lines.iter().map(one_line).collect::<Vec<_>>().join("\n")
}

/// One line, with a count for each kind.
fn skipped(titles: &[String]) -> Option<String> {
    let mut kinds = BTreeMap::<&str, usize>::new();
    for title in titles {
        // A kind begins with a capital, and a description does not.
        let kind = title
            .split(' ')
            .next()
            .filter(|_| title.starts_with(char::is_uppercase));
        *kinds.entry(kind.unwrap_or(title)).or_default() += 1;
    }
    let counted = kinds
        .iter()
        .map(|(kind, count)| format!("{kind} ({count})"));
    (!kinds.is_empty())
        .then(|| format!("Skipped, since they make no pod: {}", joined(counted, ", ")))
}

fn effects(container: &Explained, node: &NodeFacts) -> Vec<String> {
    let mut lines = Vec::new();
    lines.extend(
        container
            .refusal
            .iter()
            .map(|reason| format!("refused: {reason}")),
    );
    if let Some(plan) = &container.plan {
        for part in plan.parts() {
            let swap = plan.swap.as_ref().filter(|_| part.name() == "swap");
            lines.push(format!(
                "{part}{}",
                swap.map(|swap| arithmetic(swap, node)).unwrap_or_default()
            ));
        }
        lines.extend(
            plan.devices
                .iter()
                .filter_map(|devices| devices.likely_failure.clone()),
        );
        lines.extend(plan.unenforced.iter().cloned());
    }
    if lines.is_empty() {
        lines.push("unchanged".into());
    }
    lines.extend(container.notes.iter().map(|note| format!("note: {note}")));
    lines
}

fn arithmetic(swap: &Swap, node: &NodeFacts) -> String {
    let is_formula = matches!(
        swap.source,
        SwapSource::ApiServer | SwapSource::RequestAnnotation
    );
    match swap.facts.memory_request.filter(|_| is_formula) {
        None => String::new(),
        Some(0) => ": it requests no memory".into(),
        Some(request) if Some(request) == swap.facts.own_memory_limit => {
            ": its request equals its limit".into()
        }
        Some(request) if request > node.memory_bytes => ": it requests more than there is".into(),
        Some(request) => {
            let [request, memory, all, own] =
                [request, node.memory_bytes, node.swap_bytes, swap.bytes].map(size);
            format!(": {request} / {memory} × {all} = {own}")
        }
    }
}
