//! Finds the pods in YAML and JSON files, as people save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cri_shim_agent::pods::manifest::Volume;
use cri_shim_agent::userns::labels::{Coverage, LABEL, Labelled};
use cri_shim_proto::cri::{ContainerConfig, PodSandboxConfig};
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::options::DuplicateKeyPolicy;
use serde_saphyr::{Error as YamlError, UserMessageFormatter};

use super::{Subject, kubelet};

/// About 3,000 pods as `kubectl get` prints them.
const SIZE_LIMIT: u64 = 32 << 20;
const MOST_VALUES: usize = 2_000_000;
const DEEPEST: usize = 64;
/// Where the kinds that make pods keep their template.
const TEMPLATES: [&str; 3] = [
    "/spec/template",
    "/spec/jobTemplate/spec/template",
    "/template",
];
/// Keys under which a bare number or `true` can only be meant as text.
const TEXT_KEYS: [&str; 8] = [
    "annotations",
    "labels",
    "unified",
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "cpuset_cpus",
];

#[derive(Default)]
struct Found {
    subjects: Vec<Subject>,
    labelled: Labelled,
    skipped: Vec<String>,
    namespace: String,
    /// The workloads that name none.
    without_namespace: usize,
    /// The latest of crictl's pod files, and the container files that came before any.
    crictl_pod: Option<usize>,
    early_containers: Vec<ContainerConfig>,
}

pub(super) struct Input {
    pub(super) subjects: Vec<Subject>,
    /// By the Namespaces in the input.
    pub(super) labelled: Labelled,
    /// A name for each document that holds no pod.
    pub(super) skipped: Vec<String>,
    pub(super) notes: Vec<String>,
}

/// `namespace` is for manifests that name none.
pub(super) fn read(files: &[PathBuf], namespace: Option<&str>) -> Result<Input> {
    let mut found = Found {
        namespace: namespace.unwrap_or("default").into(),
        ..Found::default()
    };
    let mut notes = Vec::new();
    for path in files {
        let name = if path == "-" {
            "standard input".to_owned()
        } else {
            path.display().to_string()
        };
        let mut add_all = || {
            let (documents, repeated) = parse(path)?;
            notes.extend(repeated.map(|first| {
                format!("{name} repeats a key, whose last value counts, as for kubectl: {first}")
            }));
            documents
                .into_iter()
                .try_for_each(|document| found.add(document, ""))
        };
        add_all().with_context(|| format!("cannot use {name}"))?;
    }
    if !found.early_containers.is_empty() {
        found.subjects.push(Subject {
            containers: found.early_containers,
            notes: vec!["its pod is unknown; add the pod's file with another -f".into()],
            ..Subject::default()
        });
    }
    if found.subjects.is_empty() {
        let more = if found.skipped.len() > 10 {
            " and more"
        } else {
            ""
        };
        found.skipped.truncate(10);
        match found.skipped.join(", ").as_str() {
            "" => bail!("found no pod: the input is empty"),
            all => {
                bail!("found no pod, only {all}{more}; give a Pod, or a workload that makes pods")
            }
        }
    }
    if namespace.is_none() && found.without_namespace > 0 {
        notes.push(format!(
            "the namespace default is assumed for {} without one; give another with -n",
            found.without_namespace
        ));
    }
    Ok(Input {
        subjects: found.subjects,
        labelled: found.labelled,
        skipped: found.skipped,
        notes,
    })
}

fn is_repeated_key(error: &YamlError) -> bool {
    match error {
        YamlError::AliasError { error, .. } => is_repeated_key(error),
        error => matches!(error, YamlError::DuplicateMappingKey { .. }),
    }
}

fn describe(error: &YamlError) -> anyhow::Error {
    match error {
        YamlError::AliasError { error, .. } => describe(error),
        YamlError::Budget {
            breach: BudgetBreach::Depth { .. },
            ..
        } => {
            anyhow!("it nests deeper than {DEEPEST} levels, which no pod does")
        }
        YamlError::Budget {
            breach: BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. },
            ..
        } => {
            anyhow!(
                "it holds more than {MOST_VALUES} values, with aliases expanded; split it, or ask a whole cluster with `cri-shim cluster status`"
            )
        }
        _ => anyhow!(error.render_with_formatter(&UserMessageFormatter)),
    }
}

