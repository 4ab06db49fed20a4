//! Prints the figures as Markdown tables.

use super::requirements::{Row, SMALL_LOADS};
use super::samples::{Figure, PROXIES, Samples};

/// The rows come first, then the figures behind them.
pub(super) fn print(rows: &[Row], samples: &Samples) {
    print_requirements(rows);
    print_bursts(samples);
    print_sizes(samples);
    print_proxies(samples);
}

fn print_requirements(rows: &[Row]) {
    println!("| In one run, plain release build | Must | Aim | Measured | Reaches |");
    println!("|---|---|---|---|---|");
    for row in rows {
        let Row {
            title, must, aim, ..
        } = row;
        let measured = row.checks.iter().map(|check| {
            if check.holds {
                check.text.clone()
            } else {
                format!("**{}**", check.text)
            }
        });
        let measured = Vec::from_iter(measured).join("<br>");
        let reaches = match (row.holds(), row.reaches_aim()) {
            (true, true) => "Aim",
            (true, false) => "Must",
            (false, _) => "**Neither**",
        };
        println!("| {title} | {must} | {aim} | {measured} | {reaches} |");
    }
    println!();
}

fn print_bursts(samples: &Samples) {
    if samples.figure("burst/warm/native/time").is_none() {
        return;
    }
    println!(
        "| 110 pods at once | To the last one running, in s | Slowest status call, in ms | A direct one beside it | \
         The runtime's CPU, in s | The shim's | The wrapper's |"
    );
    println!("|---|---|---|---|---|---|---|");
    for start in ["warm", "cold"] {
        for route in ["native", "cri-shim"] {
            let cell = |measure, micros: f64, decimals| {
                let name = format!("burst/{start}/{route}/{measure}");
                text(
                    Figure::of(samples.rounds(&name).map(|time| time / micros)),
                    decimals,
                )
            };
            let time = cell("time", 1e6, 1);
            let [proxied, direct] = ["status", "direct-status"].map(|name| cell(name, 1e3, 0));
            let cpu = ["runtime-cpu", "shim-cpu", "wrapper-cpu"].map(|name| cell(name, 1e6, 2));
            let cpu = cpu.join(" | ");
            println!("| {route}, {start} | {time} | {proxied} | {direct} | {cpu} |");
        }
    }
    println!();
}

fn print_sizes(samples: &Samples) {
    if samples.figure("growth/few/fill").is_none() {
        return;
    }
    println!(
        "| Pods | Starting them all, in s | A restart and one more pod, in ms | Anonymous memory, in MiB |"
    );
    println!("|---|---|---|---|");
    for (size, pods) in [("few", "250"), ("many", "2,500")] {
        let name = |measure| format!("growth/{size}/{measure}");
        let fill = text(
            Figure::of(samples.rounds(&name("fill")).map(|time| time / 1e6)),
            1,
        );
        let restart = text(
            Figure::of(samples.rounds(&name("restart")).map(|time| time / 1e3)),
            0,
        );
        let memory = text(samples.mebibytes(&name("memory")), 1);
        println!("| {pods} | {fill} | {restart} | {memory} |");
    }
    println!();
}

fn text(figure: Option<Figure>, decimals: usize) -> String {
    let text = figure.map(|figure| figure.text(decimals, ""));
    text.unwrap_or_default()
}

fn print_proxies(samples: &Samples) {
    let loads = SMALL_LOADS.map(|(load, callers)| (load, format!("Version, {callers}"), 1));
    let list = ("list", "List of 500".into(), 0);
    for (load, title, decimals) in loads.into_iter().chain([list]) {
        let figure = |route, measure| samples.figure(&format!("{load}/{route}/{measure}"));
        let Some(direct) = figure("direct", "p50") else {
            return;
        };
        println!(
            "| {title}, in µs | p50 | Added to p50 | p99 | Proxy's CPU a call |\n|---|---|---|---|---|"
        );
        let p99 = |route| text(figure(route, "p99"), 0);
        println!(
            "| direct | {} | | {} | |",
            text(Some(direct), 0),
            p99("direct")
        );
        for (route, name) in PROXIES {
            let p50 = text(figure(route, "p50"), 0);
            let added = text(samples.added(load, route, "p50"), decimals);
            let cpu = text(figure(route, "cpu"), decimals);
            println!("| {name} | {p50} | {added} | {} | {cpu} |", p99(route));
        }
        println!();
    }
    println!("| Proxy | Anonymous memory after these calls, in MiB |\n|---|---|");
    for (route, name) in PROXIES {
        println!(
            "| {name} | {} |",
            text(samples.mebibytes(&format!("anonymous/{route}")), 1)
        );
    }
    println!();
}
