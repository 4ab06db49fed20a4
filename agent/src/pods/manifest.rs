//! The fields of a Pod that the shim uses, from the API server or from a file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};

use super::{ContainerFacts, PodFacts, Role};
use crate::qos::Qos;
use crate::quantity::{QuantityError, parse_bytes, parse_millis, saturating};

const CRITICAL_PRIORITY: i64 = 2_000_000_000;
const CRITICAL_CLASSES: [&str; 2] = ["system-cluster-critical", "system-node-critical"];
const MIRROR: &str = "kubernetes.io/config.mirror";
const SOURCE: &str = "kubernetes.io/config.source";

/// The kubelet marks each pod with its source, and all but the API server's are static.
pub fn is_static(annotations: &BTreeMap<String, String>) -> bool {
    annotations.contains_key(MIRROR) || annotations.get(SOURCE).is_some_and(|from| from != "api")
}

/// Go writes an empty list or map as null.
fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "or_default")]
    pub metadata: Metadata,
    spec: Spec,
    #[serde(deserialize_with = "or_default")]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
    #[serde(deserialize_with = "or_default")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    priority: Option<i64>,
    priority_class_name: Option<String>,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
    #[serde(deserialize_with = "or_default")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    ephemeral_containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<IgnoredAny>,
    /// A claim that lives as long as the pod.
    ephemeral: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    mount_path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: Option<String>,
    #[serde(deserialize_with = "or_default")]
    volume_mounts: Vec<VolumeMount>,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    #[serde(deserialize_with = "or_default")]
    requests: Amounts,
    #[serde(deserialize_with = "or_default")]
    limits: Amounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Amounts {
    #[serde(deserialize_with = "millis")]
    cpu: Option<u64>,
    #[serde(deserialize_with = "bytes")]
    memory: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    qos_class: Option<Qos>,
    #[serde(deserialize_with = "or_default")]
    conditions: Vec<Condition>,
    #[serde(deserialize_with = "or_default")]
    init_container_statuses: Vec<ContainerStatus>,
    #[serde(deserialize_with = "or_default")]
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    allocated_resources: Option<Amounts>,
}

impl Resources {
    /// As the API server completes them: a missing request is the limit.
    fn requests(self) -> Amounts {
        Amounts {
            cpu: self.requests.cpu.or(self.limits.cpu),
            memory: self.requests.memory.or(self.limits.memory),
        }
    }

    fn amounts(self) -> [[u64; 2]; 2] {
        [self.requests(), self.limits].map(|a| [a.cpu, a.memory].map(Option::unwrap_or_default))
    }

    fn is_set(self) -> bool {
        self.amounts() != [[0; 2]; 2]
    }

    fn is_guaranteed(self) -> bool {
        let [requests, limits] = self.amounts();
        requests == limits && !limits.contains(&0)
    }
}

impl Container {
    fn keeps_running(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl Spec {
    /// Two mounts can spell one path in two ways, and a request does not say which is which.
    fn claims_of(&self, container: &Container) -> Vec<PathBuf> {
        let is_claim = |mount: &&VolumeMount| {
            let volume = self.volumes.iter().find(|volume| volume.name == mount.name);
            volume.is_some_and(|v| v.persistent_volume_claim.is_some() || v.ephemeral.is_some())
        };
        let path = |mount: &VolumeMount| Path::new("/").join(&mount.mount_path);
        let (claims, others): (Vec<_>, Vec<_>) = container.volume_mounts.iter().partition(is_claim);
        let others = Vec::from_iter(others.into_iter().map(path));
        let claims = claims.into_iter().map(path);
        claims.filter(|claim| !others.contains(claim)).collect()
    }

    /// The most that the containers request at any one time; `None` if none has a request.
    fn peak(&self, amount: fn(Amounts) -> Option<u64>) -> Option<u64> {
        let init = self.init_containers.iter().map(|c| (c, c.keeps_running()));
        let (mut running, mut peak) = (0_u64, None);
        for (container, stays) in init.chain(self.containers.iter().map(|c| (c, true))) {
            if let Some(request) = amount(container.resources.requests()) {
                let together = running.saturating_add(request);
                peak = peak.max(Some(together));
                if stays {
                    running = together;
                }
            }
        }
        peak
    }
}

impl Pod {
    fn qos(&self) -> Qos {
        let containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers);
        let mut deciding: Vec<Resources> = containers.map(|c| c.resources).collect();
        if self.spec.resources.is_set() {
            // A missing request of the pod is its containers', and failing that its limit.
            let mut own = self.spec.resources;
            own.requests.cpu = own.requests.cpu.or(self.spec.peak(|a| a.cpu));
            own.requests.memory = own.requests.memory.or(self.spec.peak(|a| a.memory));
            deciding = vec![own];
        }
        if !deciding.iter().any(|resources| resources.is_set()) {
            Qos::BestEffort
        } else if deciding.iter().all(|resources| resources.is_guaranteed()) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }

    /// The pod's own, which binds the containers that have none.
    pub fn memory_limit(&self) -> Option<u64> {
        self.spec.resources.limits.memory
    }

    pub fn facts(&self) -> PodFacts {
        let Self { spec, status, .. } = self;
        let has = |kind: &str| status.conditions.iter().any(|c| c.r#type == kind);
        // The kubelet has put off or turned down what the spec now asks.
        let is_pending = has("PodResizePending");
        let mut settled = true;
        let mut facts = |container: &Container, role| {
            let mut statuses =
                (status.container_statuses.iter()).chain(&status.init_container_statuses);
            let status = statuses.find(|status| status.name == container.name);
            let allocated = status.and_then(|status| status.allocated_resources);
            let asked = container.resources.requests();
            settled &= is_pending || allocated.is_none_or(|allocated| allocated == asked);
            let requests = allocated.filter(|_| is_pending).unwrap_or(asked);
            ContainerFacts {
                name: container.name.clone(),
                role: match role {
                    Role::Init if container.keeps_running() => Role::Sidecar,
                    role => role,
                },
                memory_request: requests.memory.unwrap_or_default(),
                memory_limit: container.resources.limits.memory.filter(|&limit| limit > 0),
                cpu_millis: requests.cpu.unwrap_or_default(),
                claims: spec.claims_of(container),
            }
        };
        let mut containers = Vec::new();
        for (list, role) in [
            (&spec.init_containers, Role::Init),
            (&spec.containers, Role::Regular),
            (&spec.ephemeral_containers, Role::Ephemeral),
        ] {
            containers.extend(list.iter().map(|container| facts(container, role)));
        }
        let class = spec.priority_class_name.as_deref().unwrap_or_default();
        PodFacts {
            qos: status.qos_class.unwrap_or_else(|| self.qos()),
            critical: is_static(&self.metadata.annotations)
                || spec.priority >= Some(CRITICAL_PRIORITY)
                || CRITICAL_CLASSES.contains(&class),
            has_pod_resources: spec.resources.is_set(),
            settled,
            containers,
        }
    }
}

fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    input.deserialize_any(Quantity(parse_bytes))
}

fn millis<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    input.deserialize_any(Quantity(parse_millis))
}

