//! The Namespace label that puts a namespace under the policy, and what a node knows of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::Mode;

pub const LABEL: &str = "cri-shim/userns";

/// How the policy covers a namespace. The stricter one is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Coverage {
    Audit,
    Enforce,
}

/// The namespaces that have the label, by name.
pub type Labelled = BTreeMap<String, Coverage>;

impl Coverage {
    /// A misspelt value enforces, as Pod Security's do, since whoever set it wanted some policy.
    pub fn of_label(value: &str) -> Self {
        match value {
            "audit" => Self::Audit,
            _ => Self::Enforce,
        }
    }

    pub fn of_mode(mode: Mode) -> Option<Self> {
        match mode {
            Mode::Enforce => Some(Self::Enforce),
            Mode::Audit => Some(Self::Audit),
            Mode::Off => None,
        }
    }
}

/// One namespace's label. The UID tells it from an earlier namespace of the same name.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub uid: String,
    pub coverage: Coverage,
}

/// The labels by a watch, and by single questions, whose answers may be ahead of the watch.
///
/// An answer counts until the watch has caught up with it. So a late event about an earlier
/// namespace of the same name cannot take a new one out of the policy.
#[derive(Default)]
pub struct KnownLabels {
    watched: Labelled,
    answered: BTreeMap<String, Answer>,
    /// The list that is arriving.
    listed: Labelled,
}

struct Answer {
    label: Label,
    predates_list: bool,
}

impl KnownLabels {
    /// They stand until the first list has arrived.
    pub fn from_stored(watched: Labelled) -> Self {
        Self {
            watched,
            ..Self::default()
        }
    }

    pub fn all(&self) -> Labelled {
        let mut all = self.watched.clone();
        for (name, Answer { label, .. }) in &self.answered {
            let coverage = all.entry(name.clone()).or_insert(label.coverage);
            *coverage = label.coverage.max(*coverage);
        }
        all
    }

    /// No question could make such a namespace's policy stricter.
    pub fn is_watched_as_enforced(&self, name: &str) -> bool {
        self.watched.get(name) == Some(&Coverage::Enforce)
    }

    /// Takes the answer to a question about one namespace.
    pub fn answer(&mut self, name: &str, label: Option<Label>) {
        match label.filter(|label| Some(&label.coverage) > self.watched.get(name)) {
            Some(label) => {
                let answer = Answer {
                    label,
                    predates_list: false,
                };
                self.answered.insert(name.into(), answer)
            }
            None => self.answered.remove(name),
        };
    }

    /// The list must be one that reflects every change before this moment.
    pub fn begin_list(&mut self) {
        self.listed.clear();
        for answer in self.answered.values_mut() {
            answer.predates_list = true;
        }
    }

    pub fn add_to_list(&mut self, name: String, label: &Label) {
        self.listed.insert(name, label.coverage);
    }

    pub fn end_list(&mut self) {
        self.watched = std::mem::take(&mut self.listed);
        self.answered.retain(|name, answer| {
            !answer.predates_list && Some(&answer.label.coverage) > self.watched.get(name)
        });
    }

    pub fn apply(&mut self, name: String, label: &Label) {
        let has_caught_up = |answer: &Answer| {
            answer.label.uid == label.uid && answer.label.coverage <= label.coverage
        };
        if self.answered.get(&name).is_some_and(has_caught_up) {
            self.answered.remove(&name);
        }
        self.watched.insert(name, label.coverage);
    }

    /// The namespace with this UID has gone, or has lost its label.
    pub fn delete(&mut self, name: &str, uid: &str) {
        if (self.answered.get(name)).is_some_and(|answer| answer.label.uid == uid) {
            self.answered.remove(name);
        }
        self.watched.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::Coverage::{Audit, Enforce};
    use super::*;

    fn label(uid: &str, coverage: Coverage) -> Label {
        let uid = uid.into();
        Label { uid, coverage }
    }

    #[test]
    fn late_events_of_an_earlier_namespace_leave_the_new_one_covered() {
        let mut known = KnownLabels::default();
        known.answer("a", Some(label("new", Enforce)));
        known.apply("a".into(), &label("old", Enforce));
        known.delete("a", "old");
        assert_eq!(known.all()["a"], Enforce);
        known.apply("a".into(), &label("new", Enforce));
        known.apply("a".into(), &label("new", Audit));
        assert_eq!(known.all()["a"], Audit);
        known.delete("a", "new");
        assert_eq!(known.all(), Labelled::new());
    }

    #[test]
    fn a_list_replaces_only_what_was_known_before_it_began() {
        let mut known = KnownLabels::from_stored([("stored".into(), Enforce)].into());
        known.answer("before", Some(label("1", Enforce)));
        known.begin_list();
        known.answer("during", Some(label("2", Enforce)));
        known.add_to_list("listed".into(), &label("3", Audit));
        assert_eq!(known.all().len(), 3);
        known.end_list();
        let expected = [("during".into(), Enforce), ("listed".into(), Audit)];
        assert_eq!(known.all(), expected.into());
    }

    #[test]
    fn a_misspelt_value_enforces() {
        let values = ["audit", "enforce", "Audit", "true", ""];
        let expected = [Audit, Enforce, Enforce, Enforce, Enforce];
        assert_eq!(values.map(Coverage::of_label), expected);
    }
}
