//! The packaged socket and service units, under a real systemd.

use anyhow::{Result, bail, ensure};
use cri_shim_integration::guest::{
    Guest, PATIENCE, Qos, SHIM_SOCKET, Via, Workload, tired_of_waiting,
};
use cri_shim_integration::spec::Pod;
use cri_shim_integration::wait;

use crate::limits::{self, MIB, UNRESERVED_CPUS};

pub(crate) fn pass_verification(guest: &Guest) -> Result<()> {
    // It only warns of a misspelt key, on stderr.
    let verify = "systemd-analyze verify --man=no cri-shim.socket cri-shim.service 2>&1";
    let warnings = guest.run(&["sh", "-c", verify])?;
    ensure!(warnings.is_empty(), "{warnings}");
    Ok(())
}

pub(crate) fn socket_is_root_only(guest: &Guest) -> Result<()> {
    await_shim(guest)?;
    let access = guest.run(&["stat", "--format=%a %U", SHIM_SOCKET])?;
    ensure!(
        access == "600 root",
        "the socket's mode and owner are {access}"
    );

    let nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
    ];
    let endpoint = format!("--runtime-endpoint=unix://{SHIM_SOCKET}");
    let call = ["crictl", &endpoint, "--timeout=120s", "version"];
    match guest.run(&[nobody, call].concat()) {
        Err(error) if error.to_string().contains("connect: permission denied") => Ok(()),
        other => bail!("an ordinary user's call should be denied, but got {other:?}"),
    }
}

/// As the kernel has it, whatever the unit says.
pub(crate) fn service_is_confined(guest: &Guest) -> Result<()> {
    await_shim(guest)?;
    let pid = property(guest, "MainPID")?;
    let status = guest.read(&format!("/proc/{pid}/status"))?;
    // DAC_OVERRIDE, DAC_READ_SEARCH and SYS_PTRACE; SYS_ADMIN and SETFCAP for the mount probe.
    for line in [
        "CapEff:\t0000000000080006",
        "CapBnd:\t0000000080280006",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
    ] {
        ensure!(status.contains(line), "{line:?} is not in {status}");
    }
    let score = guest.read(&format!("/proc/{pid}/oom_score_adj"))?;
    ensure!(score == "-999", "its OOM score is adjusted by {score}");
    let script = "for path in /usr /etc /proc/sys/vm/swappiness /sys/fs/cgroup /run/cri-shim \
        /var/lib/cri-shim; do [ ! -w $path ] || echo $path; done";
    let writable = guest.run(&["nsenter", "--mount", "--target", &pid, "sh", "-c", script])?;
    ensure!(
        writable == "/run/cri-shim\n/var/lib/cri-shim",
        "it can write to {writable}"
    );
    Ok(())
}

/// A call in flight is drained, a new one waits for the next process, and plans are kept.
pub(crate) fn calls_survive_a_restart(guest: &Guest) -> Result<()> {
    let pod = Pod::new("survivor");
    let workload = Workload::start(guest, Via::Shim, Qos::Burstable, &pod, &limits::app())?;
    let in_container = |name| format!("/proc/{}/root/{name}", workload.pid);
    let (old_process, old_socket) = (property(guest, "MainPID")?, socket_identity(guest)?);

    let script = "touch /begun; until [ -e /go ]; do sleep 0.2; done; echo drained";
    let exec = ["exec", "--sync", &workload.id, "sh", "-c", script];
    let in_flight = guest.start_crictl(Via::Shim, &exec)?;
    wait::until("the call to begin", PATIENCE, || {
        guest.run(&["test", "-e", &in_container("begun")])
    })?;
    // Returns once the job is queued, which systemd then runs before it answers anything else.
    guest.run(&["systemctl", "restart", "--no-block", "cri-shim"])?;
    let state = property(guest, "ActiveState")?;
    let during = guest.start_crictl(Via::Shim, &["version"])?;
    guest.run(&["touch", &in_container("go")])?;

    let output = guest.finish(in_flight)?;
    ensure!(
        output == "drained",
        "the call in flight returned {output:?}"
    );
    ensure!(
        state == "deactivating",
        "the service was {state} during the call"
    );
    if let Err(error) = guest.finish(during) {
        ensure!(tired_of_waiting(&error), error);
    }
    wait::until("the new process", PATIENCE, || {
        let replaced = property(guest, "MainPID")? != old_process;
        ensure!(replaced && property(guest, "ActiveState")? == "active");
        Ok(())
    })?;
    ensure!(
        socket_identity(guest)? == old_socket,
        "the socket was replaced"
    );

    workload.update(&["--memory", &(768 * MIB).to_string()])?;
    let swap = limits::limited_swap(guest, 256 * MIB)?;
    let wanted = limits::limits(768 * MIB, swap, UNRESERVED_CPUS);
    limits::expect("an update after the restart", &workload.limits()?, &wanted)
}

