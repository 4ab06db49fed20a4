//! Times pulls of a 1 GiB image through the shim and directly, in turns. It needs root.

use std::time::Instant;

use anyhow::Result;
use cri_shim_integration::host::{self, Node, REGISTRY, Setup};
use cri_shim_integration::registry::layered::PREFIX;

const ROUNDS: usize = 7;

fn main() -> Result<()> {
    host::take_over_if_keeper();
    let node = Node::start(Setup::CONTAINERD_2)?;
    let image = format!("{REGISTRY}/{PREFIX}a256-b256-c256-d256:1");
    let (routes, mut seconds) = ([node.direct(), node.shim()], [Vec::new(), Vec::new()]);
    let cpu = || -> Result<f64> {
        let tasks = "cat /proc/$(pidof -s cri-shim)/task/*/schedstat | awk '{sum += $1} END {print sum / 1e9}'";
        Ok(node.run("sh".as_ref(), &["-c", tasks])?.parse()?)
    };
    // The registry builds the layers during this one.
    routes[0].run(&["pull", &image])?;
    let before = cpu()?;
    for turn in 0..2 * ROUNDS {
        routes[0].run(&["rmi", &image])?;
        node.ctr(&[
            "leases",
            "delete",
            "--sync",
            &node.ctr(&["leases", "create"])?,
        ])?;
        nix::unistd::sync();
        let (route, start) = (turn.div_ceil(2) % 2, Instant::now());
        routes[route].run(&["pull", &image])?;
        seconds[route].push(start.elapsed().as_secs_f64());
    }
    let (shims_cpu, pulling) = (cpu()? - before, seconds[1].iter().sum::<f64>());
    for (name, mut seconds) in ["directly", "through the shim"].into_iter().zip(seconds) {
        seconds.sort_by(f64::total_cmp);
        println!(
            "{name}: median {:.2} s, from {:.2} to {:.2}",
            seconds[ROUNDS / 2],
            seconds[0],
            seconds[ROUNDS - 1]
        );
    }
    println!(
        "the shim's CPU time: {:.3}% of its pulls' time",
        100.0 * shims_cpu / pulling
    );
    Ok(())
}
