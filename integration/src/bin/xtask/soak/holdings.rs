//! Nothing is given to two pods at once, and nothing stays taken when all have gone.

use std::collections::HashMap;
use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{online_cpus, parse_cpus};
use cri_shim_integration::wait;
use serde_json::Value;

use super::equipment::{CLAIMED, Equipment};
use super::progress::Progress;
use super::wish::{Testimony, Wish};

/// The five minutes for which the shim keeps what a lost call may have made, a pass to notice
/// it, a pass to free it, and a minute's slack.
const PATIENCE: Duration = Duration::from_secs(8 * 60);

/// Files that stay however few pods there are.
const NODES_OWN: [&str; 6] = [
    "lock",
    "cpus.lock",
    "last-writer.json",
    "last-good-config.json",
    "isolation-not-enforced",
    "pulls.json",
];

/// By pod: from when its container is seen to run until it is told to stop.
#[derive(Default)]
pub(super) struct Holdings(Mutex<HashMap<String, Holding>>);

struct Holding {
    /// What no other pod may have.
    things: Vec<String>,
    exclusive_cpu: Option<u32>,
    since: Instant,
    pid: u32,
}

impl Holdings {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Holding>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For the container with process `pid`, whose create was sent after `asked_at`.
    pub(super) fn take(
        &self,
        node: &Node,
        wish: &Wish,
        seen: &Testimony,
        (pid, asked_at): (u32, Instant),
    ) -> Result<()> {
        let ids = (seen.root != 0).then(|| format!("the host ids from {}", seen.root));
        let gpus = seen.named("gpu").into_iter().map(String::from);
        let new = Holding {
            things: gpus.chain(ids).collect(),
            exclusive_cpu: seen.cpus.first().copied().filter(|_| wish.exclusive_cpu),
            since: Instant::now(),
            pid,
        };
        let mut all = self.lock();
        for (rival, held) in &*all {
            if let Some(thing) = new.things.iter().find(|thing| held.things.contains(thing)) {
                bail!("it was given {thing}, which {rival} has");
            }
            if let Some(cpu) = held.exclusive_cpu.filter(|_| held.since < asked_at) {
                ensure!(!seen.cpus.contains(&cpu), "it began on {rival}'s CPU {cpu}");
            }
        }
        all.insert(wish.name.clone(), new);

        for (pod, held) in &*all {
            let cpus = cpus_of(node, held.pid).with_context(|| format!("{pod} has died"))?;
            for (owner, owned) in &*all {
                if let Some(cpu) = owned.exclusive_cpu {
                    let is_right = if owner == pod {
                        cpus == [cpu]
                    } else {
                        !cpus.contains(&cpu)
                    };
                    ensure!(is_right, "{pod} runs on {cpus:?}, and {cpu} is {owner}'s");
                }
            }
        }
        Ok(())
    }

    pub(super) fn release(&self, wish: &Wish) {
        self.lock().remove(&wish.name);
    }

    /// Waits until the pods that are left, which share CPUs, have all of them again.
    pub(super) fn await_all_cpus(&self, node: &Node) -> Result<()> {
        wait::until("the exclusive CPUs to come back", PATIENCE, || {
            for (pod, held) in &*self.lock() {
                let cpus = cpus_of(node, held.pid)?;
                ensure!(cpus == online_cpus()?, "{pod} runs on {cpus:?}");
            }
            Ok(())
        })
    }
}

fn cpus_of(node: &Node, pid: u32) -> Result<Vec<u32>> {
    parse_cpus(&node.cpus_of(pid)?)
}

pub(super) fn await_all_freed(
    node: &Node,
    equipment: &Equipment,
    progress: &Progress,
) -> Result<()> {
    let start = Instant::now();
    wait::until("the shim to free all that it gave", PATIENCE, || {
        let mut left = records(node)?;
        let prepared = CLAIMED.iter().filter(|claim| equipment.is_prepared(claim));
        left.extend(prepared.map(|claim| format!("the claim {claim}")));
        ensure!(left.is_empty(), "leaked: {left:#?}");
        Ok(())
    })?;
    progress.add("seconds until all was freed", start.elapsed().as_secs());
    Ok(())
}

/// The shim's files that belong to a pod, the remains of interrupted writes included.
fn records(node: &Node) -> Result<Vec<String>> {
    let (mut records, mut paths) = (Vec::new(), vec![node.run_dir(), node.state_dir()]);
    while let Some(path) = paths.pop() {
        if let Ok(directory) = fs::read_dir(&path) {
            paths.extend(directory.flatten().map(|entry| entry.path()));
        } else if path.ends_with("cpus.json") {
            let ledger: Value = fs::read_to_string(path)?.parse()?;
            let users = ledger["users"]
                .as_object()
                .context("cpus.json has no users")?;
            records.extend(users.keys().map(|user| format!("the CPUs of {user}")));
        } else if !NODES_OWN.iter().any(|name| path.ends_with(name)) {
            records.push(path.display().to_string());
        }
    }
    Ok(records)
}
