//! `cargo xtask conformance`: critest on containerd and CRI-O, directly and through the shim.

mod verdicts;

use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use cri_shim_integration::host::{self, Node, REGISTRY, Runtime, Setup, fixtures};
use cri_shim_integration::registry::stand_ins;
use cri_shim_integration::tools::{Containerd, critest};
use cri_shim_integration::workspace;
use serde_json::{Value, json};

use self::verdicts::{Comparison, Verdicts};
use crate::root;

/// Below this many passes without the shim, the stand-in images or the node have broken.
const FEWEST_PASSES: usize = 85;

#[derive(Args)]
pub(crate) struct Options {
    /// Run only the specs whose name matches this regular expression
    #[arg(long)]
    focus: Option<String>,
    /// Use only the runtimes with this in their name, such as 1.7 or CRI-O [default: all]
    #[arg(long, default_value = "", hide_default_value = true)]
    runtime: String,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let prepare = || {
        workspace::build_product()?;
        host::provision()?;
        Containerd::V1_7.bin_dir()?;
        Containerd::V2.bin_dir()?;
        critest::critest()?;
        critest::effective_uid()?;
        Ok(fs::create_dir_all(output_dir())?)
    };
    root::after(prepare, || compare(options))
}

fn output_dir() -> PathBuf {
    workspace::target_dir().join("conformance")
}

