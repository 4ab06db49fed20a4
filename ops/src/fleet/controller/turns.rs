//! Which nodes may change now: one canary for each revision, and then a few at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fleet::marks::{REMOVAL, REPAIR, State, Turn, TurnKind};
use crate::fleet::values::Rollout;

/// A manager takes its turn within a second. One that does not is gone, although its Node may
/// still be Ready.
const TAKING_LIMIT: Duration = Duration::from_secs(30);
/// So many first nodes must fail before the release is blamed, where none was known to be sound.
const MOST_TRIALS: usize = 3;

#[derive(Clone)]
pub(super) struct Candidate<'a> {
    pub(super) name: &'a str,
    pub(super) state: State,
    pub(super) revision: &'a str,
    /// Its turn for that revision.
    pub(super) turn: Option<TurnKind>,
    /// Its report is on the present values.
    pub(super) is_current: bool,
    pub(super) is_up: bool,
    pub(super) is_cordoned: bool,
    pub(super) is_verified: bool,
    /// The operator says that its failure is its own.
    pub(super) is_faulty: bool,
    /// It has just joined, and so has no workload yet.
    pub(super) is_new: bool,
    pub(super) unchanged_for: Duration,
}

/// A first node that its turn has harmed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Casualty {
    pub(super) node: String,
    revision: String,
    turn: TurnKind,
}

pub(super) struct Limits {
    batch: usize,
    /// A canary must stay sound for this long.
    watching: Duration,
    /// A node that works for longer has failed.
    work: Duration,
}

#[derive(Default)]
pub(super) struct Decision<'a> {
    pub(super) grants: Vec<(&'a str, Turn)>,
    /// For each revision that has stopped, the nodes that have stopped it.
    pub(super) halts: Vec<Vec<&'a str>>,
    /// They are to be handed to the next decision.
    pub(super) casualties: Vec<Casualty>,
}

/// What has become of a turn.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    NotTaken,
    UnderWay,
    Passed,
    Failed,
    /// The node went down at its work.
    Lost,
}

impl Limits {
    pub(super) fn of(rollout: &Rollout, nodes: usize) -> Self {
        Self {
            batch: rollout.batch_of(nodes),
            watching: Duration::from_secs(rollout.canary_seconds),
            work: Duration::from_secs(rollout.timeout_seconds),
        }
    }
}

impl Casualty {
    /// It stands in for a node that has since been deleted or replaced.
    fn as_candidate(&self, is_faulty: bool) -> Candidate<'_> {
        Candidate {
            name: &self.node,
            state: State::Failed,
            revision: &self.revision,
            turn: Some(self.turn),
            is_current: false,
            is_up: false,
            is_cordoned: false,
            is_verified: false,
            is_faulty,
            is_new: false,
            unchanged_for: Duration::ZERO,
        }
    }
}

/// Adds the casualties that are gone, as long as some node has their revision.
pub(super) fn recall<'a>(
    nodes: &mut Vec<Candidate<'a>>,
    casualties: &'a [Casualty],
    faulty: &[String],
) {
    for casualty in casualties {
        let mut peers = nodes
            .iter()
            .filter(|node| node.revision == casualty.revision);
        let is_in_use = peers.clone().next().is_some();
        if is_in_use && !peers.any(|node| node.name == casualty.node && node.turn.is_some()) {
            nodes.push(casualty.as_candidate(faulty.contains(&casualty.node)));
        }
    }
}

impl Candidate<'_> {
    fn is_first(&self) -> bool {
        matches!(self.turn, Some(TurnKind::Canary | TurnKind::Trial))
    }

    fn wants_a_turn(&self) -> bool {
        self.state == State::Waiting && self.turn.is_none() && self.is_current && self.is_up
    }

    fn progress(&self, limits: &Limits) -> Option<Progress> {
        let turn = self.turn.filter(|turn| *turn != TurnKind::New)?;
        Some(match self.state {
            State::Waiting if self.is_up && self.unchanged_for < TAKING_LIMIT => Progress::UnderWay,
            State::Waiting | State::Unsupported => Progress::NotTaken,
            State::Working if !self.is_up => Progress::Lost,
            State::Working if self.unchanged_for < limits.work => Progress::UnderWay,
            State::Working | State::Failed => Progress::Failed,
            State::Unfit if turn == TurnKind::Canary => Progress::Failed,
            _ if !self.is_first() => Progress::Passed,
            _ if !self.is_up => Progress::Lost,
            _ if self.unchanged_for < limits.watching => Progress::UnderWay,
            State::Ready | State::Unfit => Progress::Passed,
        })
    }
}

