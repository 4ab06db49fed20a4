//! `cargo xtask nested`: times one `docker build` in two pods that differ only in the shim.
//!
//! It runs in the guest, since one of the two is privileged on its node.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::guest::{self, ENGINES, Guest, Handler, PATIENCE, Qos, Via, Workload};
use cri_shim_integration::nested::{self, CONTEXT, ENTRY_POINT};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::Containerd;
use cri_shim_integration::{wait, workspace};
use serde_json::json;

use crate::root;

/// They make, copy up, read and delete files, and start programs, which is where a user namespace
/// and an id-mapped store could cost time.
const STEPS: &str = "\
RUN mkdir /src && cd /src && for n in $(seq 2000); do echo $n >$n; done
RUN chmod -R g+w /src && tar -cf /src.tar /src && for n in $(seq 100); do /bin/busybox true; done
RUN rm -r /src && sha256sum /src.tar
";
const SIDES: [&str; 2] = ["On the node", "In the pod"];
const CONFIG: &str = "/etc/cri-shim/config.toml";

#[derive(Args)]
pub(crate) struct Options {
    /// How many builds each pod makes, after one that is not counted
    #[arg(long, default_value = "7")]
    rounds: NonZeroUsize,
    /// Let Docker use containerd's image store, in place of its own driver overlay2
    #[arg(long)]
    containerd_store: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let prepare = || workspace::build_product().and_then(|()| guest::provision());
    root::after(prepare, || {
        let guest = Guest::boot(&[])?;
        compare(&guest, options).with_context(|| guest.journal())
    })
}

fn compare(guest: &Guest, options: &Options) -> Result<()> {
    let rounds = options.rounds.get();
    // Both pods get all CPUs, so none is reserved.
    let policy = "[userns]\npool = '1048576:1048576'\nprivileged_namespaces = ['default']\n";
    guest.write(CONFIG, policy)?;
    guest.use_containerd(Containerd::V2)?;
    let pods = [
        start(guest, Via::Direct, options)?,
        start(guest, Via::Shim, options)?,
    ];
    let mut seconds = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        // The pods take turns at going first, so that a machine that slows down favours neither.
        for side in [round % 2, (round + 1) % 2] {
            let began = Instant::now();
            pods[side].exec(&format!("docker build --quiet --no-cache {CONTEXT}"))?;
            let time = began.elapsed().as_secs_f64();
            eprintln!("    Round {round} of {rounds}: {} {time:.1} s", SIDES[side]);
            seconds[side].extend((round > 0).then_some(time));
        }
    }
    println!("| Privileged | Median | Fastest | Slowest |\n|---|---|---|---|");
    for (name, times) in SIDES.iter().zip(&mut seconds) {
        times.sort_by(f64::total_cmp);
        let [median, fastest, slowest] = [rounds / 2, 0, rounds - 1].map(|rank| times[rank]);
        println!("| {name} | {median:.2} s | {fastest:.2} s | {slowest:.2} s |");
    }
    let [on_node, in_pod] = seconds.map(|times| times[rounds / 2]);
    println!(
        "\nIn the pod, a build takes {:.2} times as long.",
        in_pod / on_node
    );
    Ok(())
}

fn start<'a>(guest: &'a Guest, via: Via, options: &Options) -> Result<Workload<'a>> {
    let settings = json!({"features": {"containerd-snapshotter": options.containerd_store}});
    let wanted = if options.containerd_store {
        "overlayfs"
    } else {
        "overlay2"
    };
    let image = format!("registry.test/{}:1", nested::publish()?);
    guest.crictl(via, &["pull", &image])?;
    let pod = Pod::new("build")
        .handler(Handler::Wrapped.name())
        .security("privileged", true);
    let engine = Container::new("dind")
        .image(&image)
        .script(&format!("echo '{settings}' >/daemon.json && exec {ENTRY_POINT} dockerd --config-file=/daemon.json"))
        .security("privileged", true)
        .mount(Path::new(ENGINES), "/usr")
        .mount_option("readonly", true);
    let workload = Workload::start(guest, via, Qos::BestEffort, &pod, &engine)?;
    let map = workload.exec("cat /proc/1/uid_map")?;
    ensure!(
        map.ends_with("262144") == (via == Via::Shim),
        "{via:?} gives {map}"
    );
    let driver = wait::until("dockerd", PATIENCE, || {
        workload.exec("docker info -f {{.Driver}}")
    })?;
    ensure!(
        driver == wanted,
        "{via:?} gives the storage driver {driver}"
    );
    workload.exec(&format!(
        "cp /bin/busybox {CONTEXT} && echo '{STEPS}' >>{CONTEXT}/Dockerfile"
    ))?;
    Ok(workload)
}
