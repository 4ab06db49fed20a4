//! The chart's values, and the configuration that they give a pool of nodes.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use cri_shim_agent::policy::Userns;
use cri_shim_daemon::config::{self, Config};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::digest;
use crate::install::clients::USUAL_MAX_PODS;

const DEFAULTS: &str = include_str!("../../../packaging/helm/cri-shim/values.yaml");
/// The ConfigMap's key.
const KEY: &str = "values.json";
/// The pool of this name has a range for each pod that the kubelet may run.
const AUTO: &str = "auto";
const FIRST_ID: u64 = 1 << 20;

/// One release of the chart, as its ConfigMap has it.
#[derive(Clone)]
pub(crate) struct Release {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) values: Values,
    /// It changes with any of the values.
    pub(crate) values_id: String,
    pub(crate) installed: Option<Timestamp>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Values {
    /// The chart makes it of `image`.
    #[serde(default)]
    pub(crate) image_reference: String,
    mode: Value,
    #[serde(default)]
    config: Value,
    #[serde(default)]
    pub(crate) pools: Vec<Pool>,
    pub(crate) wrapper: bool,
    pub(crate) api_access: bool,
    metrics: Metrics,
    pub(crate) door: Door,
    pub(crate) rollout: Rollout,
    pub(crate) uninstall: Uninstall,
    #[serde(default)]
    pub(crate) take_over_from: Vec<String>,
    #[serde(default)]
    pub(crate) node_selector: Selector,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Pool {
    pub(crate) name: String,
    node_selector: Selector,
    mode: Option<Value>,
    #[serde(default)]
    config: Value,
}

#[derive(Clone, Default, Deserialize)]
pub(crate) struct Selector(BTreeMap<String, String>);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metrics {
    enabled: bool,
    port: u16,
    pod_monitor: bool,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Door {
    pub(crate) enabled: bool,
    pub(crate) taint_effect: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rollout {
    batch: IntOrString,
    pub(crate) canary_seconds: u64,
    pub(crate) timeout_seconds: u64,
    /// The nodes whose failure is their own, and not the release's.
    pub(crate) faulty_nodes: Vec<String>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Uninstall {
    pub(crate) enabled: bool,
    pub(crate) force: bool,
}

impl Selector {
    pub(crate) fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value))
    }
}

impl Rollout {
    /// How many of so many nodes may change at once.
    pub(crate) fn batch_of(&self, nodes: usize) -> usize {
        let count = match &self.batch {
            IntOrString::Int(count) => usize::try_from(*count).ok(),
            IntOrString::String(share) => {
                let percent = share.trim_end_matches('%').parse::<usize>().ok();
                percent.map(|percent| (nodes * percent).div_ceil(100))
            }
        };
        count.unwrap_or_default().max(1)
    }
}

impl Release {
    pub(crate) fn of(map: &ConfigMap) -> Result<Self> {
        let name = map.name_any();
        let read = || {
            let text = map.data.as_ref().and_then(|data| data.get(KEY));
            let text = text.with_context(|| format!("it has no {KEY}"))?;
            anyhow::Ok(Self {
                name: name.clone(),
                namespace: map.namespace().unwrap_or_default(),
                values: serde_json::from_str(text)?,
                values_id: digest::of(text),
                installed: map.creation_timestamp().map(|time| time.0),
            })
        };
        read().with_context(|| format!("cannot use the ConfigMap {name}"))
    }

    /// As `helm install cri-shim --namespace cri-shim` would make it of these files.
    pub(crate) fn of_files(files: &[PathBuf]) -> Result<Self> {
        let mut values = parse_yaml(DEFAULTS)?;
        for file in files {
            let read = || parse_yaml(&fs::read_to_string(file)?);
            let more = read().with_context(|| format!("cannot use {}", file.display()))?;
            merge(&mut values, &more);
        }
        // The chart gives a key that is null its default too, unless it is one of `config`.
        let mut whole = parse_yaml(DEFAULTS)?;
        whole["config"] = json!({});
        merge(&mut whole, &values);
        Ok(Self {
            name: "cri-shim".into(),
            namespace: "cri-shim".into(),
            values: Values::deserialize(whole).context("these are not the chart's values")?,
            values_id: String::new(),
            installed: None,
        })
    }

    /// The first pool that selects the node.
    pub(crate) fn pool_of(&self, node_labels: &BTreeMap<String, String>) -> Option<&Pool> {
        let mut pools = self.values.pools.iter();
        pools.find(|pool| pool.node_selector.matches(node_labels))
    }

    /// The keys of the configuration file, but for those that only a node knows.
    pub(crate) fn keys(&self, pool: Option<&Pool>, max_pods: u32) -> Result<toml::Table> {
        let values = &self.values;
        let mut keys = json!({"userns": {}});
        merge(&mut keys, &values.config);
        if let Some(pool) = pool {
            merge(&mut keys, &pool.config);
        }
        let own_mode = pool.and_then(|pool| pool.mode.as_ref());
        let mode = own_mode.unwrap_or(&values.mode).clone();
        // Only the isolation policy is audited, so that pull errors lose their secrets from the first day.
        set_default(&mut keys, "mode", "enforce".into())?;
        set_default(&mut keys, "userns", json!({}))?;
        let userns = &mut keys["userns"];
        set_default(userns, "mode", mode.clone())?;
        if own_mode.is_some() {
            userns["mode"] = mode.clone();
        }
        set_default(userns, "exempt_namespaces", json!([]))?;
        if let Some(exempt) = userns["exempt_namespaces"].as_array_mut()
            && !exempt.contains(&json!(self.namespace))
        {
            exempt.push(json!(self.namespace));
        }
        if userns.get("pool").is_some_and(|pool| pool == AUTO) {
            userns["pool"] = auto_pool(max_pods, &sizes(userns)).into();
        }
        if values.api_access {
            set_default(userns, "namespace_labels", true.into())?;
            set_default(&mut keys, "pods", json!({}))?;
            set_default(&mut keys["pods"], "conditions", true.into())?;
        }
        if values.metrics.enabled || values.metrics.pod_monitor {
            keys["metrics_address"] = format!("0.0.0.0:{}", values.metrics.port).into();
        }
        // It is the emergency switch, so no other key overrides it.
        let is_all_off = is_off(&values.mode) || is_off(&mode);
        let spell_off = |section: &mut Value| {
            if let Some(mode) = section
                .get_mut("mode")
                .filter(|mode| is_all_off || is_off(mode))
            {
                *mode = "off".into();
            }
        };
        spell_off(&mut keys);
        keys.as_object_mut()
            .into_iter()
            .flat_map(|keys| keys.values_mut())
            .for_each(spell_off);
        let mut keys = toml::Table::deserialize(keys)?;
        // A key that is taken out of the values is meant to go.
        config::state_every_policy_key(&mut keys)?;
        Ok(keys)
    }

    /// The configuration of a usual node of this pool.
    pub(crate) fn config(&self, pool: Option<&Pool>) -> Result<Config> {
        let parse = || {
            let mut keys = self.keys(pool, USUAL_MAX_PODS)?;
            if self.values.api_access
                && let Some(pods) = keys.get_mut("pods").and_then(toml::Value::as_table_mut)
            {
                pods.entry("kubeconfig")
                    .or_insert("/etc/kubernetes/kubelet.conf".into());
            }
            config::parse(&keys.to_string())
        };
        parse().context("cannot use the chart's `config`")
    }
}

fn parse_yaml(text: &str) -> Result<Value> {
    serde_saphyr::from_str(text).map_err(|error| anyhow!("{error}"))
}

/// Merges as Helm does: maps key by key, and a null removes its key.
fn merge(into: &mut Value, from: &Value) {
    let (Some(fields), Some(changes)) = (into.as_object_mut(), from.as_object()) else {
        return;
    };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else if change.is_object() {
            let field = fields.entry(key).or_insert(Value::Null);
            if !field.is_object() {
                *field = json!({});
            }
            merge(field, change);
        } else {
            fields.insert(key.clone(), change.clone());
        }
    }
}

