//! `cri-shim explain`: what the daemon would do to a pod, worked out by the daemon's own code.

mod documents;
mod kubelet;
mod runtime;
mod summary;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::quantity::parse_bytes;
use cri_shim_agent::swap::SwapControl;
use cri_shim_agent::userns::mesh::Mesh;
use cri_shim_oci::Plan;
use cri_shim_proto::cri::{ContainerConfig, Mount, PodSandbox, PodSandboxConfig};
use serde::Serialize;

use self::documents::Input;
use self::runtime::Release;
use self::summary::Summary;
use super::dry_run::DryRun;
use super::output::Output;
use crate::install::live::block_on;
use cri_shim_agent::devices::HostedRequest;
use cri_shim_daemon::config::{Config, ConfigFile, Mode};
use cri_shim_daemon::edits::Pod;
use cri_shim_daemon::machine::Machine;
use cri_shim_daemon::node::runtime::{Labels, Runtime};
use cri_shim_daemon::node::sandboxes::Sandbox;
use cri_shim_daemon::state::pending::Reservation;

/// The exit code when the input is sound and the shim would refuse some of it.
const WOULD_REFUSE: u8 = 3;
const SANDBOX_ID: &str = "explained";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cri-shim explain -f deployment.yaml
  kubectl get pods -o yaml | cri-shim explain -f - --memory 16Gi --swap 4Gi --cgroup v2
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
struct Subject {
    config: PodSandboxConfig,
    handler: String,
    facts: Option<PodFacts>,
    containers: Vec<ContainerConfig>,
    /// See [`Pod::imagined_binds`]; `None` for crictl's files, whose paths are this machine's.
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
    refusal: Option<String>,
    notes: Vec<String>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let Input {
        subjects,
        skipped,
        mut notes,
    } = documents::read(&args.files, args.namespace.as_deref())?;
    let mut node = Machine::detect();
    (node.memory, node.swap) = (args.memory, args.swap);
    node.swap_control = match args.cgroup {
        Some(CgroupVersion::V1) => SwapControl::V1,
        Some(CgroupVersion::V2) => SwapControl::V2,
        None => node.swap_control,
    };
    let (capacity, node) = (node.capacity()?, Arc::new(node));
    anyhow::ensure!(
        capacity.memory > 0,
        "--memory must be more than 0, such as 16Gi"
    );

    let (mut containers, mut summary) = (Vec::new(), Summary::default());
    block_on(async {
        for subject in &subjects {
            let explained = explain(subject, &config, &node, &args.runtime).await?;
            summary.add(&explained, &config);
            containers.extend(explained);
        }
        Ok(())
    })?;
    notes.extend(note_on_audit(&config, &node)?);
    let explanation = Explanation {
        node: NodeFacts {
            memory_bytes: capacity.memory,
            swap_bytes: capacity.swap,
            swap_control: node.swap_control,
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

/// An audit only logs the plan that is asked for here. Returns a note if there was one.
fn note_on_audit(config: &Config, machine: &Arc<Machine>) -> anyhow::Result<Vec<String>> {
    let runtime = Runtime::imagined(PodSandbox::default(), config.runtime);
    let dry_run = DryRun::new(config, &Arc::new(runtime), machine)?;
    let audited = Vec::from_iter(
        dry_run
            .edits
            .in_mode(config, Mode::Audit)
            .map(|edit| edit.name()),
    );
    let note = format!(
        "under audit, and shown as if enforced: {}",
        audited.join(", ")
    );
    Ok(Vec::from_iter((!audited.is_empty()).then_some(note)))
}

/// As if the pod were alone on the node.
async fn explain(
    subject: &Subject,
    config: &Config,
    node: &Arc<Machine>,
    release: &Release,
) -> anyhow::Result<Vec<Explained>> {
    let listed = PodSandbox {
        id: SANDBOX_ID.into(),
        metadata: subject.config.metadata.clone(),
        ..PodSandbox::default()
    };
    let runtime = Runtime::imagined(listed, config.runtime);
    let DryRun { policy, edits, .. } = &DryRun::new(config, &Arc::new(runtime), node)
        .context("cannot make a temporary directory")?;
    let sandbox = Sandbox {
        id: SANDBOX_ID.into(),
        ..Sandbox::requested(subject.handler.clone(), &subject.config)
    };
    let mut pod = Pod {
        facts: subject.facts.clone().map(Arc::new),
        imagined_binds: subject.binds.clone(),
        // As `install` leaves a node.
        has_wrapper: true,
        ..Pod::new(
            Arc::clone(policy),
            Arc::new(release.profile(config.runtime)),
            sandbox,
            subject.config.clone(),
        )
    };
    let mut reservation = Reservation::new(None);
    let sandbox = edits.plan_sandbox(&pod, &mut reservation).await;
    pod.sandbox
        .assign(sandbox.as_ref().ok().and_then(|plan| plan.range));

    let metadata = subject.config.metadata.clone().unwrap_or_default();
    let nameless = [ContainerConfig::default()];
    let containers = if subject.containers.is_empty() {
        &nameless
    } else {
        &subject.containers[..]
    };
    let mut explained = Vec::new();
    for container in containers {
        let outcome = match &sandbox {
            Ok(_) => (edits
                .plan_container(&pod, container, &mut reservation)
                .await)
                .map_err(|refusal| refusal.to_string()),
            Err(refusal) => Err(refusal.to_string()),
        };
        let mut notes = subject.notes.clone();
        let hosts = policy.mode_of(policy.cdi.mode) == Mode::Enforce;
        if hosts && HostedRequest::of(&container.annotations).is_some() {
            notes.push("its hosted devices and claims depend on their plugins and drivers".into());
        }
        let (plan, refusal) = (outcome.clone().ok(), outcome.err());
        if plan
            .as_ref()
            .is_some_and(|plan| plan.user_namespace.is_some())
        {
            let note = |mount: &Mount| {
                Some(format!(
                    "{} {}",
                    mount.container_path,
                    subject.volume_notes.get(&mount.host_path)?
                ))
            };
            notes.extend(container.mounts.iter().filter_map(note));
            notes.extend(Mesh::warning(container.name()));
        }
        let namespace = plan.as_ref().and_then(|plan| plan.user_namespace.as_ref());
        if let Some(namespace) = namespace.filter(|_| subject.binds.is_some()) {
            let devices = &namespace.host_mounts.device_mounts;
            let unmapped = namespace
                .unmapped
                .iter()
                .filter(|path| !devices.contains(path));
            notes.extend(unmapped.map(|path| {
                format!("{path} is admitted only if all users of the node may use its host path")
            }));
        }
        let swap = plan.as_ref().and_then(Plan::held_swap);
        explained.push(Explained {
            namespace: metadata.namespace.clone(),
            pod: metadata.name.clone(),
            name: container.name().to_owned(),
            swap_max_bytes: swap.map(|swap| swap.bytes),
            plan,
            refusal,
            notes,
        });
    }
    Ok(explained)
}
