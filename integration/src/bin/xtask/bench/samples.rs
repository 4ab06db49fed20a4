//! The numbers of a run, one for each round, and their medians and quartiles.

use std::collections::BTreeMap;

const MIB: f64 = 1024.0 * 1024.0;

/// By the names that `integration/go/cmd/bench` gives. Times are in microseconds, sizes in bytes.
#[derive(Default)]
pub(super) struct Samples(pub(super) BTreeMap<String, Vec<f64>>);

/// A median, between its quartiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Figure {
    pub(super) low: f64,
    pub(super) median: f64,
    pub(super) high: f64,
}

/// The name of each route in the samples, and in print.
pub(super) const PROXIES: [(&str, &str); 5] = [
    ("socat", "socat (bytes only)"),
    ("cri-shim", "cri-shim"),
    ("haproxy", "HAProxy"),
    ("nginx", "nginx"),
    ("go", "Go grpc-proxy"),
];

impl Figure {
    pub(super) fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let quartile =
            |n: usize| f64::midpoint(values[last * n / 4], values[(last * n).div_ceil(4)]);
        Some(Self {
            low: quartile(1),
            median: quartile(2),
            high: quartile(3),
        })
    }

    /// With the quartiles, unless they would only repeat the median.
    pub(super) fn text(self, decimals: usize, unit: &str) -> String {
        let [low, median, high] =
            [self.low, self.median, self.high].map(|x| format!("{x:.decimals$}"));
        if low == high {
            format!("{median}{unit}")
        } else {
            format!("{median}{unit} ({low} to {high})")
        }
    }
}

impl Samples {
    /// Nothing, if the part that makes them did not run.
    pub(super) fn rounds(&self, name: &str) -> impl Iterator<Item = f64> + use<'_> {
        self.0.get(name).into_iter().flatten().copied()
    }

    pub(super) fn figure(&self, name: &str) -> Option<Figure> {
        Figure::of(self.rounds(name))
    }

    pub(super) fn mebibytes(&self, name: &str) -> Option<Figure> {
        Figure::of(self.rounds(name).reduce(f64::max).map(|bytes| bytes / MIB))
    }

    /// Round by round, so that what slowed both alike drops out.
    pub(super) fn difference(&self, name: &str, base: &str) -> Option<Figure> {
        Figure::of(self.rounds(name).zip(self.rounds(base)).map(|(a, b)| a - b))
    }

    /// Also round by round.
    pub(super) fn ratios(&self, name: &str, base: &str) -> Vec<f64> {
        let pairs = self.rounds(name).zip(self.rounds(base));
        pairs.map(|(a, b)| a / b).collect()
    }

    /// What a route adds to the direct call's `measure`.
    pub(super) fn added(&self, load: &str, route: &str, measure: &str) -> Option<Figure> {
        self.difference(
            &format!("{load}/{route}/{measure}"),
            &format!("{load}/direct/{measure}"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_are_compared_in_pairs() {
        let samples = Samples(BTreeMap::from([
            (
                "call/direct/p50".into(),
                vec![10.0, 500.0, 20.0, 30.0, 40.0],
            ),
            ("call/proxy/p50".into(), vec![15.0, 501.0, 24.0, 32.0, 43.0]),
        ]));
        let added = samples.added("call", "proxy", "p50").unwrap();
        assert_eq!(added.text(0, " µs"), "3 µs (2 to 4)");
        assert_eq!(samples.added("call", "absent", "p50"), None);
        assert_eq!(Figure::of([1.0, 2.0]).unwrap().median, 1.5);
    }
}
