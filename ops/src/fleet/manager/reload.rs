//! Puts a change of policy in force without a turn, and puts back a file that was edited by hand.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cri_shim_daemon::config::{self, DEFAULT_FILE, IsolationPolicy};
use cri_shim_daemon::daemon::state::DaemonState;

use super::rollout::{self, Applied};
use super::{fitness, keys};
use crate::install::{SERVICE_UNIT, live};

/// The signal of a reload has no answer, so the daemon is asked up to this many times.
const LOOKS: u32 = 50;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Reloader {
    /// A text that the node cannot take, and why.
    rejected: Option<(String, String)>,
}

impl Reloader {
    /// Makes as much of `wanted` the applied configuration as a reload can put in force. It fails
    /// if the node cannot take that, and then changes nothing.
    pub(super) fn adopt(&mut self, wanted: &toml::Table, applied: &mut Applied) -> Result<()> {
        let text = keys::text(&keys::reloadable(wanted, &applied.config.parse()?));
        if text == applied.config {
            return Ok(());
        }
        if let Some((_, why)) = self.rejected.as_ref().filter(|(bad, _)| *bad == text) {
            return Err(anyhow!("{why}"));
        }
        let candidate = rollout::path("candidate.toml");
        fs::write(&candidate, &text)?;
        let checked = check(&candidate);
        fs::remove_file(&candidate)?;
        if let Err(error) = &checked {
            self.rejected = Some((text, format!("{error:#}")));
            return checked;
        }
        applied.config = text;
        applied.write()
    }
}

fn check(candidate: &Path) -> Result<()> {
    rollout::run(
        rollout::shim()
            .args(["config", "check", "--config"])
            .arg(candidate),
    )?;
    match fitness::examine(candidate) {
        Err(error) if fitness::examine(DEFAULT_FILE.as_ref()).is_ok() => {
            Err(error.context("isolated pods could not start with these values"))
        }
        _ => Ok(()),
    }
}

/// Makes the file and the daemon agree with `text`. Returns whether that took anything.
pub(super) fn put_in_force(text: &str) -> Result<bool> {
    let policy = IsolationPolicy::of(&config::parse(text)?);
    let has_it =
        |daemon: &DaemonState| daemon.isolation_policy == policy && daemon.config_error.is_none();
    let is_written = fs::read_to_string(DEFAULT_FILE).is_ok_and(|file| file == text);
    if !is_written {
        rollout::replace(DEFAULT_FILE.as_ref(), text.as_bytes(), 0o644)?;
    }
    // A daemon that is down reads the file when it starts.
    let Ok(daemon) = fitness::ask_daemon() else {
        return Ok(!is_written);
    };
    if is_written && has_it(&daemon) {
        if daemon.awaiting_restart.is_empty() {
            return Ok(false);
        }
        // It was started with a file that had been edited. Its socket stays open, so calls wait.
        live::systemctl(&["restart", SERVICE_UNIT])?;
        return Ok(true);
    }
    live::systemctl(&["reload", SERVICE_UNIT]).context("cannot reload the shim")?;
    let has_arrived = (0..LOOKS).any(|_| {
        sleep(PAUSE);
        fitness::ask_daemon().is_ok_and(|daemon| has_it(&daemon))
    });
    ensure!(
        has_arrived,
        "the shim has not reloaded; see `journalctl -u cri-shim` on the node"
    );
    Ok(true)
}
