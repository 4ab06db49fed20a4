//! What the Helm chart's pods run: a manager on each node, and one controller.
//!
//! Kubernetes holds all state. The chart's values are in a ConfigMap, which every pod watches. A
//! manager brings its node to those values and reports in marks on its Node. The controller reads
//! these marks, and answers with a turn for each change that restarts something.

pub mod controller;
mod digest;
pub mod manager;
pub(crate) mod marks;
mod mirror;
pub(crate) mod standing;
pub(crate) mod values;

use k8s_openapi::api::core::v1::Pod;

/// It selects the pods of a release's DaemonSet.
pub(crate) fn manager_selector(release: &str) -> String {
    format!("app.kubernetes.io/name=cri-shim,app.kubernetes.io/instance={release}")
}

/// After `helm rollback` to chart 0.1.0, the DaemonSet's pods keep none of the marks true.
pub(crate) fn keeps_marks(pod: &Pod) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut args = containers.flat_map(|container| container.args.iter().flatten());
    args.any(|arg| arg.starts_with("--release="))
}

/// A DaemonSet's pod names its node in its affinity, also while it cannot be scheduled there.
pub(crate) fn node_of_manager(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let by_affinity = || {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let required = affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()?;
        let field = required
            .node_selector_terms
            .first()?
            .match_fields
            .as_ref()?
            .first()?;
        field.values.as_ref()?.first().cloned()
    };
    spec.node_name.clone().or_else(by_affinity)
}
