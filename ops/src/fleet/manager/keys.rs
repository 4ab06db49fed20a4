//! The configuration file of this very node.

use std::fs;

use anyhow::{Context, Result};
use cri_shim_daemon::config::{self, Config, DEFAULT_FILE, RESTART_KEYS};
use toml::{Table, Value};

use crate::fleet::values::{Pool, Release};
use crate::install;
use crate::install::clients::{Kubelet, USUAL_MAX_PODS, url};
use crate::install::tree::Tree;

/// Adds what only the node knows to the release's keys. `earlier` are those that it has today.
pub(super) fn for_this_node(
    release: &Release,
    pool: Option<&Pool>,
    node_name: &str,
    earlier: &Table,
) -> Result<Table> {
    let tree = Tree::at("/");
    let kubelet = Kubelet::on_disk(&tree)?;
    let max_pods = kubelet.as_ref().map(|kubelet| kubelet.max_pods(&tree));
    let mut keys = release.keys(pool, max_pods.unwrap_or(Ok(USUAL_MAX_PODS))?)?;
    // A key that was added to the file by hand may be in force too.
    let file = fs::read_to_string(DEFAULT_FILE).unwrap_or_default();
    config::omit_unused_recent_keys(&mut keys, &[earlier, &file.parse().unwrap_or_default()])?;
    if !keys.contains_key("runtime_endpoint") {
        // Once the kubelet names the shim, nothing else says where the runtime is.
        let endpoint = match earlier.get("runtime_endpoint") {
            Some(endpoint) => endpoint.clone(),
            None => url(&install::runtime_socket(
                &tree,
                &Config::default(),
                kubelet.as_ref(),
            )?)
            .into(),
        };
        keys.insert("runtime_endpoint".into(), endpoint);
    }
    if release.values.api_access
        && let Some(pods) = keys.get_mut("pods").and_then(Value::as_table_mut)
    {
        if !pods.contains_key("kubeconfig") {
            let kubeconfig = kubelet.as_ref().and_then(Kubelet::kubeconfig).context(
                "the kubelet has no --kubeconfig, so the shim cannot reach the API server; name its \
                 file in config.pods.kubeconfig, or set apiAccess to false",
            )?;
            pods.insert("kubeconfig".into(), kubeconfig.into());
        }
        pods.entry("node_name").or_insert(node_name.into());
    }
    Ok(keys)
}

pub(super) fn text(keys: &Table) -> String {
    format!("# Written from the Helm chart's values. A change by hand is put back.\n{keys}")
}

/// As much of `wanted` as a reload can put in the place of `in_force`.
pub(super) fn reloadable(wanted: &Table, in_force: &Table) -> Table {
    let mut keys = wanted.clone();
    for path in RESTART_KEYS {
        copy(path, in_force, &mut keys);
    }
    keys
}

/// The keys that take a restart, and no others.
pub(super) fn taking_a_restart(keys: &Table) -> Table {
    reloadable(&Table::new(), keys)
}

/// A key that `from` lacks is removed, and so is a section that this leaves empty.
fn copy(path: &[&str], from: &Table, to: &mut Table) {
    let [key, rest @ ..] = path else {
        return;
    };
    let value = if rest.is_empty() {
        from.get(*key).cloned()
    } else {
        let section = |keys: &Table| keys.get(*key).and_then(Value::as_table).cloned();
        let mut merged = section(to).unwrap_or_default();
        copy(rest, &section(from).unwrap_or_default(), &mut merged);
        (!merged.is_empty()).then_some(merged.into())
    };
    match value {
        Some(value) => to.insert((*key).into(), value),
        None => to.remove(*key),
    };
}

#[cfg(test)]
mod tests {
    use cri_shim_daemon::config::LiveConfig;

    use super::*;

    #[test]
    fn a_reload_gets_the_new_policy_and_nothing_that_takes_a_restart() {
        let in_force = "drain_seconds = 1\ncdi = {spec_dirs = ['/a']}\nuserns = {mode = 'enforce'}";
        let wanted = "metrics_address = '0.0.0.0:1'\npods = {kubeconfig = '/k'}\n\
                      userns = {mode = 'audit', namespace_labels = true}";
        let keys = reloadable(&wanted.parse().unwrap(), &in_force.parse().unwrap());
        assert_eq!(keys, in_force.replace("enforce", "audit").parse().unwrap());
        let live = LiveConfig::new(config::parse(in_force).unwrap());
        assert_eq!(live.replace(config::parse(&text(&keys)).unwrap()), [""; 0]);
        assert_eq!(live.replace(config::parse(wanted).unwrap()).len(), 5);
    }
}
