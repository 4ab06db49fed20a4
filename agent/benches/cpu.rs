//! The time to choose exclusive CPUs on 2 sockets of 4 NUMA nodes of 32 cores of 2 threads.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use cri_shim_agent::cpu::{CpuSet, Place, Rules, Topology};

const ROUNDS: usize = 2000;

fn main() -> Result<(), Box<dyn Error>> {
    let place = |cpu: u16| Place {
        cpu,
        core: cpu % 256,
        socket: (cpu % 256 / 128).into(),
        numa_node: cpu % 256 / 32,
    };
    let topology = Topology::new(&(0..512).map(place).collect::<Vec<_>>());
    let rules = Rules {
        reserved: "0-1".parse()?,
        strict: true,
        full_pcpus_only: false,
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let taken: CpuSet = (0..rng.u8(..)).map(|_| rng.u16(..512)).collect();
        let count = rng.usize(1..=200);
        let began = Instant::now();
        black_box(rules.allocate(&topology, count, &taken)?);
        times.push(began.elapsed());
    }
    times.sort();
    let p50 = times[ROUNDS / 2];
    let p99 = times[ROUNDS * 99 / 100];
    println!("one choice among 512 CPUs: p50 {p50:?}, p99 {p99:?}");
    Ok(())
}
