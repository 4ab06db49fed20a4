//! Times the handling of pull errors: `cargo run --release -p cri-shim-agent --example pull_speed`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use cri_shim_agent::pull::{Credentials, Failure, Redactor};

fn main() -> Result<(), serde_json::Error> {
    let mut recorded = Vec::new();
    for line in include_str!("../tests/pull/captured.jsonl").lines() {
        let row: serde_json::Value = serde_json::from_str(line)?;
        recorded.push(row["message"].as_str().unwrap_or_default().to_owned());
    }
    let login = Credentials {
        username: "someone",
        password: "0123456789abcdef0123456789abcdef",
        ..Credentials::default()
    };
    for (name, credentials) in [("anonymous", Credentials::default()), ("logged in", login)] {
        let mut times: Vec<_> = (recorded.iter())
            .map(|message| median(501, message, &credentials))
            .collect();
        times.sort();
        let middle = times[times.len() / 2];
        let slowest = times[times.len() - 1];
        println!("{name}: recorded errors take {middle:.1?}, the slowest {slowest:.1?}");
        for size in [1 << 18, 1 << 20] {
            let message = "a: %41?b=c ".repeat(size / 11);
            println!(
                "{name}: {size} bytes take {:.1?}",
                median(5, &message, &credentials)
            );
        }
    }
    Ok(())
}

fn median(runs: usize, message: &str, credentials: &Credentials<'_>) -> Duration {
    let time = |_| {
        let start = Instant::now();
        let redactor = Redactor::new(credentials);
        black_box(Failure::explain(
            "r.example/a:1",
            message.as_bytes(),
            &redactor,
        ));
        start.elapsed()
    };
    let mut times: Vec<_> = (0..runs).map(time).collect();
    times.sort();
    times[runs / 2]
}
