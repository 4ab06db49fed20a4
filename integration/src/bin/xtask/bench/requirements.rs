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

    fn ratio(label: &str, ratios: Vec<f64>, must: f64) -> Option<Self> {
        let figure = Figure::of(ratios)?;
        let text = format!("{label}: {}", figure.text(2, " ×"));
        Some(Self::at_most(text, figure.median, must, None))
    }
}

/// The rows of the parts that ran.
pub(super) fn rows(samples: &Samples) -> Vec<Row> {
    let rows = [
        small_call, list, burst, idle, churn, removal, memory, growth,
    ]
    .map(|row| row(samples));
    rows.into_iter()
        .filter(|row| !row.checks.is_empty())
        .collect()
}

fn small_call(samples: &Samples) -> Row {
    let check = |(load, callers), (measure, name)| {
        let added = |route| Some(samples.added(load, route, measure)?.median);
        let shim = added("cri-shim")?;
        let haproxy = added("haproxy")?;
        let nginx = added("nginx")?;
        let best = haproxy.min(nginx);
        Some(Check {
            text: format!(
                "{name}, {callers}: {:.2} × ({shim:.1} µs; HAProxy {haproxy:.1}, nginx {nginx:.1})",
                shim / best
            ),
            holds: shim <= 1.25 * best,
            reaches_aim: Some(shim < best),
        })
    };
    let measures = [("p50", "Latency"), ("cpu", "CPU")];
    let checks = SMALL_LOADS.map(|load| measures.map(|measure| check(load, measure)));
    Row {
        title: "Latency added to a small call, and its CPU, against the better of HAProxy and nginx",
        must: "1.25 ×",
        aim: "below both",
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
    let check = |(start, label)| {
        let seconds = |whose| {
            let figure = samples.figure(&format!("burst/{start}/cri-shim/{whose}-cpu"))?;
            Some(figure.median / 1e6)
        };
        let own = seconds("shim")? + seconds("wrapper")?;
        let runtime = seconds("runtime")?;
        let percent = 100.0 * own / runtime;
        let text = format!("{label}: {percent:.1}% ({own:.2} s, against {runtime:.1})");
        Some(Check::at_most(text, percent, 5.0, Some(2.0)))
    };
    let checks = [("warm", "Warm"), ("cold", "Cold")].map(check);
    Row {
        title: "110 pods started at once: CPU of the shim and the wrapper, against the runtime's",
        must: "5%",
        aim: "2%",
        checks: checks.into_iter().flatten().collect(),
    }
}

fn idle(samples: &Samples) -> Row {
    let title = "An idle node with 250 pods: CPU, against containerd's own";
    cpu_on_full_node(samples, "idle", title)
}

fn churn(samples: &Samples) -> Row {
    let title = "250 pods, of which one is replaced each second: CPU, against containerd's own";
    cpu_on_full_node(samples, "churn", title)
}

fn cpu_on_full_node(samples: &Samples, phase: &str, title: &'static str) -> Row {
    let milliseconds = |whose| Some(samples.figure(&format!("{phase}/{whose}"))?.median / 1e3);
    let both = milliseconds("cri-shim").zip(milliseconds("containerd"));
    let check = both.map(|(shim, containerd)| {
        let percent = 100.0 * shim / containerd;
        let text = format!("{percent:.1}% ({shim:.2} ms a second, against {containerd:.1})");
        Check::at_most(text, percent, 5.0, Some(1.0))
    });
    Row {
        title,
        must: "5%",
        aim: "1%",
        checks: Vec::from_iter(check),
    }
}

fn removal(samples: &Samples) -> Row {
    let count = |size| Some(samples.figure(&format!("removal/{size}"))?.median);
    let check = count("few").zip(count("many")).map(|(few, many)| Check {
        text: format!("{few} and {many}"),
        // A removal deletes files, so a count of 0 means that nothing was traced.
        holds: few > 0.0 && few == many,
        reaches_aim: None,
    });
    Row {
        title: "File operations for one removal, at 25 and at 250 containers",
        must: "the same",
        aim: "",
        checks: Vec::from_iter(check),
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
    let flat = Check::ratio("Second half against first", grown, FLAT);
    Row {
        title: "Anonymous resident memory at 250 pods, over a million calls",
        must: "8 MiB, and flat",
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
        Check::ratio(label, samples.ratios(&many, &few), LINEAR)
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
    fn a_small_call_may_cost_a_quarter_more_than_through_the_better_proxy() {
        let with = |shim| {
            holds(&[
                ("small-1/direct/p50", &[100.0]),
                ("small-1/socat/p50", &[110.0]),
                ("small-1/haproxy/p50", &[150.0]),
                ("small-1/nginx/p50", &[130.0]),
                ("small-1/cri-shim/p50", &[shim]),
            ])
        };
        assert!(with(137.0) && !with(138.0));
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
    fn the_wrapper_counts_in_a_burst_and_so_does_a_cold_one() {
        let with = |cold_wrapper| {
            holds(&[
                ("burst/warm/cri-shim/runtime-cpu", &[1000.0]),
                ("burst/warm/cri-shim/shim-cpu", &[10.0]),
                ("burst/warm/cri-shim/wrapper-cpu", &[10.0]),
                ("burst/cold/cri-shim/runtime-cpu", &[1000.0]),
                ("burst/cold/cri-shim/shim-cpu", &[30.0]),
                ("burst/cold/cri-shim/wrapper-cpu", &[cold_wrapper]),
            ])
        };
        assert!(with(19.0) && !with(21.0));
    }

    #[test]
    fn the_shim_may_take_a_twentieth_of_containerds_time() {
        for [containerd, shim] in [
            ["idle/containerd", "idle/cri-shim"],
            ["churn/containerd", "churn/cri-shim"],
        ] {
            let with = |time| holds(&[(containerd, &[1000.0]), (shim, &[time])]);
            assert!(with(49.0) && !with(51.0));
        }
    }

    #[test]
    fn a_removal_may_not_take_one_more_operation_on_a_full_node() {
        let with = |few, many: &[f64]| holds(&[("removal/few", &[few]), ("removal/many", many)]);
        assert!(
            with(20.0, &[20.0, 3000.0, 20.0]),
            "the minute's pass may fall into one round"
        );
        assert!(!with(20.0, &[21.0]) && !with(0.0, &[0.0]));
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
