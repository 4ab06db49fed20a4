//! Finds what this node needs, and what can be said of it. All of it runs in the node's root directory.

use std::process::Command;

use anyhow::{Result, anyhow};
use cri_shim_daemon::config::{self, IsolationPolicy};
use cri_shim_oci::state_file;

use super::health::{Health, Monitor};
use super::programs::{self, Programs};
use super::reload::{self, Reloader};
use super::rollout::{self, Applied, Order, Outcome, UNIT};
use super::{COMMAND, keys, owner};
use crate::fleet::digest;
use crate::fleet::marks::{MarkedNode, REMOVAL, REPAIR, Report, State, Vouching};
use crate::fleet::values::Release;
use crate::install::kinds::{self, Found};
use crate::install::tree::Tree;
use crate::install::{SERVICE_UNIT, live, unit};

const LONGEST_REASON: usize = 1000;

pub(super) struct ManagedNode {
    pod_uid: String,
    image: String,
    programs: Programs,
    reloader: Reloader,
    may_be_at_work: bool,
    is_supported: bool,
    pub(super) monitor: Monitor,
}

pub(super) enum Step {
    /// It is not this release's, and may be another's.
    Foreign(Option<String>),
    Removed,
    /// It is to be removed, and is not Ready. The controller takes the marks off such a node.
    MissesRemoval,
    Report(Box<Finding>),
}

#[derive(Default)]
pub(super) struct Finding {
    pub(super) report: Report,
    /// `None` leaves those marks as they are.
    pub(super) vouching: Option<Vouching>,
    /// The kubelet calls through a shim that has the wanted policy.
    pub(super) has_policy: bool,
    /// It is to be started once the node is marked.
    pub(super) order: Option<Order>,
}

impl Finding {
    fn say(&mut self, state: State, reason: impl Into<String>) {
        let mut reason = reason.into();
        reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
        self.report.state = state;
        self.report.reason = reason;
    }
}

impl ManagedNode {
    pub(super) fn new(pod_uid: &str, image: &str, programs: Programs) -> Self {
        Self {
            pod_uid: pod_uid.into(),
            image: image.into(),
            programs,
            reloader: Reloader::default(),
            may_be_at_work: true,
            is_supported: false,
            monitor: Monitor::new(),
        }
    }

    pub(super) fn may_be_at_work(&self) -> bool {
        self.may_be_at_work
    }

    pub(super) fn examine(&mut self, release: &Release, node: &MarkedNode) -> Result<Step> {
        let values = &release.values;
        let mut finding = Finding::default();
        finding.report.values_id.clone_from(&release.values_id);
        let owner = owner::read()?;
        let other = owner
            .as_deref()
            .or(node.owner().filter(|_| !rollout::is_installed()));
        let other = other.filter(|owner| *owner != release.name);
        let other = other.filter(|owner| !values.take_over_from.iter().any(|name| name == owner));
        // A removal reaches every node, since the selector may have changed.
        let is_unknown = values.uninstall.enabled
            && owner.is_none()
            && node.owner().is_none()
            && !values.node_selector.matches(&node.labels);
        if other.is_some() || is_unknown {
            self.may_be_at_work = false;
            return Ok(Step::Foreign(other.map(Into::into)));
        }
        if self.may_be_at_work {
            self.may_be_at_work = live::has_systemd() && live::is_active(UNIT)?;
        }
        if values.uninstall.enabled && !self.may_be_at_work && !rollout::is_installed() {
            return Ok(Step::Removed);
        }
        if values.uninstall.enabled && !node.is_up {
            return Ok(Step::MissesRemoval);
        }
        if let Some(reason) = self.obstacle()? {
            finding.say(State::Unsupported, reason);
            finding.vouching = Some(Vouching::default());
            return Ok(Step::Report(finding.into()));
        }
        let found = match owner::claim(release) {
            Ok(owner) if owner != release.name => return Ok(Step::Foreign(Some(owner))),
            Ok(_) if self.may_be_at_work => {
                // Until it has ended, the work may still be rolled back.
                finding.report = node.report.clone().unwrap_or(finding.report);
                finding.say(State::Working, format!("{UNIT} is at work on the node"));
                return Ok(Step::Report(finding.into()));
            }
            Ok(_) if values.uninstall.enabled => self.examine_removal(release, node, &mut finding),
            Ok(_) => self.examine_install(release, node, &mut finding),
            Err(error) => Err(error),
        };
        if let Err(error) = found {
            self.health(&mut finding);
            finding.say(State::Failed, format!("{error:#}"));
        }
        Ok(Step::Report(finding.into()))
    }

    /// Why the chart cannot put the shim on this node.
    fn obstacle(&mut self) -> Result<Option<String>> {
        if self.is_supported {
            return Ok(None);
        }
        let tree = Tree::at("/");
        if let Found::Refused(reason) = kinds::detect(&tree)? {
            return Ok(Some(reason));
        }
        if !live::has_systemd() {
            return Ok(Some(
                "systemd does not run here; leave this node out with nodeSelector".into(),
            ));
        }
        let unit = unit::find(&tree, SERVICE_UNIT);
        if unit.is_some_and(|unit| !unit.starts_with("/etc") || !rollout::is_installed())
            && !self.may_be_at_work
        {
            let reason = "cri-shim was installed here in another way; remove that, or leave this node out with nodeSelector";
            return Ok(Some(reason.into()));
        }
        self.is_supported = true;
        Ok(None)
    }

