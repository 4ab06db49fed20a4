//! Times one request among 1,000 spec files.
//!
//! `cargo bench -p cri-shim-cdi -- [DIR DEVICE]` loads a further directory, and asks for that device.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cri_shim_cdi::Registry;
use serde_json::json;

const ROUNDS: usize = 2000;

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    for index in 0..1000 {
        let edits = json!({"deviceNodes": [{"path": "/dev/gpu", "hostPath": "/dev/zero"}]});
        let device = json!({"name": format!("gpu{index}"), "containerEdits": edits});
        let spec = json!({"cdiVersion": "0.5.0", "kind": "a.io/gpu", "devices": [device]});
        fs::write(dir.path().join(format!("{index}.json")), spec.to_string())?;
    }
    // The registry does not trust the stamp of a file that is under a second old.
    thread::sleep(Duration::from_secs(2));

    let mut args = env::args().skip(1).filter(|arg| arg != "--bench");
    let dirs = [Some(dir.path().to_owned()), args.next().map(Into::into)];
    let names = [args.next().as_deref().unwrap_or("a.io/gpu=gpu7").parse()?];
    let mut registry = Registry::new(dirs.into_iter().flatten().collect());
    let mut time = || {
        let start = Instant::now();
        registry.resolve(&names).map(|_| start.elapsed())
    };
    let first = time()?;
    let mut times = (0..ROUNDS).map(|_| time()).collect::<Result<Vec<_>, _>>()?;
    times.sort_unstable();
    let (p50, p99) = (times[ROUNDS / 2], times[ROUNDS * 99 / 100]);
    println!("first request {first:?}, then p50 {p50:?}, p99 {p99:?}");
    Ok(())
}
