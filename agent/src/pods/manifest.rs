//! The fields of a Pod that the shim uses, from the API server or from a file.

mod facts;

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::qos::Qos;
use crate::quantity::{QuantityError, parse_bytes, parse_millis, saturating};

const CLAIM: &str = "persistentVolumeClaim";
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
    pub spec: Spec,
    #[serde(deserialize_with = "or_default")]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    #[serde(deserialize_with = "or_default")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    priority: Option<i64>,
    priority_class_name: Option<String>,
    pub runtime_class_name: String,
    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub host_users: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    pub security_context: SecurityContext,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
    #[serde(deserialize_with = "or_default")]
    pub resource_claims: Vec<IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    ephemeral_containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub name: String,
    /// Kubernetes has some thirty kinds of source, of which few need more than their key.
    #[serde(flatten)]
    sources: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub mount_propagation: String,
    pub read_only: bool,
    pub sub_path: String,
    pub sub_path_expr: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeDevice {
    pub device_path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    restart_policy: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub security_context: SecurityContext,
    #[serde(deserialize_with = "or_default")]
    pub volume_mounts: Vec<VolumeMount>,
    #[serde(deserialize_with = "or_default")]
    pub volume_devices: Vec<VolumeDevice>,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
}

/// It has the fields of both a pod's and a container's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub privileged: bool,
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
    pub fs_group: Option<i64>,
    #[serde(deserialize_with = "or_default")]
    pub supplemental_groups: Vec<i64>,
    pub capabilities: Option<Capabilities>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    #[serde(deserialize_with = "or_default")]
    pub add: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub drop: Vec<String>,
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

impl Spec {
    /// Lists the init containers, then the regular ones, then the ephemeral ones.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        let lasting = self.init_containers.iter().chain(&self.containers);
        lasting.chain(&self.ephemeral_containers)
    }

    pub fn volume(&self, name: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.name == name)
    }
}

impl Volume {
    /// Makes a volume that mounts the claim of its own name.
    pub fn of_claim(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            sources: Map::from_iter([(CLAIM.to_owned(), json!({"claimName": name}))]),
        }
    }

    /// `kind` is the source's key, such as `nfs`.
    pub fn is(&self, kind: &str) -> bool {
        self.sources.get(kind).is_some_and(Value::is_object)
    }

    /// The API server makes an emptyDir of a volume without a source.
    pub fn has_source(&self) -> bool {
        !self.sources.is_empty()
    }

    /// An ephemeral volume is a claim that lives as long as the pod.
    pub fn is_claim(&self) -> bool {
        self.is(CLAIM) || self.is("ephemeral")
    }

    pub fn claim_name(&self) -> Option<&str> {
        self.sources.get(CLAIM)?["claimName"].as_str()
    }

    pub fn host_path(&self) -> Option<&str> {
        self.sources.get("hostPath")?["path"].as_str()
    }

    /// Returns the driver of an inline CSI volume, unless the volume is read-only.
    pub fn writable_csi_driver(&self) -> Option<&str> {
        let csi = self.sources.get("csi")?;
        csi["driver"].as_str().filter(|_| csi["readOnly"] != true)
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
