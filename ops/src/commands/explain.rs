//! `cri-shim explain`: what the daemon would do to a pod, worked out by the daemon's own code.

mod documents;
pub(super) mod kubelet;
pub(super) mod runtime;
mod summary;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use cri_shim_agent::devices::HostedRequest;
use cri_shim_agent::gc::Owner;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::policy::{Feature, Mode, Policy};
use cri_shim_agent::quantity::parse_bytes;
use cri_shim_agent::runtime::Profile;
use cri_shim_agent::sandbox::Sandbox;
use cri_shim_agent::swap::SwapControl;
use cri_shim_agent::userns::mesh::Mesh;
use cri_shim_agent::{Labels, Refusal};
use cri_shim_daemon::config::{Config, ConfigFile};
use cri_shim_daemon::edits::{Host, gather};
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::machine::Machine;
use cri_shim_proto::cri::{ContainerConfig, PodSandboxConfig};
use serde::{Serialize, Serializer};

use self::documents::Input;
use self::runtime::Release;
use self::summary::Summary;
use super::imagined_node::ImaginedNode;
use super::output::Output;
use crate::fleet::values;
use crate::install::live::block_on;

/// The exit code when the input is sound and the shim would refuse some of it.
const WOULD_REFUSE: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cri-shim explain -f deployment.yaml
  kubectl get pods -o yaml | cri-shim explain -f - --memory 16Gi --swap 4Gi --cgroup v2
  cri-shim explain --values values.yaml -f namespace.yaml -f deployment.yaml
  helm template db ./chart | cri-shim explain -n tenant-a -f -
  cri-shim explain -f deployment.yaml --runtime containerd://1.7.24
  cri-shim explain -f pod.json -f container.json -o json

