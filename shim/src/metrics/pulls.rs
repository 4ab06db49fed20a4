//! How long pulls take, and how large their images are.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// From a quarter of a second to over an hour.
static SECONDS: LazyLock<Family<[(&str, &str); 1], Histogram>> = LazyLock::new(|| {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.25, 4.0, 8)))
});
static BYTES: LazyLock<Counter> = LazyLock::new(Counter::default);

pub(crate) fn time_pull(result: &'static str, took: Duration) {
    SECONDS
        .get_or_create(&[("result", result)])
        .observe(took.as_secs_f64());
}

pub(crate) fn count_pulled_bytes(bytes: u64) {
    BYTES.inc_by(bytes);
}

pub(super) fn start_at_zero() {
    for result in ["succeeded", "failed", "cancelled"] {
        drop(SECONDS.get_or_create(&[("result", result)]));
    }
}

pub(super) fn register(registry: &mut Registry) {
    registry.register(
        "pull_duration_seconds",
        "Of pulls that have ended",
        SECONDS.clone(),
    );
    registry.register(
        "pull_bytes",
        "The sizes of the images that were pulled, as the runtime gives them",
        BYTES.clone(),
    );
}