/// `nodes` must come in the same order each time, so that two controllers choose alike.
pub(super) fn decide<'a>(nodes: &[Candidate<'a>], limits: &Limits) -> Decision<'a> {
    let mut revisions = BTreeMap::<&str, Vec<&Candidate<'a>>>::new();
    for node in nodes {
        revisions.entry(node.revision).or_default().push(node);
    }
    let is_under_way = |node: &Candidate<'_>| node.progress(limits) == Some(Progress::UnderWay);
    let busy = nodes
        .iter()
        .filter(|node| is_under_way(node) && !node.is_first())
        .count();
    let mut room = limits.batch.saturating_sub(busy);
    let mut decision = Decision::default();
    for (revision, nodes) in revisions {
        let mut grant = |node: &Candidate<'a>, kind| {
            let revision = revision.into();
            decision.grants.push((node.name, Turn { kind, revision }));
        };
        let waiting = nodes.iter().filter(|node| node.wants_a_turn());
        let (new, old): (Vec<&Candidate<'a>>, Vec<_>) = waiting.partition(|node| node.is_new);
        new.into_iter().for_each(|node| grant(node, TurnKind::New));

        let is_proven = [REMOVAL, REPAIR].contains(&revision)
            || nodes.iter().any(|node| {
                node.turn == Some(TurnKind::Batch)
                    || node.progress(limits) == Some(Progress::Passed)
            });
        let harmed = harmed(&nodes, is_proven, limits);
        for node in harmed.iter().filter(|_| !is_proven) {
            decision.casualties.extend(node.turn.map(|turn| Casualty {
                node: node.name.into(),
                revision: revision.into(),
                turn,
            }));
        }
        if show_a_bad_release(&harmed, is_proven, limits) {
            if nodes.iter().any(|node| node.is_current) {
                decision
                    .halts
                    .push(harmed.iter().map(|node| node.name).collect());
            }
        } else if is_proven {
            for node in old.into_iter().take(room) {
                grant(node, TurnKind::Batch);
                room -= 1;
            }
        } else if !nodes.iter().any(|node| is_under_way(node))
            && let Some(node) = old
                .iter()
                .min_by_key(|node| (node.is_faulty, node.is_cordoned, !node.is_verified))
        {
            grant(
                node,
                if node.is_verified {
                    TurnKind::Canary
                } else {
                    TurnKind::Trial
                },
            );
        }
    }
    decision
}

fn harmed<'a, 'b>(
    nodes: &[&'b Candidate<'a>],
    is_proven: bool,
    limits: &Limits,
) -> Vec<&'b Candidate<'a>> {
    let is_harmed = |node: &&Candidate<'a>| match node.progress(limits) {
        _ if node.is_faulty => false,
        Some(Progress::Lost) => true,
        // Among the batches, a node that has been rolled back stops nobody.
        Some(Progress::Failed) => !is_proven,
        _ => false,
    };
    let mut harmed = Vec::from_iter(nodes.iter().copied().filter(is_harmed));
    harmed.sort_by_key(|node| node.name);
    harmed
}

