//! `cri-shim cluster status`: whether every covered pod is isolated, by the API server's objects.
//!
//! Pods are read a page at a time and printed at once, so memory does not grow with their number.

mod nodes;
mod pages;
mod pods;
mod printer;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cri_shim_agent::userns::labels::{Coverage, LABEL, Labelled};
use http::StatusCode;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicyBinding;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};

use self::nodes::{Door, Overview, ReleaseOverview};
use self::pages::Pages;
use self::pods::Examiner;
use self::printer::Printer;
use super::output::Output;
use crate::fleet::marks::MarkedNode;
use crate::fleet::values::Release;
use crate::fleet::{keeps_marks, manager_selector, node_of_manager};
use crate::install::live::block_on;

/// The exit code when the cluster has answered, and something in it needs attention.
const HAS_FINDINGS: u8 = 3;
/// The names of the door's bindings, after that of their release.
const DOOR: [&str; 4] = [
    "door-by-label",
    "door-by-pattern",
    "node-name-by-label",
    "node-name-by-pattern",
];

#[derive(clap::Subcommand)]
pub enum Args {
    /// Show the nodes by version and policy, and each covered pod that is not proven to be isolated
    #[command(after_help = "Examples:
  cri-shim cluster status
  cri-shim cluster status --context prod -o json | jq .summary
Exit codes: 0 every node is as wanted, and every covered pod that runs is isolated; 3 a node or a pod
is listed, the door is missing, or an enforcing label has no effect; 1 the cluster cannot be asked, or has no release of the chart.")]
    Status(StatusArgs),
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// [default: as for kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(Args::Status(args): Args) -> Result<ExitCode> {
    let has_findings = block_on(Box::pin(status(&args)))?;
    Ok(ExitCode::from(if has_findings { HAS_FINDINGS } else { 0 }))
}

async fn status(args: &StatusArgs) -> Result<bool> {
    let client = connect(args).await.context("cannot use the kubeconfig")?;
    let releases = releases(&client).await?;
    let mut nodes = BTreeMap::new();
    let mut pages = Pages::of::<Node>(&client, None, "");
    while let Some(page) = pages.next::<Node>().await? {
        nodes.extend(
            page.into_iter()
                .map(|node| (node.name_any(), MarkedNode::from(node))),
        );
    }
    let labelled = labelled(&client).await?;
    let mut overview = Overview::default();
    for release in &releases {
        let door = door_of(&client, release).await?;
        overview
            .releases
            .push(ReleaseOverview::new(release, door, &labelled)?);
        overview.add_nodes(release, &nodes, &managed(&client, release).await?);
    }
    overview.add_unmanaged(&nodes);

    let mut examiner = Examiner::new(&releases, labelled, &nodes)?;
    let mut printer = Printer::begin(args.output, &overview)?;
    let mut pages = Pages::of::<Pod>(&client, None, "");
    while let Some(page) = pages.next().await? {
        for pod in &page {
            if let Some(finding) = examiner.examine(pod).await {
                printer.pod(&finding)?;
            }
        }
    }
    printer.end(&examiner.counts)?;
    Ok(overview.has_findings() || examiner.counts.has_findings())
}

async fn connect(args: &StatusArgs) -> Result<Client> {
    let options = KubeConfigOptions {
        context: args.context.clone(),
        ..KubeConfigOptions::default()
    };
    let config = match &args.kubeconfig {
        Some(file) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?
        }
        None if args.context.is_some() => Config::from_kubeconfig(&options).await?,
        None => Config::infer().await?,
    };
    Ok(Client::try_from(config)?)
}

/// A ConfigMap counts only if the release's ClusterRoleBinding names its namespace, since any
/// tenant can make a ConfigMap with the same labels.
async fn releases(client: &Client) -> Result<Vec<Release>> {
    let mut releases = Vec::new();
    let mut pages =
        Pages::of::<ClusterRoleBinding>(client, None, "app.kubernetes.io/name=cri-shim");
    while let Some(page) = pages.next::<ClusterRoleBinding>().await? {
        for binding in page {
            let name = binding.name_any();
            let mut accounts = binding.subjects.iter().flatten();
            let namespace = accounts.find_map(|account| account.namespace.as_ref());
            if let Some(namespace) = namespace
                && binding.labels().get("app.kubernetes.io/instance") == Some(&name)
            {
                let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
                let map = maps.get_opt(&name).await?.with_context(|| {
                    format!(
                        "the release {name} has no ConfigMap; upgrade its chart to 0.2.0 or later"
                    )
                })?;
                releases.push(Release::of(&map)?);
            }
        }
    }
    ensure!(
        !releases.is_empty(),
        "this cluster has no release of the chart, and so no policy; see docs/helm.md"
    );
    Ok(releases)
}

async fn labelled(client: &Client) -> Result<Labelled> {
    let mut labelled = Labelled::new();
    let mut pages = Pages::of::<Namespace>(client, None, LABEL);
    while let Some(page) = pages.next::<Namespace>().await? {
        for namespace in page {
            let coverage = namespace
                .labels()
                .get(LABEL)
                .map(|value| Coverage::of_label(value));
            labelled.extend(coverage.map(|coverage| (namespace.name_any(), coverage)));
        }
    }
    Ok(labelled)
}

/// The nodes for which the release has a manager.
async fn managed(client: &Client, release: &Release) -> Result<HashSet<String>> {
    let mut nodes = HashSet::new();
    let mut pages = Pages::of::<Pod>(
        client,
        Some(&release.namespace),
        &manager_selector(&release.name),
    );
    while let Some(page) = pages.next::<Pod>().await? {
        nodes.extend(
            page.iter()
                .filter(|pod| keeps_marks(pod))
                .filter_map(node_of_manager),
        );
    }
    Ok(nodes)
}

async fn door_of(client: &Client, release: &Release) -> Result<Door> {
    if !release.values.door.enabled || release.values.uninstall.enabled {
        return Ok(Door::Disabled);
    }
    let api = Api::<ValidatingAdmissionPolicyBinding>::all(client.clone());
    let bindings = match api
        .list(&ListParams::default().labels(&manager_selector(&release.name)))
        .await
    {
        Err(kube::Error::Api(status)) if status.code == StatusCode::NOT_FOUND => {
            return Ok(Door::Unsupported);
        }
        bindings => bindings.context("cannot read the door's admission policies")?,
    };
    let exists = |name: &&str| {
        bindings
            .iter()
            .any(|binding| binding.name_any() == format!("{}-{name}", release.name))
    };
    Ok(if DOOR.iter().all(exists) {
        Door::Closed
    } else {
        Door::Missing
    })
}