Exits with 3 if the shim would refuse a pod or a container, and with 1 on bad input.")]
pub struct Args {
    /// Kubernetes manifests, or crictl's pod and container files; - is standard input
    #[arg(short, long = "file", visible_alias = "filename", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// For manifests that name none [default: default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The node's memory, such as 16Gi [default: this machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// The node's swap, such as 4Gi [default: this machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    swap: Option<u64>,
    /// The node's cgroup version [default: this machine's]
    #[arg(long, value_name = "VERSION")]
    cgroup: Option<CgroupVersion>,
    /// The node's runtime, as `kubectl get nodes -o wide` shows it; the patch number may be left out
    #[arg(long, value_name = "NAME://VERSION", default_value = runtime::DEFAULT, value_parser = Release::parse)]
    runtime: Release,
    #[command(flatten)]
    config: ConfigFile,
    /// The Helm chart's values, in place of a configuration file; a later file wins
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    values: Vec<PathBuf>,
    /// The one of the values' pools that the node is in
    #[arg(long, value_name = "NAME", requires = "values")]
    pool: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CgroupVersion {
    V1,
    V2,
}

/// One pod, as its kubelet would send it.
#[derive(Default)]
pub(super) struct Subject {
    config: PodSandboxConfig,
    handler: String,
    facts: Option<PodFacts>,
    containers: Vec<ContainerConfig>,
    /// The sources of its subPaths' bind mounts; `None` for crictl's files, whose paths are this
    /// machine's.
    binds: Option<Labels>,
    /// What had to be assumed about it.
    notes: Vec<String>,
    /// What only the node knows of a volume, by its mounts' host path.
    volume_notes: Labels,
}

#[derive(Serialize)]
struct Explanation {
    node: NodeFacts,
    containers: Vec<Explained>,
    /// Documents that hold no pod.
    skipped: Vec<String>,
    notes: Vec<String>,
    summary: Summary,
}

#[derive(Serialize)]
struct NodeFacts {
    memory_bytes: u64,
    swap_bytes: u64,
    swap_control: SwapControl,
    runtime: String,
}

#[derive(Serialize)]
struct Explained {
    namespace: String,
    pod: String,
    /// Empty for a pod that comes without containers.
    name: String,
    /// Null where the shim neither sets nor verifies one.
    swap_max_bytes: Option<u64>,
    plan: Option<Plan>,
    #[serde(serialize_with = "as_text")]
    refusal: Option<Refusal>,
    notes: Vec<String>,
}

fn as_text<S: Serializer>(refusal: &Option<Refusal>, output: S) -> Result<S::Ok, S::Error> {
    refusal.as_ref().map(Refusal::to_string).serialize(output)
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut config = args.load_config()?;
    let Input {
        subjects,
        labelled,
        skipped,
        mut notes,
    } = documents::read(&args.files, args.namespace.as_deref())?;
    if config.userns.namespace_labels {
        config.labelled = Arc::new(labelled);
    }
    let policy = config.policy();
    let mut node = Machine::detect();
    (node.memory, node.swap) = (args.memory, args.swap);
    node.swap_control = match args.cgroup {
        Some(CgroupVersion::V1) => SwapControl::V1,
        Some(CgroupVersion::V2) => SwapControl::V2,
        None => node.swap_control,
    };
    let capacity = node.capacity()?;
    let host = Host::new(&config, Arc::new(node));
    anyhow::ensure!(
        capacity.memory > 0,
        "--memory must be more than 0, such as 16Gi"
    );

    let profile = Arc::new(args.runtime.profile(config.runtime));
    let mut containers = Vec::new();
    let mut summary = Summary::default();
    block_on(async {
        for subject in &subjects {
            let explained = explain(subject, policy.clone(), &profile, &host).await;
            summary.add(&explained, &policy);
            containers.extend(explained);
        }
        Ok(())
    })?;
    notes.extend(note_on_audit(&policy));
    notes.extend(note_on_coverage(&policy));
    let explanation = Explanation {
        node: NodeFacts {
            memory_bytes: capacity.memory,
            swap_bytes: capacity.swap,
            swap_control: host.machine.swap_control,
            runtime: args.runtime.name(),
        },
        containers,
        skipped,
        notes,
        summary,
    };
    args.output.print(&explanation, text::describe)?;
    let refuses = explanation.containers.iter().any(|c| c.refusal.is_some());
    Ok(if refuses {
        WOULD_REFUSE.into()
    } else {
        ExitCode::SUCCESS
    })
}

impl Args {
    fn load_config(&self) -> anyhow::Result<Config> {
        if self.values.is_empty() {
            return self.config.load();
        }
        let release = values::Release::of_files(&self.values)?;
        let find = |name: &String| {
            let pool = release.values.pools.iter().find(|pool| pool.name == *name);
            pool.with_context(|| format!("the values have no pool {name:?}"))
        };
        release.config(self.pool.as_ref().map(find).transpose()?)
    }
}

/// Without it, "0 refused" would pass for good news.
fn note_on_coverage(policy: &Policy) -> Option<String> {
    let is_on = policy.mode_of(Feature::Userns) != Mode::Off;
    if is_on && (policy.userns.has_patterns() || !policy.labelled.is_empty()) {
        return None;
    }
    Some(if policy.reads_labels() {
        "the isolation policy covers no namespace here; add a Namespace with its label to the input"
            .into()
    } else {
        "there is no isolation policy, so it isolates and refuses nothing; name one with --config or --values".into()
    })
}

/// An audit only logs the plan that is asked for here.
fn note_on_audit(policy: &Policy) -> Option<String> {
    let audited = Vec::from_iter(policy.features_in(Mode::Audit).map(Feature::name));
    let names = audited.join(", ");
    (!audited.is_empty()).then(|| format!("under audit, and shown as if enforced: {names}"))
}

/// Why the pod or one of its containers would be refused, if it would.
pub(super) async fn first_refusal(
    subject: &Subject,
    policy: Policy,
    runtime: &Arc<Profile>,
    host: &Host,
) -> Option<Refusal> {
    let explained = explain(subject, policy, runtime, host).await;
    explained
        .into_iter()
        .find_map(|container| container.refusal)
}

/// It takes the pod to be alone on the node.
async fn explain(
    subject: &Subject,
    policy: Policy,
    runtime: &Arc<Profile>,
    host: &Host,
) -> Vec<Explained> {
    let node = ImaginedNode::empty(host, subject.binds.as_ref());
    let mut pod = Pod {
        policy: policy
            .for_namespace(subject.config.namespace())
            .as_enforced(),
        runtime: Arc::clone(runtime),
        sandbox: Sandbox::requested(subject.handler.clone(), &subject.config),
        config: subject.config.clone(),
        manifest: subject.facts.clone().map(Arc::new),
        // `install` leaves a node so.
        has_wrapper: true,
    };
    let range = gather::forecast_sandbox(&node, &pod).await;
    let range = range.map_err(as_refusal);
    pod.sandbox.assign(range.clone().ok().flatten());

    let metadata = subject.config.metadata.clone().unwrap_or_default();
    let nameless = [ContainerConfig::default()];
    let containers = if subject.containers.is_empty() {
        &nameless
    } else {
        &subject.containers[..]
    };
    let mut explained = Vec::new();
    for container in containers {
        let owner = Owner::new(&metadata.name, container.name());
        let outcome = match &range {
            Ok(_) => gather::forecast_container(&node, &pod, container, &owner)
                .await
                .map_err(as_refusal),
            Err(refusal) => Err(refusal.clone()),
        };
        let plan = outcome.as_ref().ok();
        explained.push(Explained {
            namespace: metadata.namespace.clone(),
            pod: metadata.name.clone(),
            name: container.name().to_owned(),
            swap_max_bytes: plan.and_then(Plan::held_swap).map(|swap| swap.bytes),
            notes: notes(subject, &pod, container, plan),
            plan: plan.cloned(),
            refusal: outcome.err(),
        });
    }
    explained
}

fn as_refusal(error: CallError) -> Refusal {
    match error {
        CallError::Refused(refusal) => refusal,
        CallError::Status(status) => Refusal::unavailable(status.message()),
    }
}

/// What the forecast for this container had to assume.
fn notes(
    subject: &Subject,
    pod: &Pod,
    container: &ContainerConfig,
    plan: Option<&Plan>,
) -> Vec<String> {
    let mut notes = subject.notes.clone();
    if pod.policy.enforces(Feature::Cdi) && HostedRequest::of(&container.annotations).is_some() {
        notes.push("its hosted devices and claims depend on their plugins and drivers".into());
    }
    let Some(namespace) = plan.and_then(|plan| plan.user_namespace.as_ref()) else {
        return notes;
    };
    for mount in &container.mounts {
        if let Some(note) = subject.volume_notes.get(&mount.host_path) {
            notes.push(format!("{} {note}", mount.container_path));
        }
    }
    notes.extend(Mesh::warning(container.name()));
    for path in &namespace.unmapped {
        if subject.binds.is_some() && !namespace.host_mounts.device_mounts.contains(path) {
            notes.push(format!(
                "{path} is admitted only if all users of the node may use its host path"
            ));
        }
    }
    notes
}