fn set_default(section: &mut Value, key: &str, default: Value) -> Result<()> {
    let fields = section.as_object_mut();
    let fields = fields.with_context(|| format!("the section of `{key}` is not a map"))?;
    fields.entry(key).or_insert(default);
    Ok(())
}

/// Helm reads a bare `off` as false.
fn is_off(mode: &Value) -> bool {
    mode == "off" || *mode == false
}

/// The keys of the section that decide the sizes of ranges. The whole is checked later.
fn sizes(section: &Value) -> Userns {
    let usual = Userns::default();
    let count = |key: &str| u32::deserialize(&section[key]).ok();
    Userns {
        ids_per_pod: count("ids_per_pod").unwrap_or(usual.ids_per_pod),
        privileged_ids_per_pod: count("privileged_ids_per_pod")
            .unwrap_or(usual.privileged_ids_per_pod),
        privileged_namespaces: Vec::deserialize(&section["privileged_namespaces"])
            .unwrap_or_default(),
        ..usual
    }
}

/// It stops short of the highest id, which the kernel does not map.
fn auto_pool(max_pods: u32, sizes: &Userns) -> String {
    let ids_per_pod = u64::from(sizes.ids_per_pod.max(1));
    let most = (u64::from(u32::MAX) - FIRST_ID) / ids_per_pod * ids_per_pod;
    format!("{FIRST_ID}:{}", most.min(sizes.ids_for_pods(max_pods)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use cri_shim_agent::policy::{Feature, Mode};

    use super::*;

    fn release(yaml: &str) -> Release {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, yaml).unwrap();
        Release::of_files(&[file.path().into()]).unwrap()
    }

    #[test]
    fn only_the_isolation_policy_is_audited_unless_more_is_asked_for() {
        for (yaml, expected) in [
            ("", [Mode::Enforce, Mode::Audit, Mode::Enforce]),
            (
                "{mode: null, door: null}",
                [Mode::Enforce, Mode::Audit, Mode::Enforce],
            ),
            ("mode: enforce", [Mode::Enforce; 3]),
            ("mode: off", [Mode::Off; 3]),
            ("mode: false", [Mode::Off; 3]),
            (
                "{mode: off, config: {userns: {mode: enforce}, swap: {mode: audit}}}",
                [Mode::Off; 3],
            ),
            ("config: {mode: audit}", [Mode::Audit; 3]),
            (
                "config: {swap: {mode: false}}",
                [Mode::Enforce, Mode::Audit, Mode::Off],
            ),
            ("USER-SUPPLIED VALUES:\nmode: enforce", [Mode::Enforce; 3]),
        ] {
            let policy = release(yaml).config(None).unwrap().policy();
            let [userns, swap] = [Feature::Userns, Feature::Swap].map(|f| policy.mode_of(f));
            assert_eq!([policy.mode, userns, swap], expected, "{yaml}");
        }
    }

    #[test]
    fn the_first_pool_that_selects_a_node_adds_to_the_common_keys() {
        let release = release(
            "config: {userns: {auto_namespaces: [a]}, swap: {behavior: NoSwap}}
pools:
- {name: big, nodeSelector: {size: big, zone: a}, mode: enforce, config: {userns: {ids_per_pod: 131072}, swap: null}}
- {name: rest, nodeSelector: {}}",
        );
        let labels =
            |zone: &str| [("size".into(), "big".into()), ("zone".into(), zone.into())].into();
        assert_eq!(release.pool_of(&labels("b")).unwrap().name, "rest");
        let config = release.config(release.pool_of(&labels("a"))).unwrap();
        assert_eq!(config.userns.auto_namespaces, ["a"]);
        assert_eq!(config.userns.exempt_namespaces, ["kube-system", "cri-shim"]);
        assert_eq!(config.userns.mode, Some(Mode::Enforce));
        assert_eq!(config.userns.ids_per_pod, 131_072);
        assert_eq!(config.swap.behavior, Config::default().swap.behavior);
    }

    #[test]
    fn the_default_pool_has_a_range_for_each_pod_as_far_as_ids_go() {
        let keys = release("").keys(None, 737).unwrap();
        assert_eq!(keys["userns"]["pool"].as_str(), Some("1048576:48300032"));
        let huge = sizes(&json!({"ids_per_pod": 1 << 30}));
        assert_eq!(auto_pool(110, &huge), "1048576:3221225472");
        let listing = release("config: {userns: {privileged_namespaces: [ci]}}");
        let keys = listing.keys(None, 110).unwrap();
        assert_eq!(keys["userns"]["pool"].as_str(), Some("1048576:50462720"));
    }

    /// The keys of the packaged file, commented out or not, as `section.key`.
    fn packaged_keys() -> BTreeSet<String> {
        let mut section = String::new();
        let mut keys = BTreeSet::new();
        for line in config::PACKAGED
            .lines()
            .filter(|line| !line.starts_with("# "))
        {
            if let Some(name) = line.strip_prefix('[') {
                section = name.replace(']', ".");
            } else if let Some((key, _)) = line.trim_start_matches('#').split_once(" = ") {
                keys.insert(format!("{section}{key}"));
            }
        }
        keys
    }

    #[test]
    fn the_schema_knows_every_key_and_no_other() {
        let schema = include_str!("../../../packaging/helm/cri-shim/values.schema.json");
        let schema: Value = schema.parse().unwrap();
        let mut keys = BTreeSet::new();
        for (name, key) in schema["definitions"]["config"]["properties"]
            .as_object()
            .unwrap()
        {
            let Some(section) = key["properties"].as_object() else {
                keys.insert(name.clone());
                continue;
            };
            assert_eq!(key["additionalProperties"], false, "{name}");
            keys.extend(section.keys().map(|key| format!("{name}.{key}")));
        }
        let mut expected = packaged_keys();
        expected
            .extend(["cdi", "userns", "swap", "cpu", "pulls"].map(|name| format!("{name}.mode")));
        // The chart's units and `metrics` decide these.
        for key in ["listen", "state_dir", "run_dir", "metrics_address"] {
            expected.remove(key);
        }
        assert_eq!(keys, expected);
    }
}