/// With a metrics listener, which the sandbox must allow.
pub(crate) fn reload_keeps_the_last_good_file(guest: &Guest) -> Result<()> {
    const FILE: &str = "/etc/cri-shim/config.toml";
    let usual = guest.read(FILE)?;
    let good = format!("metrics_address = '127.0.0.1:9746'\n{usual}\n");
    let expect_status = |is_bad: bool| {
        wait::until("the service's status", PATIENCE, || {
            let status = property(guest, "StatusText")?;
            ensure!(status.contains("is bad") == is_bad, "it is {status:?}");
            ensure!(property(guest, "ActiveState")? == "active");
            Ok(())
        })
    };
    await_shim(guest)?;
    guest.write(FILE, &good)?;
    guest.run(&["systemctl", "restart", "cri-shim"])?;

    guest.write(FILE, &format!("{good}typo = 1\n"))?;
    let process = property(guest, "MainPID")?;
    let reload = guest.run(&["systemctl", "reload", "cri-shim"]);
    ensure!(reload.is_err(), "the reload of a bad file succeeded");
    expect_status(true)?;
    ensure!(property(guest, "MainPID")? == process, "it was restarted");

    guest.run(&["systemctl", "restart", "cri-shim"])?;
    let metrics = wait::until("metrics", PATIENCE, || metrics(guest))?;
    ensure!(metrics.contains("cri_shim_"), "it serves {metrics}");

    guest.write(FILE, &format!("{usual}\n"))?;
    guest.run(&["systemctl", "reload", "cri-shim"])?;
    expect_status(false)
}

pub(crate) fn watchdog_replaces_a_hung_process(guest: &Guest) -> Result<()> {
    await_shim(guest)?;
    let process = property(guest, "MainPID")?;
    let fed = property(guest, "WatchdogTimestampMonotonic")?;
    wait::until("the watchdog to be fed", PATIENCE, || {
        ensure!(property(guest, "WatchdogTimestampMonotonic")? != fed);
        Ok(())
    })?;
    ensure!(property(guest, "MainPID")? == process, "it was restarted");
    guest.run(&["kill", "-STOP", &process])?;
    // Only the next process can answer.
    await_shim(guest)?;
    ensure!(property(guest, "MainPID")? != process, "it still runs");
    Ok(())
}

/// For a configuration that has this `metrics_address`.
pub(crate) fn metrics(guest: &Guest) -> Result<String> {
    let scrape = r"exec 3<> /dev/tcp/127.0.0.1/9746
        printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3";
    guest.run(&["bash", "-ec", scrape])
}

/// The first call also starts the service.
fn await_shim(guest: &Guest) -> Result<()> {
    wait::until("the shim", PATIENCE, || {
        guest.crictl(Via::Shim, &["version"]).map(drop)
    })
}

fn property(guest: &Guest, name: &str) -> Result<String> {
    guest.run(&[
        "systemctl",
        "show",
        "--value",
        "--property",
        name,
        "cri-shim",
    ])
}

/// Inode and time of last write, which for a socket is its creation.
fn socket_identity(guest: &Guest) -> Result<String> {
    guest.run(&["stat", "--format=%i %y", SHIM_SOCKET])
}
