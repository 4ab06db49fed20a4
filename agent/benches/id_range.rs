//! The time to choose and record one more range when 1,000 pods have one.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use cri_shim_agent::userns::id_range::{
    HeldIds, RangeAllocator, RangeRequest, Source, subordinate_ids,
};

const PODS: usize = 1000;
const ROUNDS: usize = 2000;

fn main() -> Result<(), Box<dyn Error>> {
    let pool = "1048576:131072000".parse()?;
    let mut book = RangeAllocator::default();
    let mut times = Vec::new();
    for index in 0..PODS + ROUNDS {
        let pod = format!("tenant/web/00000000-0000-4000-8000-{index:012}");
        let began = Instant::now();
        let users = black_box("alice:100000:65536\nkubelet:268435456:7208960\n");
        let reserved: Vec<_> = subordinate_ids(users).collect();
        book.insert(HeldIds {
            ids: book
                .choose(RangeRequest::new(&pod, pool), &reserved)?
                .into(),
            pod: pod.clone(),
            source: Source::Shim,
        });
        if index >= PODS {
            times.push(began.elapsed());
            book.remove(|held| held.pod == pod);
        }
    }
    times.sort();
    let p50 = times[ROUNDS / 2];
    let p99 = times[ROUNDS * 99 / 100];
    println!("one allocation at {PODS} pods: p50 {p50:?}, p99 {p99:?}");
    Ok(())
}
