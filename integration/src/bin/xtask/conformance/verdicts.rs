//! critest's reports, compared spec by spec.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use serde_json::Value;

/// By the spec's name: `None` for a pass, else its state and critest's reason.
pub(super) struct Verdicts(BTreeMap<String, Option<String>>);

impl Verdicts {
    pub(super) fn read(report: &Value) -> Result<Self> {
        let specs = report[0]["SpecReports"].as_array();
        let specs = specs.context("critest's report lists no specs")?.iter();
        let mut verdicts = BTreeMap::new();
        for spec in specs.filter(|spec| spec["LeafNodeType"] == "It") {
            let within = spec["ContainerHierarchyTexts"].as_array().into_iter();
            let parts = within.flatten().chain([&spec["LeafNodeText"]]);
            let name = Vec::from_iter(parts.filter_map(Value::as_str)).join(" / ");
            let state = spec["State"].as_str().context("a spec has no state")?;
            let reason = spec["Failure"]["Message"]
                .as_str()
                .unwrap_or("not selected");
            let reason = Vec::from_iter(reason.split_whitespace().take(30)).join(" ");
            let verdict = (state != "passed").then(|| format!("{state}: {reason}"));
            let mut name = name.replace("[k8s.io] ", "");
            while verdicts.contains_key(&name) {
                name.push_str(" (again)");
            }
            verdicts.insert(name, verdict);
        }
        Ok(Self(verdicts))
    }

    pub(super) fn passes(&self) -> usize {
        self.0.values().filter(|fault| fault.is_none()).count()
    }

    /// `None` for a pass.
    fn of(&self, spec: &str) -> Option<&str> {
        self.0.get(spec).map_or(Some("missing"), Option::as_deref)
    }
}

pub(super) struct Comparison {
    runtime: String,
    pub(super) direct: Verdicts,
    shim: Verdicts,
    /// Specs that passed through the shim only in a second run, with their first verdict.
    second_tries: Vec<(String, String)>,
}

impl Comparison {
    pub(super) fn new(runtime: String, direct: Verdicts, shim: Verdicts) -> Self {
        Self {
            runtime,
            direct,
            shim,
            second_tries: Vec::new(),
        }
    }

    /// The specs that pass directly and not through the shim.
    pub(super) fn losses(&self) -> Vec<String> {
        self.faults(|spec| self.direct.of(spec).is_none())
    }

    fn lost(&self) -> impl Iterator<Item = &String> {
        let is_lost =
            |spec: &&String| self.direct.of(spec).is_none() && self.shim.of(spec).is_some();
        self.direct.0.keys().filter(is_lost)
    }

    /// A regular expression for critest that matches the lost specs, if there are any.
    pub(super) fn pattern_of_losses(&self) -> Option<String> {
        let pattern = |spec: &String| {
            let leaf = spec.rsplit(" / ").next().unwrap_or(spec);
            (leaf.trim_end_matches(" (again)")).replace(|c: char| !c.is_alphanumeric(), ".")
        };
        let patterns = Vec::from_iter(self.lost().map(pattern));
        (!patterns.is_empty()).then(|| patterns.join("|"))
    }

    /// Counts the lost specs that pass in a `second` run through the shim.
    pub(super) fn amend(&mut self, second: &Verdicts) {
        let mended = self.lost().filter(|spec| second.of(spec).is_none());
        for spec in Vec::from_iter(mended.cloned()) {
            let first = self.shim.0.insert(spec.clone(), None).flatten();
            self.second_tries.push((spec, first.unwrap_or_default()));
        }
    }

    /// The specs with `topic` in their name that do not pass through the shim.
    pub(super) fn unmet_through_shim(&self, topic: &str) -> Vec<String> {
        if self.direct.0.keys().any(|spec| spec.contains(topic)) {
            self.faults(|spec| spec.contains(topic))
        } else {
            vec![format!("critest has no spec on {topic}")]
        }
    }

    fn faults(&self, must_pass: impl Fn(&str) -> bool) -> Vec<String> {
        let specs = self.direct.0.keys().filter(|spec| must_pass(spec));
        let fault = |spec: &String| {
            let (runtime, verdict) = (&self.runtime, self.shim.of(spec)?);
            Some(format!("{runtime}, through the shim: {spec}: {verdict}"))
        };
        specs.filter_map(fault).collect()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (runtime, all) = (&self.runtime, self.direct.0.len());
        let (direct, shim) = (self.direct.passes(), self.shim.passes());
        writeln!(
            f,
            "{runtime}: of {all} specs, {direct} pass directly and {shim} through the shim"
        )?;
        for spec in self.direct.0.keys() {
            match [&self.direct, &self.shim].map(|run| run.of(spec).unwrap_or("passed")) {
                ["passed", "passed"] => {}
                [direct, shim] if direct == shim => writeln!(f, "  {spec}\n    both   {direct}")?,
                [direct, shim] => writeln!(f, "  {spec}\n    direct {direct}\n    shim   {shim}")?,
            }
        }
        for (spec, first) in &self.second_tries {
            writeln!(
                f,
                "  {spec}\n    shim   passed a second run; the first {first}"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn verdicts(states: &[&str]) -> Verdicts {
        let spec =
            |(state, name)| json!({"LeafNodeType": "It", "LeafNodeText": name, "State": state});
        let specs = Vec::from_iter(states.iter().zip(["a", "b", "c", "d", "e"]).map(spec));
        Verdicts::read(&json!([{"SpecReports": specs}])).unwrap()
    }

    #[test]
    fn a_skipped_or_missing_spec_is_lost_like_a_failed_one() {
        let direct = verdicts(&["passed", "failed", "passed", "passed", "passed"]);
        let shim = verdicts(&["passed", "failed", "failed", "skipped"]);
        let losses = Comparison::new("r".into(), direct, shim).losses();
        let lost = losses.iter().map(|loss| loss.split(": ").nth(1).unwrap());
        assert_eq!(Vec::from_iter(lost), ["c", "d", "e"]);
    }

    #[test]
    fn a_second_run_mends_only_what_passes_in_it_and_is_reported() {
        let direct = verdicts(&["passed", "failed", "passed"]);
        let mut both = Comparison::new("r".into(), direct, verdicts(&["failed"; 3]));
        assert_eq!(both.pattern_of_losses().unwrap(), "a|c");
        both.amend(&verdicts(&["passed", "passed", "skipped"]));
        assert_eq!(both.pattern_of_losses().unwrap(), "c");
        assert_eq!(both.shim.passes(), 1);
        assert!(
            both.to_string()
                .contains("a\n    shim   passed a second run")
        );
    }
}