fn compare(options: &Options) -> Result<()> {
    let containerds = [Setup::CONTAINERD_1_7, Setup::CONTAINERD_2].into_iter();
    let mut setups = Vec::from_iter(containerds.chain(Setup::crio_if_given()));
    setups.retain(|setup| setup.to_string().contains(&options.runtime));
    ensure!(
        !setups.is_empty(),
        "no runtime has that name; CRI-O needs crio on PATH"
    );

    let (focus, _cgroups) = (options.focus.as_deref(), DefaultCgroups::note());
    eprintln!("Running critest; its reports go to {:?}", output_dir());
    // Side by side, since critest mostly waits.
    let runs = thread::scope(|scope| {
        let begin = |setup| scope.spawn(move || validate(setup, focus, "").context(setup));
        let pairs = Vec::from_iter(
            setups
                .iter()
                .map(|&setup| [setup, setup.with_wrapper()].map(begin)),
        );
        let end = |run: thread::ScopedJoinHandle<_>| {
            run.join()
                .unwrap_or_else(|_| Err(anyhow!("a run panicked")))
        };
        Vec::from_iter(pairs.into_iter().map(|pair| pair.map(end)))
    });
    let (mut faults, mut all_passes) = (Vec::new(), 0);
    for (setup, [direct, shim]) in setups.into_iter().zip(runs) {
        let comparison = settle(setup, direct?, shim?)?;
        print!("{comparison}");
        faults.extend(comparison.losses());
        // Where nothing passes directly, nothing can be lost.
        let passes = comparison.direct.passes();
        if focus.is_none() && passes < FEWEST_PASSES {
            faults.push(format!(
                "{passes} specs pass directly on {setup}, not {FEWEST_PASSES}"
            ));
        }
        if focus.is_none() && setup == Setup::CONTAINERD_1_7 {
            faults.extend(comparison.unmet_through_shim("UserNamespaces"));
        }
        all_passes += passes;
    }
    ensure!(all_passes > 0, "no spec in focus passes directly");
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// Some specs race containerd itself, as the one on `OOMKilled` does. So those that only the shim
/// lost get a second run, which the report owns up to.
fn settle(setup: Setup, direct: Verdicts, shim: Verdicts) -> Result<Comparison> {
    let mut comparison = Comparison::new(setup.to_string(), direct, shim);
    if let Some(lost) = comparison.pattern_of_losses() {
        comparison.amend(&validate(setup.with_wrapper(), Some(&lost), "-again")?);
    }
    Ok(comparison)
}

/// One run of critest on a new node: through the shim if the node has the wrapper.
fn validate(setup: Setup, focus: Option<&str>, suffix: &str) -> Result<Verdicts> {
    let mut node = Node::start(setup)?;
    equip(&mut node)?;
    let socket = if setup.wrapper {
        node.path("shim.sock")
    } else {
        node.runtime_socket()
    };
    let name = setup.to_string().replace(" + wrapper", "-shim");
    let output = output_dir().join(name.replace(' ', "-") + suffix);
    let report = node.path("report.json");
    let args = [
        format!("TMPDIR={}", node.path("tmp").display()),
        critest::critest()?.display().to_string(),
        format!("--runtime-endpoint=unix://{}", socket.display()),
        format!("--image-endpoint=unix://{}", socket.display()),
        format!(
            "--nri-socket={}",
            node.path("runtime/nri/nri.sock").display()
        ),
        format!("--ginkgo.json-report={}", report.display()),
        format!("--ginkgo.focus={}", focus.unwrap_or(".")),
        // These specs would load profiles into the machine's kernel.
        "--ginkgo.skip=AppArmor".into(),
        "--ginkgo.seed=1".into(),
        "--ginkgo.timeout=40m".into(),
        "--ginkgo.no-color".into(),
    ];
    // It fails if any spec does; the report tells which.
    let printed = node.run(Path::new("env"), &args.each_ref().map(String::as_str));
    let printed = printed.unwrap_or_else(|error| error.to_string());
    fs::write(
        format!("{}.log", output.display()),
        printed + &node.shim_log(),
    )?;
    let report = fs::read(report).context("critest wrote no report")?;
    fs::write(format!("{}.json", output.display()), &report)?;
    node.direct().run(&["rmp", "--all", "--force"])?;

    let planned = node.shim_log().matches("planned").count();
    ensure!(
        focus.is_some() || setup.wrapper == (planned > 0),
        "the shim made {planned} plans"
    );
    Verdicts::read(&serde_json::from_slice(&report)?)
}

fn equip(node: &mut Node) -> Result<()> {
    // Whatever registry an image's name has, the node's own serves it.
    let registries = node.path("runtime/registries/_default");
    for dir in [&registries, &node.path("runtime/nri"), &node.path("tmp")] {
        fs::create_dir_all(dir)?;
    }
    let url = format!("\"http://{REGISTRY}/v2/{}\"", stand_ins::PREFIX);
    let hosts = format!("server = {url}\noverride_path = true\n[host.{url}]\noverride_path = true");
    fs::write(registries.join("hosts.toml"), hosts)?;

    if node.setup().runtime == Runtime::Crio {
        let mirror = |prefix| {
            let location = format!("{REGISTRY}/{}", stand_ins::PREFIX);
            format!("[[registry]]\nprefix = '{prefix}'\nlocation = '{location}'\ninsecure = true\n")
        };
        let mirrors = [
            "registry.k8s.io",
            "k8s.gcr.io",
            "gcr.io",
            "docker.io",
            "quay.io",
            "public.ecr.aws",
        ]
        .map(mirror);
        fs::write(
            node.path("runtime/registries.conf.d/critest.conf"),
            mirrors.concat(),
        )?;
    }

    // critest calls on pods' addresses.
    let file = node.path("cni/pods.conflist");
    let mut network: Value = serde_json::from_slice(&fs::read(&file)?)?;
    network["plugins"][0]["isGateway"] = json!(true);
    fs::write(file, network.to_string())?;
    node.start_runtime()?;

    node.set_policy(&fixtures::pool_and_reserved_cpu()?)
}

/// critest names no cgroup parent, so a runtime makes its default one, outside the node's.
/// Dropping this removes those that were not there before, if they are empty.
struct DefaultCgroups(Vec<PathBuf>);

impl DefaultCgroups {
    fn note() -> Self {
        let cgroups = host::hierarchies()
            .flat_map(|hierarchy| ["k8s.io", "crio"].map(|name| hierarchy.join(name)));
        Self(cgroups.filter(|cgroup| !cgroup.exists()).collect())
    }
}

impl Drop for DefaultCgroups {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            let _ = fs::remove_dir(cgroup);
        }
    }
}