/// Returns the documents, and the first key that is repeated, if one is.
fn parse(path: &Path) -> Result<(Vec<Value>, Option<String>)> {
    let input: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    input.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= SIZE_LIMIT,
        "it is larger than {SIZE_LIMIT} bytes; split it, or ask a whole cluster with `cri-shim cluster status`"
    );
    let options = |duplicate_keys| {
        serde_saphyr::options! {
            duplicate_keys: duplicate_keys,
            with_snippet: false,
            budget: serde_saphyr::budget! {
                max_depth: DEEPEST,
                max_nodes: MOST_VALUES,
                max_events: 2 * MOST_VALUES,
                max_documents: MOST_VALUES,
                enforce_alias_anchor_ratio: false,
            },
        }
    };
    let read = |policy| {
        serde_saphyr::read_with_options(&mut &bytes[..], options(policy))
            .collect::<Result<Vec<Value>, _>>()
    };
    let (documents, repeated) = match read(DuplicateKeyPolicy::Error) {
        Err(error) if is_repeated_key(&error) => (read(DuplicateKeyPolicy::LastWins), Some(error)),
        documents => (documents, None),
    };
    let mut documents = documents.map_err(|error| describe(&error))?;
    documents
        .iter_mut()
        .for_each(|document| tidy(document, false));
    Ok((
        documents,
        repeated.map(|error| describe(&error).to_string()),
    ))
}

/// Drops keys that have no value, and makes text of what YAML took for a number.
fn tidy(value: &mut Value, is_text: bool) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (key, field) in fields {
                tidy(field, is_text || TEXT_KEYS.contains(&key.as_str()));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| tidy(item, is_text)),
        Value::Number(_) | Value::Bool(_) if is_text => *value = value.to_string().into(),
        _ => {}
    }
}

/// Lists the volumes that a StatefulSet's controller would add.
fn claim_templates(workload: &Value) -> Vec<Volume> {
    let templates = workload["spec"]["volumeClaimTemplates"].as_array();
    let templates = templates.into_iter().flatten();
    let names = templates.filter_map(|claim| claim["metadata"]["name"].as_str());
    names.map(Volume::of_claim).collect()
}

impl Found {
    /// The items of a `PodList` from the API server name no kind of their own.
    fn add(&mut self, mut document: Value, listed_kind: &str) -> Result<()> {
        let kind = document["kind"].as_str().unwrap_or(listed_kind).to_owned();
        let metadata = document["metadata"].clone();
        let name = metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str());
        let title = format!("{kind} {}", name.unwrap_or_default())
            .trim()
            .to_owned();
        let mut templates = TEMPLATES.iter().filter_map(|path| document.pointer(path));
        let template = templates.find(|template| template["spec"]["containers"].is_array());

        if let Some(pod) = template.or((kind == "Pod").then_some(&document)) {
            let named = metadata["namespace"]
                .as_str()
                .filter(|name| !name.is_empty());
            self.without_namespace += usize::from(named.is_none());
            let namespace = named.unwrap_or(&self.namespace);
            let claims = claim_templates(&document);
            let subject = kubelet::subject(pod, claims, namespace, name.unwrap_or_default());
            self.subjects.push(subject.context(title)?);
        } else if let Some(item_kind) = kind.strip_suffix("List") {
            match document["items"].take() {
                Value::Array(items) if !items.is_empty() => {
                    items
                        .into_iter()
                        .try_for_each(|item| self.add(item, item_kind))?;
                }
                _ => self.skipped.push(format!("an empty {kind}")),
            }
        } else if !kind.is_empty() {
            if let ("Namespace", Some(name), Some(label)) =
                (&*kind, name, metadata["labels"][LABEL].as_str())
            {
                self.labelled.insert(name.into(), Coverage::of_label(label));
            }
            self.skipped.push(title);
        } else {
            self.add_kindless(document)?;
        }
        Ok(())
    }

    fn add_kindless(&mut self, document: Value) -> Result<()> {
        match &document {
            Value::Null => {}
            Value::Array(items) => items
                .iter()
                .try_for_each(|item| self.add(item.clone(), ""))?,
            Value::Object(fields)
                if fields.contains_key("spec") || fields.contains_key("apiVersion") =>
            {
                self.skipped.push("a manifest without a kind".into());
            }
            Value::Object(_)
                if document["metadata"].is_object() && document["image"].is_object() =>
            {
                let container =
                    ContainerConfig::deserialize(&document).context("the container's config")?;
                match self.crictl_pod {
                    Some(pod) => self.subjects[pod].containers.push(container),
                    None => self.early_containers.push(container),
                }
            }
            Value::Object(_) if document["metadata"].is_object() => {
                self.crictl_pod = Some(self.subjects.len());
                self.subjects.push(Subject {
                    config: PodSandboxConfig::deserialize(&document).context("the pod's config")?,
                    containers: std::mem::take(&mut self.early_containers),
                    ..Subject::default()
                });
            }
            Value::Object(fields) => {
                let keys: Vec<&str> = fields.keys().take(3).map(String::as_str).collect();
                self.skipped.push(format!(
                    "a document without a kind (it has {})",
                    keys.join(", ")
                ));
            }
            _ => self.skipped.push("plain text".into()),
        }
        Ok(())
    }
}
