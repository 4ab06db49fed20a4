//! Black-box tests on real runtimes, each on a node of its own. `cargo xtask test` runs them.
//!
//! A test of an edit also sends its request straight to the runtime, to show the difference.

mod cdi;
mod cdi_edits;
mod cpus;
mod doctor;
mod dra;
mod exclusive_cpus;
mod fail_closed;
mod faults;
mod insight;
mod install;
mod modes;
mod namespace_labels;
mod no_harm;
mod node;
mod plugins;
mod proxy;
mod pull_progress;
mod pulls;
mod recovery;
mod upgrade;
mod userns;

use std::process::ExitCode;

use anyhow::Result;
use cri_shim_integration::host::{self, Node, Runtime, Setup};
use cri_shim_integration::tools;
use libtest_mimic::{Arguments, Trial};

const V1_6: Setup = Setup::CONTAINERD_1_6;
const V1_7: Setup = Setup::CONTAINERD_1_7;
const V2_1: Setup = Setup::CONTAINERD_2_1;
const V2: Setup = Setup::CONTAINERD_2;
const CRIO: Setup = Setup::CRIO;

fn main() -> ExitCode {
    host::take_over_if_keeper();
    let mut suite = Suite::default();
    for register in [
        node::register,
        proxy::register,
        cdi::register,
        cdi_edits::register,
        plugins::register,
        dra::register,
        userns::register,
        namespace_labels::register,
        cpus::register,
        exclusive_cpus::register,
        insight::register,
        pulls::register,
        pull_progress::register,
        fail_closed::register,
        no_harm::register,
        recovery::register,
        faults::register,
        modes::register,
        doctor::register,
        install::register,
        upgrade::register,
    ] {
        register(&mut suite);
    }
    libtest_mimic::run(&Arguments::from_args(), suite.0).exit_code()
}

#[derive(Default)]
struct Suite(Vec<Trial>);

impl Suite {
    /// Runs `test` once for each setup, under its function's name.
    fn add<F>(&mut self, test: F, setups: &[Setup])
    where
        F: Fn(&mut Node) -> Result<()> + Copy + Send + 'static,
    {
        self.add_if(true, test, setups);
    }

    /// The same for a test that is reported as ignored on a machine that `can_run` rules out.
    fn add_if<F>(&mut self, can_run: bool, test: F, setups: &[Setup])
    where
        F: Fn(&mut Node) -> Result<()> + Copy + Send + 'static,
    {
        let name = std::any::type_name::<F>().trim_start_matches("host::");
        for &setup in setups {
            let trial = Trial::test(format!("{name} [{setup}]"), move || {
                let mut node = Node::start(setup).map_err(|error| format!("{error:?}"))?;
                Ok(test(&mut node).map_err(|error| format!("{error:?}\n{}", node.logs()))?)
            });
            let no_crio = setup.runtime == Runtime::Crio && tools::crio().is_none();
            let no_crun = setup.crun && !host::crun_can_run();
            self.0
                .push(trial.with_ignored_flag(!can_run || no_crio || no_crun));
        }
    }
}

/// The error text of something that must fail.
#[track_caller]
fn failure<T>(outcome: Result<T>) -> String {
    match outcome {
        Ok(_) => panic!("succeeded, but should have failed"),
        Err(error) => format!("{error:#}"),
    }
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

#[track_caller]
fn assert_omits(text: &str, part: &str) {
    assert!(!text.contains(part), "{part:?} is in: {text}");
}