    fn examine_install(
        &mut self,
        release: &Release,
        node: &MarkedNode,
        finding: &mut Finding,
    ) -> Result<()> {
        let pool = release.pool_of(&node.labels);
        finding.report.pool = pool.map_or(String::new(), |pool| pool.name.clone());
        let common = keys::taking_a_restart(&release.keys(pool, 1)?);
        let with_wrapper = release.values.wrapper;
        let revision = digest::of(format!("{} {with_wrapper} {common}", self.programs.digest));
        finding.report.revision.clone_from(&revision);

        let mut applied = Applied::read()?;
        let earlier = applied
            .as_ref()
            .and_then(|applied| applied.config.parse().ok());
        let wanted = keys::for_this_node(release, pool, &node.name, &earlier.unwrap_or_default());
        let mut reloaded = Ok(());
        if let Some(applied) = &mut applied {
            if let Ok(wanted) = &wanted {
                reloaded = self.reloader.adopt(wanted, applied);
            }
            let changed = reload::put_in_force(&applied.config);
            if !matches!(changed, Ok(false)) {
                self.monitor.forget_diagnosis();
            }
            reloaded = reloaded.and(changed.map(drop));
        }
        let text = keys::text(&wanted?);
        let health = self.health(finding);
        if release.values.image_reference != self.image {
            // Only the next pod knows what the new programs need and accept.
            finding.report.values_id.clear();
            finding.say(State::Waiting, "waiting for the pod of the new image");
            return Ok(());
        }
        finding.has_policy = health.policy == Some(IsolationPolicy::of(&config::parse(&text)?));

        let restart_keys = |text: &str| text.parse().ok().as_ref().map(keys::taking_a_restart);
        let is_outdated = !self.programs.are_in(&rollout::path("bin"))
            || applied.is_none_or(|applied| {
                applied.with_wrapper != Some(with_wrapper)
                    || restart_keys(&applied.config) != restart_keys(&text)
            });
        // A change of policy does not run a failed release again, unless the policy was at fault.
        let doubtful = match reloaded {
            Ok(_) => String::new(),
            Err(_) => digest::of(&text),
        };
        let order = Order {
            attempt: format!("{} {revision} {doubtful}", self.pod_uid),
            config: Some(text),
            with_wrapper,
            force: false,
            must_stay_fit: node.enforced().is_some(),
        };
        let outcome = Outcome::of(&order)?;
        // Each pod tries once to repair a node that has lost the shim's edits.
        let needs_repair = health.may_be_repaired && outcome.is_none();
        match (outcome.and_then(|outcome| outcome.error), health.fault) {
            (Some(error), _) if is_outdated => {
                finding.say(
                    State::Failed,
                    format!("{error}\nDelete its pod to try again."),
                );
            }
            // A node with that taint has no workload that a bad release could harm.
            _ if is_outdated => take_turn(node, node.has_start_up_taint(), order, finding),
            _ if needs_repair => {
                finding.report.revision = REPAIR.into();
                take_turn(node, node.has_start_up_taint(), order, finding);
            }
            (_, Some(fault)) => finding.say(State::Unfit, fault),
            (_, None) => match reloaded {
                Ok(()) => finding.say(State::Ready, ""),
                Err(error) => finding.say(
                    State::Failed,
                    format!("it keeps its earlier values: {error:#}"),
                ),
            },
        }
        Ok(())
    }

    fn examine_removal(
        &mut self,
        release: &Release,
        node: &MarkedNode,
        finding: &mut Finding,
    ) -> Result<()> {
        finding.report.revision = REMOVAL.into();
        self.health(finding);
        let force = release.values.uninstall.force;
        let order = Order {
            attempt: format!("{} {REMOVAL} {force}", self.pod_uid),
            config: None,
            with_wrapper: false,
            force,
            must_stay_fit: false,
        };
        if let Some(error) = Outcome::of(&order)?.and_then(|outcome| outcome.error) {
            return Err(anyhow!("{error}\nDelete its pod to try again."));
        }
        take_turn(node, false, order, finding);
        if finding.order.is_some() {
            finding.vouching = Some(Vouching::default());
        }
        Ok(())
    }

    /// Also writes what it finds into `finding`.
    fn health(&mut self, finding: &mut Finding) -> Health {
        let health = self.monitor.check(&mut finding.report);
        finding.vouching.clone_from(&health.vouching);
        health
    }

    /// A failure to start the work is that order's outcome.
    pub(super) fn start(&mut self, order: &Order) -> Result<()> {
        self.monitor.forget_diagnosis();
        self.may_be_at_work = true;
        let dir = rollout::path("next");
        let mut start = || {
            self.programs.copy_to(&dir)?;
            state_file::write(&dir.join("order.json"), order)?;
            let mut command = Command::new("systemd-run");
            command.args(["--quiet", "--collect", "--unit", UNIT]);
            command.arg(dir.join(programs::NAMES[0]));
            rollout::run(command.args([COMMAND, "apply"]).arg(&dir))
        };
        start().or_else(|error| Outcome::write(order, Some(&error)))
    }
}

fn take_turn(node: &MarkedNode, needs_none: bool, order: Order, finding: &mut Finding) {
    let turn = node
        .turn()
        .filter(|turn| turn.revision == finding.report.revision);
    if turn.is_some() || needs_none {
        finding.say(State::Working, format!("{UNIT} is at work on the node"));
        finding.has_policy = false;
        finding.order = Some(order);
    } else {
        finding.say(State::Waiting, "waiting for its turn");
    }
}
