//! What the shim must reach and what it aims for, and whether the samples do.

use super::samples::{Figure, Samples};

pub(super) const SMALL_LOADS: [(&str, &str); 2] =
    [("small-1", "1 caller"), ("small-32", "32 callers")];

/// The lists' rounds are judged in this many batches. A proxy that is as fast as nginx loses them
/// all in one run of a thousand.
const LIST_BATCHES: usize = 10;
/// Memory in the second half of the calls, against the first. A leak of a byte a call exceeds it.
const FLAT: f64 = 1.05;
/// The cost of ten times the pods, with a quarter more for noise. A quadratic cost would be 100.
const LINEAR: f64 = 12.5;

pub(super) struct Row {
    pub(super) title: &'static str,
    pub(super) must: &'static str,
    pub(super) aim: &'static str,
    pub(super) checks: Vec<Check>,
}

/// One figure of a row.
pub(super) struct Check {
    pub(super) text: String,
    pub(super) holds: bool,
    /// `None` where the figure has no aim.
    reaches_aim: Option<bool>,
}

impl Row {
    pub(super) fn holds(&self) -> bool {
        self.checks.iter().all(|check| check.holds)
    }

    pub(super) fn reaches_aim(&self) -> bool {
        let mut aims = self
            .checks
            .iter()
            .filter_map(|check| check.reaches_aim)
            .peekable();
        aims.peek().is_some() && aims.all(|reached| reached)
    }
}

impl Check {
    fn at_most(text: String, value: f64, must: f64, aim: Option<f64>) -> Self {
        Self {
            text,
            holds: value <= must,
            reaches_aim: aim.map(|aim| value <= aim),
        }
    }

    fn ratio(label: &str, ratios: Vec<f64>, must: f64, aim: Option<f64>) -> Option<Self> {
        let figure = Figure::of(ratios)?;
        let text = format!("{label}: {}", figure.text(2, " ×"));
        Some(Self::at_most(text, figure.median, must, aim))
    }
}

/// The rows of the parts that ran.
pub(super) fn rows(samples: &Samples) -> Vec<Row> {
    let rows = [small_call, list, burst, status, idle, memory, growth].map(|row| row(samples));
    rows.into_iter()
        .filter(|row| !row.checks.is_empty())
        .collect()
}

fn small_call(samples: &Samples) -> Row {
    let check = |(load, callers), (measure, name)| {
        let added = |route| Some(samples.added(load, route, measure)?.median);
        let (shim, haproxy, nginx) = (added("cri-shim")?, added("haproxy")?, added("nginx")?);
        let socat = added("socat")?;
        Some(Check {
            text: format!(
                "{name}, {callers}: {shim:.1} µs (HAProxy {haproxy:.1}, nginx {nginx:.1}, socat {socat:.1})"
            ),
            holds: shim < haproxy.min(nginx),
            reaches_aim: (measure == "p50").then_some(shim <= 1.25 * socat),
        })
    };
    let measures = [("p50", "Latency"), ("cpu", "CPU")];
    let checks = SMALL_LOADS.map(|load| measures.map(|measure| check(load, measure)));
    Row {
        title: "Latency added to a small call, and CPU a call",
        must: "below HAProxy's and nginx's",
        aim: "1.25 × socat's latency",
        checks: checks.into_iter().flatten().flatten().collect(),
    }
}

fn list(samples: &Samples) -> Row {
    let ratios = samples.ratios("list/cri-shim/p50", "list/nginx/p50");
    let batches = ratios.chunks(ratios.len().div_ceil(LIST_BATCHES).max(1));
    let batches = Vec::from_iter(batches.filter_map(|batch| Figure::of(batch.iter().copied())));
    let lost = batches.iter().filter(|batch| batch.median > 1.0).count();
    let check = Figure::of(ratios).map(|all| Check {
        text: format!(
            "{:.3} × nginx, and slower in {lost} of {} batches",
            all.median,
            batches.len()
        ),
        holds: lost < batches.len(),
        reaches_aim: None,
    });
    Row {
        title: "A list of 500 containers",
        must: "within noise of nginx",
        aim: "",
        checks: Vec::from_iter(check),
    }
}

fn burst(samples: &Samples) -> Row {
    Row {
        title: "110 pods started at once, to the last one running, against the same edits done natively",
        must: "1.05 ×",
        aim: "1.02 ×",
        checks: warm_and_cold(samples, ["cri-shim/time", "native/time"], 1.05, 1.02),
    }
}

fn status(samples: &Samples) -> Row {
    let names = ["cri-shim/status", "cri-shim/direct-status"];
    Row {
        title: "Slowest status call during that burst, against direct",
        must: "1.25 ×",
        aim: "1.1 ×",
        checks: warm_and_cold(samples, names, 1.25, 1.1),
    }
}

fn warm_and_cold(samples: &Samples, names: [&str; 2], must: f64, aim: f64) -> Vec<Check> {
    let checks = [("warm", "Warm"), ("cold", "Cold")].map(|(start, label)| {
        let [name, base] = names.map(|name| format!("burst/{start}/{name}"));
        Check::ratio(label, samples.ratios(&name, &base), must, Some(aim))
    });
    checks.into_iter().flatten().collect()
}