fn show_a_bad_release(harmed: &[&Candidate<'_>], is_proven: bool, limits: &Limits) -> bool {
    if is_proven {
        return harmed.len() >= limits.batch.max(MOST_TRIALS);
    }
    harmed.len() >= MOST_TRIALS
        || harmed
            .iter()
            .any(|node| node.turn == Some(TurnKind::Canary))
}

#[cfg(test)]
mod tests {
    use super::TurnKind::{Batch, Canary, New, Trial};
    use super::*;

    const LIMITS: Limits = Limits {
        batch: 2,
        watching: Duration::from_secs(30),
        work: Duration::from_secs(600),
    };

    fn waiting(is_verified: bool) -> Vec<Candidate<'static>> {
        let node = |name| Candidate {
            name,
            state: State::Waiting,
            revision: "r",
            turn: None,
            is_current: true,
            is_up: true,
            is_cordoned: false,
            is_verified,
            is_faulty: false,
            is_new: false,
            unchanged_for: Duration::ZERO,
        };
        ["a", "b", "c", "d", "e", "f"].map(node).into()
    }

    fn had(node: &mut Candidate<'_>, turn: TurnKind, state: State, seconds: u64) {
        node.turn = Some(turn);
        node.state = state;
        node.unchanged_for = Duration::from_secs(seconds);
    }

    fn grants<'a>(nodes: &[Candidate<'a>]) -> Vec<(&'a str, TurnKind)> {
        let grants = decide(nodes, &LIMITS).grants.into_iter();
        grants.map(|(name, turn)| (name, turn.kind)).collect()
    }

    #[test]
    fn one_sound_canary_is_watched_and_then_batches_follow() {
        let mut nodes = waiting(true);
        nodes[0].is_up = false;
        nodes[1].is_verified = false;
        assert_eq!(grants(&nodes), [("c", Canary)]);
        for state in [State::Waiting, State::Working, State::Ready] {
            had(&mut nodes[2], Canary, state, 29);
            assert_eq!(grants(&nodes), []);
        }
        had(&mut nodes[2], Canary, State::Ready, 30);
        assert_eq!(grants(&nodes), [("b", Batch), ("d", Batch)]);
        had(&mut nodes[1], Batch, State::Failed, 0);
        had(&mut nodes[3], Batch, State::Working, 0);
        assert_eq!(grants(&nodes), [("e", Batch)]);
    }

    #[test]
    fn a_harmed_canary_stops_its_revision_until_it_is_called_faulty() {
        for (state, is_up, seconds) in [
            (State::Failed, true, 0),
            (State::Unfit, true, 0),
            (State::Working, false, 0),
            (State::Working, true, 600),
            (State::Ready, false, 0),
        ] {
            let mut nodes = waiting(true);
            had(&mut nodes[0], Canary, state, seconds);
            nodes[0].is_up = is_up;
            had(&mut nodes[5], New, State::Ready, 100);
            assert_eq!(decide(&nodes, &LIMITS).halts, [["a"]], "{state:?}");
            assert_eq!(grants(&nodes), []);
            nodes[0].is_cordoned = true;
            assert_eq!(grants(&nodes), []);
            nodes[0].is_faulty = true;
            assert_eq!(grants(&nodes), [("b", Canary)]);
        }
    }

    #[test]
    fn a_halt_outlasts_its_canarys_node_and_not_its_revision() {
        let mut nodes = waiting(true);
        had(&mut nodes[0], Canary, State::Failed, 0);
        let casualties = decide(&nodes, &LIMITS).casualties;
        let recalled = |mut nodes, faulty: &[String]| {
            recall(&mut nodes, &casualties, faulty);
            let decision = decide(&nodes, &LIMITS);
            (decision.grants.len(), decision.casualties == casualties)
        };
        assert_eq!(recalled(nodes.clone(), &[]), (0, true));
        assert_eq!(recalled(nodes[1..].to_vec(), &[]), (0, true));
        assert_eq!(recalled(waiting(true), &[]), (0, true));
        assert_eq!(recalled(nodes[1..].to_vec(), &["a".into()]), (1, false));
        let mut corrected = waiting(true);
        corrected.iter_mut().for_each(|node| node.revision = "s");
        assert_eq!(recalled(corrected, &[]), (1, false));
    }

    #[test]
    fn a_first_install_stops_at_the_third_failure() {
        let mut nodes = waiting(false);
        for index in 0..3 {
            assert_eq!(grants(&nodes), [(nodes[index].name, Trial)]);
            had(&mut nodes[index], Trial, State::Failed, 0);
        }
        assert_eq!(decide(&nodes, &LIMITS).halts, [["a", "b", "c"]]);
    }

    #[test]
    fn a_turn_that_is_not_taken_holds_nobody_up() {
        let mut nodes = waiting(true);
        had(&mut nodes[0], Canary, State::Waiting, 30);
        assert_eq!(grants(&nodes), [("b", Canary)]);
    }

    #[test]
    fn batches_stop_once_they_take_nodes_down() {
        let mut nodes = waiting(true);
        for index in 0..3 {
            assert_eq!(grants(&nodes).len(), if index == 0 { 1 } else { 2 });
            had(&mut nodes[index], Batch, State::Working, 0);
            nodes[index].is_up = false;
        }
        assert_eq!(grants(&nodes), []);
    }

    #[test]
    fn new_nodes_wait_for_nobody_and_each_revision_has_its_own_canary() {
        let mut nodes = waiting(true);
        nodes[2].revision = "s";
        for node in &mut nodes[3..] {
            node.is_new = true;
        }
        let expected = [
            ("d", New),
            ("e", New),
            ("f", New),
            ("a", Canary),
            ("c", Canary),
        ];
        assert_eq!(grants(&nodes), expected);
    }

    #[test]
    fn a_removal_goes_in_batches_from_the_start() {
        let mut nodes = waiting(true);
        nodes.iter_mut().for_each(|node| node.revision = REMOVAL);
        assert_eq!(grants(&nodes), [("a", Batch), ("b", Batch)]);
    }
}
