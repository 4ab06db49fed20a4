//! `cargo xtask soak`: pods live and die on real runtimes while the shim and the runtime are
//! killed. The seed fixes what the pods ask for and the order of the faults, but not their timing.

mod agent;
mod equipment;
mod faults;
mod holdings;
mod progress;
mod wish;

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use cri_shim_integration::host::{self, Node, Setup};
use cri_shim_integration::tools::{Containerd, kubernetes, plugins};
use cri_shim_integration::workspace;

use self::agent::Agent;
use self::equipment::Equipment;
use self::holdings::Holdings;
use self::progress::Progress;
use self::wish::Wish;
use crate::root;

/// Pods that start or stop at once. As many again are running meanwhile.
const AGENTS: usize = 4;

/// Printed by each node when its work is done, and minutes of idleness begin.
const WAITING: &str = "waiting for the shim to free all";

#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Pod lives on each runtime; more follow if the faults have not all struck by then
    #[arg(long, default_value_t = 200)]
    pods: u32,
    /// SIGKILLs of the shim; more follow until half this many have cut a create or start short
    #[arg(long, default_value_t = 100)]
    kills: u32,
    /// SIGKILLs of the runtime
    #[arg(long, default_value_t = 10)]
    restarts: u32,
    /// Fail if the pods have not all lived by then
    #[arg(long, default_value_t = 60)]
    minutes: u32,
    /// Use only the runtimes with this in their name, such as 1.7 or CRI-O [default: all, side by side]
    #[arg(long)]
    runtime: Option<String>,
}

/// The wrapper does all that it can on the first, and is absent from the others.
fn setups() -> Vec<Setup> {
    let containerds = [Setup::CONTAINERD_1_7.with_wrapper(), Setup::CONTAINERD_2];
    containerds
        .into_iter()
        .chain(Setup::crio_if_given())
        .collect()
}

pub(crate) fn provision() -> Result<()> {
    host::provision()?;
    Containerd::V1_7.bin_dir()?;
    Containerd::V2.bin_dir()?;
    plugins::device_plugin()?;
    plugins::dra_driver()?;
    kubernetes::provision_control_plane()
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let prepare = || workspace::build_product().and_then(|()| provision());
    root::after(prepare, || soak_all(options))
}

/// A small soak in another process.
pub(crate) struct ShortRun {
    process: Child,
    messages: Lines<BufReader<ChildStderr>>,
    /// What it has printed so far.
    said: Vec<String>,
}

impl ShortRun {
    /// Returns once it only waits, so that other tests can use the time.
    pub(crate) fn start() -> Result<Self> {
        let mut soak = Command::new(workspace::this_program());
        soak.args([
            "soak",
            "--pods=12",
            "--kills=6",
            "--restarts=1",
            "--minutes=10",
        ]);
        let mut process = soak.stderr(Stdio::piped()).spawn()?;
        let output = process.stderr.take().context("no stderr")?;
        let mut run = Self {
            process,
            messages: BufReader::new(output).lines(),
            said: Vec::new(),
        };
        let mut working = setups().len();
        while working > 0
            && let Some(line) = run.next_message()
        {
            working -= usize::from(line.ends_with(WAITING));
        }
        Ok(run)
    }

    fn next_message(&mut self) -> Option<&String> {
        let line = self.messages.next()?.ok()?;
        eprintln!("{line}");
        self.said.push(line);
        self.said.last()
    }

    /// The error has the soak's own on one line, since the list of results shows no more.
    pub(crate) fn finish(mut self) -> Result<()> {
        while self.next_message().is_some() {}
        let status = self.process.wait()?;
        let lines = self.said.iter().map(|line| line.trim());
        let error = lines.skip_while(|line| !line.starts_with("Error"));
        let error = Vec::from_iter(error.take_while(|line| *line != "Stack backtrace:"));
        ensure!(status.success(), "{status}: {}", error.join(" "));
        Ok(())
    }
}

fn soak_all(options: &Options) -> Result<()> {
    let mut setups = setups();
    if let Some(line) = &options.runtime {
        setups.retain(|setup| setup.to_string().contains(line));
    }
    ensure!(
        !setups.is_empty(),
        "no runtime has that name; CRI-O needs crio on PATH"
    );
    side_by_side(setups, |setup| {
        let node = Node::start(setup);
        let outcome = node
            .and_then(|mut node| soak(&mut node, options).map_err(|error| keep_logs(&node, error)));
        println!(
            "{setup}, seed {}\n{}",
            options.seed,
            outcome.context(setup)?
        );
        Ok(())
    })
}

fn soak(node: &mut Node, options: &Options) -> Result<Progress> {
    let equipment = Equipment::install(node)?;
    let node = &*node;
    let patience = Duration::from_secs(u64::from(options.minutes) * 60);
    let (progress, holdings) = (Progress::new(options.pods, patience), Holdings::default());
    let agent = Agent {
        node,
        seed: options.seed,
        equipment: &equipment,
        progress: &progress,
        holdings: &holdings,
    };
    // It lives through every fault, and keeps the last CPU from becoming exclusive.
    let bystander = agent.begin(Wish::bystander())?;
    side_by_side(0..=AGENTS, |role| {
        let outcome = match role {
            0 => faults::strike(node, options, &progress),
            _ => agent.work(),
        };
        outcome.or_else(|error| progress.abandon(error))
    })?;
    holdings.await_all_cpus(node)?;
    agent.end(&bystander)?;
    agent.remove_strays()?;
    eprintln!("{}: {WAITING}", node.setup());
    holdings::await_all_freed(node, &equipment, &progress)?;
    Ok(progress)
}

/// Waits for every thread. Returns the first error, and prints the others.
fn side_by_side<T: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let outcomes = threads.into_iter().map(|thread| {
            let outcome = thread.join();
            outcome.unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
        });
        let mut errors = outcomes.filter_map(Result::err);
        let first = errors.next();
        errors.for_each(|error| eprintln!("{error:?}"));
        first.map_or(Ok(()), Err)
    })
}

fn keep_logs(node: &Node, error: anyhow::Error) -> anyhow::Error {
    let name = format!("soak/{}", node.setup().runtime).replace(' ', "-");
    let dir = workspace::target_dir().join(name);
    let kept = fs::create_dir_all(&dir).and_then(|()| {
        let copy = |log| fs::copy(node.path(log), dir.join(log)).map(drop);
        ["shim.log", "runtime.log"].into_iter().try_for_each(copy)
    });
    match kept {
        Ok(()) => error.context(format!("the logs are in {}", dir.display())),
        Err(_) => error.context(node.logs()),
    }
}
