//! Takes pods through their lives as a kubelet would: after any failure it lists, and tries again.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::{BUSYBOX, CLOSED_REGISTRY, Node, fixtures};
use cri_shim_integration::wait;
use serde_json::Value;

use super::equipment::{CLAIMED, Equipment};
use super::faults::recover_from_known_crash;
use super::holdings::Holdings;
use super::progress::Progress;
use super::wish::Wish;

/// For one step to succeed, over all of its tries.
const PATIENCE: Duration = Duration::from_secs(240);

const LOST_CONNECTION: [&str; 3] = ["server: EOF", "connection reset", "broken pipe"];
/// The shim's only fair complaints: a daemon is down or has just come back, or another pod is in
/// the way.
const EXCUSES: [&str; 7] = [
    "as CRI-O does when it restarts",
    "another container has been starting on its CPUs",
    "cannot reach the runtime",
    "lost the connection to the runtime",
    "no device plugin",
    "no DRA driver",
    "code = ResourceExhausted",
];

pub(super) struct Agent<'a> {
    pub(super) node: &'a Node,
    pub(super) seed: u64,
    pub(super) equipment: &'a Equipment,
    pub(super) progress: &'a Progress,
    pub(super) holdings: &'a Holdings,
}

pub(super) struct Life {
    wish: Wish,
    volume: PathBuf,
    sandbox: String,
    /// Never used twice: CRI-O would answer with the stopped sandbox of that name.
    sandbox_attempt: u32,
    /// Of the container; the last one runs.
    attempt: u32,
    attempted_at: Instant,
}

