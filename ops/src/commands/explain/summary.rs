//! What turning the policy on would do, by namespace and by reason.

use std::collections::BTreeMap;

use cri_shim_agent::Refusal;
use cri_shim_agent::policy::Policy;
use cri_shim_agent::text::brief;
use serde::Serialize;

use super::Explained;
use crate::commands::output::table;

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
    pub(super) fn add(&mut self, containers: &[Explained], policy: &Policy) {
        let Some(Explained { namespace, pod, .. }) = containers.first() else {
            return;
        };
        let is_isolated = containers.iter().any(|container| {
            container
                .plan
                .as_ref()
                .is_some_and(|plan| plan.user_namespace.is_some())
        });
        // Containers that are refused for one reason count once.
        let refusals = containers.iter().filter_map(|c| c.refusal.as_ref());
        let refusals = BTreeMap::from_iter(refusals.map(|refusal| (&refusal.reason, refusal)));
        for counts in [
            &mut self.all,
            self.namespaces.entry(namespace.clone()).or_default(),
        ] {
            if !refusals.is_empty() {
                counts.refused += 1;
            } else if is_isolated {
                counts.isolated += 1;
            } else {
                counts.untouched += 1;
            }
        }
        for refusal in refusals.into_values() {
            let reason = brief(&refusal.reason);
            let mut all = self.refusals.iter_mut();
            match all.find(|known| known.namespace == *namespace && known.reason == reason) {
                Some(known) => known.pods.push(pod.clone()),
                None => self.refusals.push(Refused {
                    namespace: namespace.clone(),
                    reason: reason.into(),
                    fix: fix(refusal, policy.coverage(namespace).is_some()),
                    pods: vec![pod.clone()],
                }),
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
            "Forecast, if made anew: {isolated} isolated, {untouched} untouched, {refused} refused"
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

fn fix(refusal: &Refusal, is_under_policy: bool) -> String {
    let way_out = brief(refusal.way_out.as_deref().unwrap_or("change the pod"));
    if is_under_policy && refusal.yields_to_exemption {
        return format!("{way_out}, or add its namespace to [userns] exempt_namespaces");
    }
    way_out.into()
}