/// People write quantities as strings and as bare numbers.
struct Quantity(fn(&str) -> Result<u64, QuantityError>);

impl Visitor<'_> for Quantity {
    type Value = Option<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity such as 512Mi or 250m")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        saturating(self.0, text).map(Some).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn facts(spec: Value, status: Value) -> PodFacts {
        let pod = json!({"spec": spec, "status": status});
        serde_json::from_value::<Pod>(pod).unwrap().facts()
    }

    #[test]
    fn the_class_is_the_one_that_the_api_server_would_give() {
        let both = json!({"limits": {"cpu": 1, "memory": "1Gi"}});
        let less = json!({"requests": {"cpu": 0.5}, "limits": both["limits"]});
        let none = json!({"requests": {"cpu": "0", "example.com/gpu": 1}});
        for (pod, init, app, qos) in [
            (&none, &none, &none, Qos::BestEffort),
            (&none, &both, &both, Qos::Guaranteed),
            (&none, &none, &both, Qos::Burstable),
            (&none, &both, &less, Qos::Burstable),
            (&both, &Value::Null, &Value::Null, Qos::Guaranteed),
            (&both, &none, &less, Qos::Burstable),
        ] {
            let spec = json!({
                "resources": pod,
                "initContainers": [{"name": "init", "resources": init}],
                "containers": [{"name": "app", "resources": app}],
            });
            assert_eq!(facts(spec.clone(), Value::Null).qos, qos, "{spec}");
        }
    }

    #[test]
    fn init_containers_and_sidecars_count_toward_a_pods_own_request() {
        for (restart_policy, init, app, qos) in [
            (None, Some("500m"), None, Qos::Burstable),
            (None, Some("1"), Some("500m"), Qos::Guaranteed),
            (None, Some("500m"), Some("500m"), Qos::Burstable),
            (Some("Always"), Some("500m"), Some("500m"), Qos::Guaranteed),
        ] {
            let [init, app] = [init, app].map(|cpu| json!({"requests": {"cpu": cpu}}));
            let spec = json!({
                "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
                "initContainers": [{"restartPolicy": restart_policy, "resources": init}],
                "containers": [{"resources": app}],
            });
            assert_eq!(facts(spec.clone(), Value::Null).qos, qos, "{spec}");
        }
    }

    #[test]
    fn a_path_is_a_claims_only_if_no_other_volume_is_mounted_there() {
        let volumes = json!([
            {"name": "claim", "persistentVolumeClaim": {"claimName": "db"}},
            {"name": "scratch", "ephemeral": {}},
            {"name": "node", "hostPath": {"path": "/srv"}, "persistentVolumeClaim": null},
        ]);
        let mounts = [
            ("claim", "a/"),
            ("scratch", "/b"),
            ("node", "/c"),
            ("claim", "/d"),
            ("node", "d/"),
        ]
        .map(|(name, path)| json!({"name": name, "mountPath": path}));
        let spec = json!({"volumes": volumes, "containers": [{"volumeMounts": mounts}]});
        let app = &facts(spec, Value::Null).containers[0];
        assert_eq!(
            ["/a", "/b", "/c", "/d"].map(|path| app.has_claim_at(path)),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_resize_counts_unless_the_kubelet_has_put_it_off() {
        let app = json!({"name": "app", "resources": {"requests": {"memory": "2Ki"}}});
        for (condition, allocated, expected) in [
            ("Ready", "2Ki", (2048, true)),
            ("Ready", "1Ki", (2048, false)),
            ("PodResizePending", "1Ki", (1024, true)),
        ] {
            let status = json!({
                "conditions": [{"type": condition}],
                "containerStatuses": [{"name": "app", "allocatedResources": {"memory": allocated}}],
            });
            let pod = facts(json!({"containers": [app]}), status);
            assert_eq!((pod.containers[0].memory_request, pod.settled), expected);
        }
    }
}
