//! Prints the figures as Markdown tables, and holds each against its limit.

use super::samples::{Figure, PROXIES, Samples};

const SMALL_LOADS: [(&str, &str); 2] = [("small-1", "1 caller"), ("small-32", "32 callers")];

/// How a figure is printed: its decimals and its unit.
type Unit = (usize, &'static str);
const MICROS: Unit = (1, " µs");
const WHOLE_MICROS: Unit = (0, " µs");
const MILLIS: Unit = (1, " ms");
const RATIO: Unit = (3, " ×");
const FACTOR: Unit = (1, " ×");
const MIB: Unit = (1, " MiB");

struct Target {
    measure: String,
    figure: Figure,
    unit: Unit,
    limit: f64,
    aim: Option<f64>,
}

/// Returns how many figures miss their limit.
pub(super) fn print(samples: &Samples) -> usize {
    print_proxies(samples);
    let targets = targets(samples);
    println!("| Measure | Measured | Limit | Aim | Reaches |\n|---|---|---|---|---|");
    for target in &targets {
        let (decimals, unit) = target.unit;
        let bound = |bound: f64| format!("{bound:.decimals$}{unit}");
        let reaches = match target.figure.median {
            median if target.aim.is_some_and(|aim| median <= aim) => "the aim",
            _ if target.holds() => "the limit",
            _ => "**neither**",
        };
        let (figure, limit) = (target.figure.text(decimals, unit), bound(target.limit));
        let aim = target.aim.map(bound).unwrap_or_default();
        println!(
            "| {} | {figure} | {limit} | {aim} | {reaches} |",
            target.measure
        );
    }
    if let Some(whole) = samples.added("create", "cri-shim", "p50") {
        let whole = whole.text(0, " µs");
        println!("\nEditing and passing on together add {whole} to a direct CreateContainer.");
    }
    for signal in ["SIGTERM", "SIGKILL"] {
        if let Some(failed) = samples.0.get(&format!("restart/{signal}/failures")) {
            let (restarts, failed) = (failed.len(), failed.iter().sum::<f64>());
            println!(
                "\nCalls that failed and were repeated, in {restarts} restarts by {signal}: {failed}."
            );
        }
    }
    targets.iter().filter(|target| !target.holds()).count()
}

fn print_proxies(samples: &Samples) {
    let loads = SMALL_LOADS.map(|(load, callers)| (load, format!("Version, {callers}"), MICROS));
    let list = ("list", "List of 500".into(), WHOLE_MICROS);
    let text = |figure: Option<Figure>, (decimals, _): Unit| {
        figure
            .map(|figure| figure.text(decimals, ""))
            .unwrap_or_default()
    };
    for (load, title, unit) in loads.into_iter().chain([list]) {
        let figure = |route, measure| samples.figure(&format!("{load}/{route}/{measure}"));
        let Some(direct) = figure("direct", "p50") else {
            return;
        };
        println!(
            "| {title}, in µs | p50 | Added to p50 | p99 | Proxy's CPU a call |\n|---|---|---|---|---|"
        );
        let p99 = |route| text(figure(route, "p99"), WHOLE_MICROS);
        println!(
            "| direct | {} | | {} | |",
            text(Some(direct), WHOLE_MICROS),
            p99("direct")
        );
        for (route, name) in PROXIES {
            let p50 = text(figure(route, "p50"), WHOLE_MICROS);
            let added = text(samples.added(load, route, "p50"), unit);
            let cpu = text(figure(route, "cpu"), unit);
            println!("| {name} | {p50} | {added} | {} | {cpu} |", p99(route));
        }
        println!();
    }
    println!("| Proxy | Peak resident memory, in MiB |\n|---|---|");
    for (route, name) in PROXIES {
        println!(
            "| {name} | {} |",
            text(samples.mebibytes(&format!("peak/{route}")), MIB)
        );
    }
    println!();
}

impl Target {
    fn holds(&self) -> bool {
        self.figure.median < self.limit
    }
}

/// The targets of the parts that ran.
fn targets(samples: &Samples) -> Vec<Target> {
    let mut targets = Vec::new();
    let mut add = |measure: &str, figure: Option<Figure>, unit, limit, aim| {
        let measure = measure.to_owned();
        targets.extend(figure.map(|figure| Target {
            measure,
            figure,
            unit,
            limit,
            aim,
        }));
    };
    for (load, callers) in SMALL_LOADS {
        for (measure, name) in [("p50", "Added p50"), ("cpu", "CPU")] {
            let added = |route| samples.added(load, route, measure);
            let median = |route| added(route).map(|figure| figure.median);
            let rivals = ["haproxy", "nginx", "go"].into_iter().filter_map(median);
            if let Some(best) = rivals.reduce(f64::min) {
                let aim = median("socat").map(|floor| 1.25 * floor);
                add(
                    &format!("{name} of a small call, {callers}"),
                    added("cri-shim"),
                    MICROS,
                    best,
                    aim,
                );
            }
        }
    }
    let list = samples.ratio("list/cri-shim/p50", "list/direct/p50");
    add(
        "List of 500 containers, to direct",
        list,
        RATIO,
        1.03,
        Some(1.01),
    );
    add(
        "Editing a CreateContainer, all edits on",
        samples.difference("create/cri-shim/p50", "create/unread/p50"),
        WHOLE_MICROS,
        300.0,
        Some(100.0),
    );
    for verb in ["create", "start", "state"] {
        let added = samples.added(&format!("runc-{verb}"), "wrapper", "p50");
        add(
            &format!("Added by the wrapper to `runc {verb}`"),
            added,
            WHOLE_MICROS,
            2000.0,
            Some(1000.0),
        );
    }
    for (route, name) in [
        ("cri-shim", "A pod's start"),
        ("wrapper", "A pod's start with the wrapper"),
    ] {
        let ratio = samples.ratio(&format!("pods/{route}"), "pods/native");
        add(
            &format!("{name}, to native"),
            ratio,
            RATIO,
            1.05,
            Some(1.02),
        );
    }
    add(
        "Resident memory at 250 pods",
        samples.mebibytes("memory/plain"),
        MIB,
        10.0,
        Some(5.0),
    );
    let mut sizes = samples.rounds("memory/plain");
    let grown = sizes
        .next()
        .zip(sizes.next_back())
        .map(|(first, last)| last / first);
    add(
        "The same after a million calls, to after 100,000",
        Figure::of(grown),
        RATIO,
        1.05,
        None,
    );
    add(
        "Resident memory with the pod watch",
        samples.mebibytes("memory/watching"),
        MIB,
        20.0,
        None,
    );
    for signal in ["SIGTERM", "SIGKILL"] {
        let waits = samples.rounds(&format!("restart/{signal}/wait"));
        let longest = Figure::of(waits.reduce(f64::max).map(|micros| micros / 1000.0));
        add(
            &format!("Longest wait across a restart by {signal}"),
            longest,
            MILLIS,
            50.0,
            Some(10.0),
        );
    }
    for (job, name) in [
        ("pods", "pods"),
        ("devices", "devices"),
        ("size", "message size"),
    ] {
        let ratio = samples.ratio(&format!("growth/{job}/10"), &format!("growth/{job}/1"));
        add(
            &format!("CPU for ten times the {name}"),
            ratio,
            FACTOR,
            10.0,
            None,
        );
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_call_must_beat_the_best_rival_but_not_socat() {
        for (shim, holds) in [(129.0, true), (130.0, false)] {
            let routes = [
                ("direct", 100.0),
                ("socat", 110.0),
                ("haproxy", 150.0),
                ("nginx", 130.0),
                ("cri-shim", shim),
            ];
            let rounds = routes.map(|(route, p50)| (format!("small-1/{route}/p50"), vec![p50]));
            let verdicts: Vec<_> = targets(&Samples(rounds.into()))
                .iter()
                .map(Target::holds)
                .collect();
            assert_eq!(verdicts, [holds]);
        }
    }
}
