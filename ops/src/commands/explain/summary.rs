//! What turning the policy on would do, by namespace and by reason.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Explained;
use crate::commands::output::table;
use cri_shim_daemon::config::Config;

const MOST_NAMED: usize = 5;

#[derive(Default, Serialize)]
pub(super) struct Summary {
    #[serde(flatten)]
    all: Counts,
    namespaces: BTreeMap<String, Counts>,
    refusals: Vec<Refused>,
}

/// Of pods; a workload counts as one.
#[derive(Default, Serialize)]
struct Counts {
    isolated: usize,
    /// They get no user namespace, though they may get other edits.
    untouched: usize,
    refused: usize,
}

#[derive(Serialize)]
struct Refused {
    namespace: String,
    reason: String,
    fix: String,
    pods: Vec<String>,
}

impl Summary {
    /// `containers` are those of one pod.
    pub(super) fn add(&mut self, containers: &[Explained], config: &Config) {
        let Some(Explained { namespace, pod, .. }) = containers.first() else {
            return;
        };
        let is_isolated = containers.iter().any(|container| {
            container
                .plan
                .as_ref()
                .is_some_and(|plan| plan.user_namespace.is_some())
        });
        let mut refusals = Vec::from_iter(
            containers
                .iter()
                .filter_map(|container| container.refusal.as_deref())
                .map(without_subject),
        );
        refusals.sort_unstable();
        refusals.dedup();
        for counts in [
            &mut self.all,
            self.namespaces.entry(namespace.clone()).or_default(),
        ] {
            *match (refusals.is_empty(), is_isolated) {
                (false, _) => &mut counts.refused,
                (true, true) => &mut counts.isolated,
                (true, false) => &mut counts.untouched,
            } += 1;
        }
        for refusal in refusals {
            let (reason, fix) = refusal
                .split_once("; ")
                .unwrap_or((refusal, "change the pod"));
            match self
                .refusals
                .iter_mut()
                .find(|known| known.namespace == *namespace && known.reason == reason)
            {
                Some(known) => known.pods.push(pod.clone()),
                None => {
                    let is_by_policy = config.userns.covers(namespace)
                        && reason.contains("user namespace")
                        && !fix.contains("[userns]");
                    let exemption = if is_by_policy {
                        ", or add its namespace to [userns] exempt_namespaces"
                    } else {
                        ""
                    };
                    self.refusals.push(Refused {
                        namespace: namespace.clone(),
                        reason: reason.into(),
                        fix: format!("{fix}{exemption}"),
                        pods: vec![pod.clone()],
                    });
                }
            }
        }
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let Counts {
            isolated,
            untouched,
            refused,
        } = self.all;
        let mut lines = vec![format!(
            "Summary: {isolated} isolated, {untouched} untouched, {refused} refused"
        )];
        let row = |(name, counts): (&String, &Counts)| {
            [
                name.clone(),
                counts.isolated.to_string(),
                counts.untouched.to_string(),
                counts.refused.to_string(),
            ]
        };
        lines.extend(
            table(
                ["NAMESPACE", "ISOLATED", "UNTOUCHED", "REFUSED"],
                self.namespaces.iter().map(row),
            )
            .lines()
            .map(Into::into),
        );
        for Refused {
            namespace,
            reason,
            fix,
            pods,
        } in &self.refusals
        {
            let more = if pods.len() > MOST_NAMED { ", …" } else { "" };
            let named = pods[..pods.len().min(MOST_NAMED)].join(", ");
            lines.extend([
                String::new(),
                format!(
                    "{} refused in {namespace} ({named}{more}): {reason}",
                    pods.len()
                ),
                format!("  fix: {fix}"),
            ]);
        }
        lines
    }
}

/// Without the "pod a/b: " or "container c: " in front.
fn without_subject(refusal: &str) -> &str {
    refusal.split_once(": ").map_or(refusal, |(_, rest)| rest)
}
