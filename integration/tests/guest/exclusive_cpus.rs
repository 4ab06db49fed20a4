//! The static policy under systemd. Of the guest's two cores, the one with CPUs 2-3 is free.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Guest, Handler, PATIENCE, Qos, Via, Workload};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::limits::UNRESERVED_CPUS;
use crate::settings;

fn under_static(guest: &Guest, more: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let policy = format!("[cpu]\npolicy = 'static'\n{more}");
    settings::SHIM.while_changed(guest, |config| config.replace("[cpu]", &policy), work)
}

fn expect(workload: &Workload, cpus: &str) -> Result<()> {
    let found = workload.limits()?.cpus;
    ensure!(found == cpus, "it has CPUs {found}, not {cpus}");
    Ok(())
}

pub(crate) fn come_and_go(guest: &Guest, handler: Handler) -> Result<()> {
    let pod = Pod::new("static").handler(handler.name());
    let start =
        |qos, container: &Container| Workload::start(guest, Via::Shim, qos, &pod, container);
    let kill_shim = || guest.run(&["systemctl", "kill", "--signal=KILL", "cri-shim"]);
    under_static(guest, "", || {
        let shared = start(Qos::Burstable, &Container::new("shared"))?;
        expect(&shared, UNRESERVED_CPUS).context("alone")?;

        let owner = Container::new("owner")
            .whole_cpus(1)
            .watching_cpus_of(shared.pid);
        let owner = start(Qos::Guaranteed, &owner)?;
        let seen = wait::until("the owner's first look", PATIENCE, || {
            let seen = guest.read(&format!("/proc/{}/root/neighbour", owner.pid))?;
            ensure!(!seen.is_empty(), "it has written nothing yet");
            Ok(seen)
        })?;
        ensure!(seen == "3", "as the owner began, the other had CPUs {seen}");

        kill_shim()?;
        shared.update(&["--cpuset-cpus", "0-3"])?;
        guest.run(&["systemctl", "daemon-reload"])?;
        expect(&owner, "2")
            .and(expect(&shared, "3"))
            .context("after a kill, an update and a reload")?;

        kill_shim()?;
        drop(owner);
        wait::until("the CPU's return", PATIENCE, || {
            expect(&shared, UNRESERVED_CPUS)
        })
    })
}

pub(crate) fn whole_cores_only(guest: &Guest) -> Result<()> {
    let start = |count| {
        let owner = Container::new("owner").whole_cpus(count);
        Workload::start(
            guest,
            Via::Shim,
            Qos::Guaranteed,
            &Pod::new("cores"),
            &owner,
        )
    };
    let is_refused = |count, cause: &str| {
        let error = start(count).err().context("it started")?.to_string();
        ensure!(error.contains(cause), "{error}");
        Ok(())
    };
    under_static(guest, "full_pcpus_only = true", || {
        is_refused(1, "not a multiple of the 2 threads")?;
        let owner = start(2)?;
        expect(&owner, UNRESERVED_CPUS)?;
        is_refused(2, "too few physical CPUs are free for full_pcpus_only: 0")
    })
}