impl Agent<'_> {
    /// Each pod runs on while the next one starts.
    pub(super) fn work(&self) -> Result<()> {
        let mut previous = None;
        loop {
            let next = self.progress.next_pod().map(|number| {
                let wish = Wish::draw(self.seed, number, self.node.setup());
                let about = format!("{wish:?}");
                self.begin(wish).context(about)
            });
            if let Some(life) = std::mem::replace(&mut previous, next.transpose()?) {
                self.end(&life)
                    .with_context(|| format!("{:?}", life.wish))?;
            }
            if previous.is_none() {
                return Ok(());
            }
        }
    }

    pub(super) fn begin(&self, wish: Wish) -> Result<Life> {
        let volume = fixtures::volume(self.node)?;
        // Open to all, so that a container with the wrong ids can still testify.
        fs::set_permissions(&volume, PermissionsExt::from_mode(0o777))?;
        let mut sandbox_attempt = 0;
        let (sandbox, config) = self.run_sandbox(&wish, &mut sandbox_attempt)?;
        let mut life = Life {
            wish,
            volume,
            sandbox,
            sandbox_attempt,
            attempt: 0,
            attempted_at: Instant::now(),
        };
        let id = self.persist("the container", || self.run_container(&mut life, &config))?;
        let seen = wait::until("the container to testify", PATIENCE, || {
            let verdict = life.wish.judge(&life.volume, life.attempt);
            verdict.transpose().context("it has not")
        })??;
        let pid = self.node.processes_of(&id)?.into_iter().min();
        let container = (pid.context("it has died")?, life.attempted_at);
        (self.holdings).take(self.node, &life.wish, &seen, container)?;

        if life.wish.resized {
            let update = ["update", "--memory=268435456", &id];
            self.persist("a resize", || self.crictl(&update))?;
        }
        if life.wish.failed_pull {
            self.persist("a pull to fail for its cause", || {
                let pulled = (self.node.shim()).run(&["pull", &format!("{CLOSED_REGISTRY}/a:1")]);
                let error = pulled.err().context("it succeeded")?;
                ensure!(error.to_string().contains("RegistryUnavailable"), error);
                Ok(())
            })?;
        }
        Ok(life)
    }

    /// Returns the sandbox's id and the file with its config.
    fn run_sandbox(&self, wish: &Wish, attempt: &mut u32) -> Result<(String, String)> {
        let name = &wish.name;
        let class = if wish.exclusive_cpu { "" } else { "/burstable" };
        let cgroup = format!("{}/kubepods{class}/{name}", self.node.cgroup_parent());
        let logs = self.node.path("logs").join(name);
        fs::create_dir_all(&logs)?;
        let mut config = wish.pod().json(name, &cgroup, &logs);
        let file = self.write(name, &config)?;
        let id = self.persist("the sandbox", || {
            if *attempt > 0 {
                let ready = [
                    "pods",
                    "-q",
                    "--state=ready",
                    "--name",
                    &format!("^{name}$"),
                ];
                if let Some(id) = self.crictl(&ready)?.lines().next() {
                    return Ok(id.to_owned());
                }
            }
            config["metadata"]["attempt"] = (*attempt).into();
            *attempt += 1;
            self.crictl(&["runp", &self.write(name, &config)?])
        })?;
        Ok((id, file))
    }

    /// One try. Returns the id of a running container.
    fn run_container(&self, life: &mut Life, pod_config: &str) -> Result<String> {
        if life.attempt > 0
            && self
                .crictl(&["pods", "-q", "--state=ready", "--id", &life.sandbox])?
                .is_empty()
        {
            self.progress
                .count("sandboxes that had stopped were made again");
            life.sandbox = self.run_sandbox(&life.wish, &mut life.sandbox_attempt)?.0;
        }
        let pod = life.sandbox.clone();
        let list = |state| self.crictl(&["ps", "-q", "--pod", &pod, state]);
        if life.attempt > 0 {
            let running = list("--state=running")?;
            if !running.is_empty() {
                return Ok(running);
            }
            for id in list("--all")?.lines() {
                self.crictl(&["rm", "--force", id])?;
            }
        }
        (life.attempt, life.attempted_at) = (life.attempt + 1, Instant::now());
        let app = life
            .wish
            .container(&life.volume, life.attempt, self.equipment);
        let mut config = app.json(BUSYBOX);
        config["metadata"]["attempt"] = life.attempt.into();
        let file = self.write(&format!("{}-app", life.wish.name), &config)?;
        let created = self.crictl(&["create", "--no-pull", &pod, &file, pod_config]);
        if let Err(error) = &created
            && error.to_string().contains("code = ResourceExhausted")
        {
            // This agent may itself hold what is lacking, so waiting would not help.
            self.progress.count("creates refused for a shortage");
            if error.to_string().contains("example.com/gpu") {
                life.wish.gpus = 0
            } else {
                life.wish.exclusive_cpu = false
            }
        }
        let id = created?;
        self.crictl(&["start", &id])?;
        Ok(id)
    }

    pub(super) fn end(&self, life: &Life) -> Result<()> {
        let wish = &life.wish;
        if let Some(claim) = wish.claim.map(|claim| CLAIMED[claim]) {
            ensure!(self.equipment.is_prepared(claim), "{claim} was unprepared");
        }
        self.holdings.release(wish);
        let name = format!("^{}$", wish.name);
        self.persist("the removal", || self.remove(&["--name", &name]))?;

        for attempt in 1..=life.attempt {
            if wish.judge(&life.volume, attempt)?.is_some() {
                self.progress.count("containers ran, each as planned");
            }
        }
        for (feature, _) in wish.features().into_iter().filter(|(_, used)| *used) {
            self.progress.count(feature);
        }
        Ok(())
    }

    /// A restarted runtime may bring back a sandbox that was half made or half removed.
    pub(super) fn remove_strays(&self) -> Result<()> {
        self.persist("the removal of strays", || self.remove(&[]))
    }

    fn remove(&self, filter: &[&str]) -> Result<()> {
        for id in self.crictl(&[&["pods", "-q"], filter].concat())?.lines() {
            self.crictl(&["rmp", "--force", id])?;
        }
        Ok(())
    }

    /// Tries `step` until it succeeds, or the shim fails it without an excuse.
    fn persist<T>(&self, what: &str, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        wait::until(what, PATIENCE, || {
            let recover = |()| recover_from_known_crash(self.node, self.progress);
            if let Err(reason) = self.progress.go_on().and_then(recover) {
                return Ok(Err(reason));
            }
            let outcome = step();
            if let Err(error) = &outcome
                && let Some(followed) = self.node.follow_advice(&error.to_string())
            {
                self.progress
                    .count("half-made image copies removed as the error advised");
                return followed.and(outcome).map(Ok);
            }
            match outcome {
                Err(error) if !is_unexcused_refusal(&error.to_string()) => {
                    self.progress.count("steps failed and were tried again");
                    Err(error)
                }
                settled => Ok(settled),
            }
        })?
    }

    fn crictl(&self, args: &[&str]) -> Result<String> {
        let kills_before = self.progress.state().kills;
        self.node.shim().run(args).inspect_err(|error| {
            let (text, mut state) = (error.to_string(), self.progress.state());
            let cut_short = LOST_CONNECTION.iter().any(|words| text.contains(words))
                && (text.contains("CreateContainer") || text.contains("StartContainer"))
                && !text.contains("cri-shim: ");
            if cut_short && state.kills == kills_before + 1 {
                state.hits.insert(kills_before + 1);
            }
        })
    }

    fn write(&self, name: &str, config: &Value) -> Result<String> {
        let file = self.node.path(&format!("requests/{name}.json"));
        fs::write(&file, config.to_string())?;
        Ok(file.display().to_string())
    }
}

fn is_unexcused_refusal(error: &str) -> bool {
    error.contains("cri-shim: ") && !EXCUSES.iter().any(|excuse| error.contains(excuse))
}
