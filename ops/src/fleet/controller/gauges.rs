//! The controller's metrics.

use std::fmt;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Sighting;
use crate::fleet::standing::Standing;

type Labelled = Family<[(&'static str, String); 1], Gauge>;

/// They are as the last pass has found them.
#[derive(Default)]
pub(super) struct Gauges {
    is_halted: bool,
    standings: Vec<Standing>,
    without_metrics: Vec<String>,
}

impl Gauges {
    pub(super) fn of(nodes: &[Sighting<'_>], is_halted: bool) -> Self {
        let lacks_metrics = |seen: &&Sighting<'_>| {
            seen.has_manager
                && !seen
                    .node
                    .report
                    .as_ref()
                    .is_some_and(|report| report.serves_metrics)
        };
        let without_metrics = nodes.iter().filter(lacks_metrics);
        Self {
            is_halted,
            standings: nodes.iter().map(|seen| seen.standing).collect(),
            without_metrics: without_metrics.map(|seen| seen.node.name.clone()).collect(),
        }
    }

    pub(super) fn render(&self) -> Result<String, fmt::Error> {
        let nodes = Labelled::default();
        for standing in Standing::ALL {
            nodes.get_or_create(&[("state", standing.name())]).set(0);
        }
        for standing in &self.standings {
            nodes.get_or_create(&[("state", standing.name())]).inc();
        }
        let without_metrics = Labelled::default();
        for name in &self.without_metrics {
            without_metrics
                .get_or_create(&[("node", name.clone())])
                .set(1);
        }
        let mut registry = Registry::with_prefix("cri_shim");
        registry.register(
            "rollout_halted",
            "1 while a bad release has stopped the rollout",
            ConstGauge::new(i64::from(self.is_halted)),
        );
        registry.register("nodes", "The cluster's nodes, by their state", nodes);
        registry.register(
            "node_without_metrics",
            "1 for each node that has no shim with metrics yet",
            without_metrics,
        );
        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }
}