fn idle(samples: &Samples) -> Row {
    let pairs = samples
        .rounds("idle/cri-shim")
        .zip(samples.rounds("idle/containerd"));
    let checks = pairs.map(|(shim, containerd)| {
        let percent = 100.0 * shim / containerd;
        let (shim, containerd) = (shim / 1e3, containerd / 1e3);
        let text = format!("{percent:.1}% ({shim:.2} ms a second, against {containerd:.1})");
        Check::at_most(text, percent, 5.0, Some(1.0))
    });
    Row {
        title: "An idle node with 250 pods: CPU, against containerd's own",
        must: "5%",
        aim: "1%",
        checks: checks.collect(),
    }
}

fn memory(samples: &Samples) -> Row {
    let highest = samples
        .mebibytes("memory")
        .map(|size| Check::at_most(size.text(1, " MiB at most"), size.median, 8.0, Some(4.0)));
    let sizes = Vec::from_iter(samples.rounds("memory"));
    let [early, late] = <[_; 2]>::from(sizes.split_at(sizes.len() / 2))
        .map(|half| half.iter().copied().reduce(f64::max));
    let grown = Vec::from_iter(late.zip(early).map(|(late, early)| late / early));
    let flat = Check::ratio("Second half against first", grown, FLAT, None);
    Row {
        title: "Anonymous resident memory at 250 pods, flat over a million calls",
        must: "8 MiB",
        aim: "4 MiB",
        checks: highest.into_iter().chain(flat).collect(),
    }
}

fn growth(samples: &Samples) -> Row {
    let measures = [
        ("fill", "Starting them all, against 250"),
        ("restart", "A restart and one more pod"),
        ("memory", "Memory"),
    ];
    let checks = measures.map(|(measure, label)| {
        let [many, few] = ["many", "few"].map(|size| format!("growth/{size}/{measure}"));
        Check::ratio(label, samples.ratios(&many, &few), LINEAR, None)
    });
    Row {
        title: "Time and memory at 2,500 pods",
        must: "linear",
        aim: "",
        checks: checks.into_iter().flatten().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the one row that these samples make holds.
    fn holds(rounds: &[(&str, &[f64])]) -> bool {
        let rounds = rounds
            .iter()
            .map(|(name, values)| (name.to_string(), values.to_vec()));
        let rows = rows(&Samples(rounds.collect()));
        assert_eq!(rows.len(), 1);
        rows[0].holds()
    }

    #[test]
    fn a_small_call_must_beat_both_rivals_but_not_socat() {
        let with = |shim| {
            holds(&[
                ("small-1/direct/p50", &[100.0]),
                ("small-1/socat/p50", &[110.0]),
                ("small-1/haproxy/p50", &[150.0]),
                ("small-1/nginx/p50", &[130.0]),
                ("small-1/cri-shim/p50", &[shim]),
            ])
        };
        assert!(with(129.0) && !with(130.0));
    }

    #[test]
    fn a_list_must_not_lose_every_batch() {
        let with = |shim: &[f64]| {
            holds(&[
                ("list/nginx/p50", &[100.0; 30]),
                ("list/cri-shim/p50", shim),
            ])
        };
        let mut shim = [101.0; 30];
        shim[0] = 50.0;
        assert!(!with(&shim), "one lucky round does not win a batch");
        shim[1] = 99.0;
        assert!(with(&shim));
    }

    #[test]
    fn a_cold_burst_counts_as_much_as_a_warm_one() {
        let with = |cold| {
            holds(&[
                ("burst/warm/native/time", &[100.0]),
                ("burst/warm/cri-shim/time", &[100.0]),
                ("burst/cold/native/time", &[200.0]),
                ("burst/cold/cri-shim/time", &[cold]),
            ])
        };
        assert!(with(209.0) && !with(211.0));
    }

    #[test]
    fn a_status_call_is_held_against_the_direct_one_of_the_same_burst() {
        let with = |shim| {
            holds(&[
                ("burst/warm/native/direct-status", &[900.0]),
                ("burst/warm/cri-shim/direct-status", &[100.0]),
                ("burst/warm/cri-shim/status", &[shim]),
            ])
        };
        assert!(with(124.0) && !with(126.0));
    }

    #[test]
    fn an_idle_shim_may_take_a_twentieth_of_containerds_time() {
        let with = |shim| holds(&[("idle/containerd", &[1000.0]), ("idle/cri-shim", &[shim])]);
        assert!(with(49.0) && !with(51.0));
    }

    #[test]
    fn memory_must_be_small_and_flat() {
        assert!(holds(&[("memory", &[3e6, 4e6, 3e6, 4.1e6])]));
        assert!(!holds(&[("memory", &[3e6, 3.2e6, 3.4e6, 3.6e6])]));
        assert!(!holds(&[("memory", &[9e6; 4])]));
    }

    #[test]
    fn ten_times_the_pods_may_cost_about_ten_times_as_much() {
        let with = |many| holds(&[("growth/few/fill", &[1.0]), ("growth/many/fill", &[many])]);
        assert!(with(10.5) && !with(13.0));
    }
}
