//! `cargo xtask demo`: sends each request to a real runtime, then to the shim in front of
//! it, and prints what the running containers and crictl show.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::host::fixtures::{self, DEVICE, POOL_POLICY};
use cri_shim_integration::host::{self, CLOSED_REGISTRY, Crictl, Node, Runtime, Setup, docker};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::{Containerd, engines};
use cri_shim_integration::{guest, nested, workspace};
use serde_json::Value;

use crate::root;

/// The output fits a README without scrolling.
const WIDTH: usize = 96;
const TAIL: usize = 20;

#[derive(Args)]
pub(crate) struct Options {
    /// Read the swap limit in a virtual machine that has cgroup v2 and swap; takes minutes
    #[arg(long)]
    guest: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    root::after(|| prepare(options), || show(options))
}

fn prepare(options: &Options) -> Result<()> {
    workspace::build_product()?;
    host::provision()?;
    Containerd::V1_7.bin_dir()?;
    Containerd::V2.bin_dir()?;
    engines::usr()?;
    if options.guest {
        guest::provision()?;
    }
    Ok(())
}

fn show(options: &Options) -> Result<()> {
    // With one CPU there is none to spare, and the row says that all are in use.
    let reserved = fixtures::reserve_first_cpu().ok();
    let cpu_policy = reserved.as_ref().map_or("", |(_, policy)| policy);
    let start = |setup| -> Result<Node> {
        let mut node = Node::start(setup)?;
        node.set_policy(&format!("{POOL_POLICY}\n{cpu_policy}"))?;
        Ok(node)
    };
    let (old, current) = (
        start(Setup::CONTAINERD_1_7.with_wrapper())?,
        start(Setup::CONTAINERD_2)?,
    );
    let crio = Setup::crio_if_given().map(start).transpose()?;

    // Newer runtimes inject it by themselves.
    compare(&old, &format!("CDI device {DEVICE}"), device)?;
    for node in [&current].into_iter().chain(&crio) {
        let volume = fixtures::volume(node)?;
        let title = "cri-shim/userns: auto, with a 0400 root file on a volume";
        compare(node, title, |crictl| user_namespace(crictl, &volume))?;
        let reserved = (reserved.as_ref()).map_or("no CPU".into(), |(cpu, _)| format!("CPU {cpu}"));
        let title = format!("Burstable, 256Mi requested, {reserved} reserved");
        compare(node, &title, swap_and_cpus)?;
        compare(node, "Pull from a registry that is down", pull)?;
    }
    privileged()?;
    if options.guest {
        let (without, with) = guest::demo::swap_and_cpus()?;
        print_row(
            "Burstable container, reserved CPUs [guest]",
            &without,
            &with,
        );
    } else if let Some(lack) = lack_of_swap() {
        println!("This machine has {lack}; `cargo xtask demo --guest` shows a real swap limit.");
    }
    Ok(())
}

fn compare(node: &Node, title: &str, observe: impl Fn(&Crictl) -> Result<String>) -> Result<()> {
    let without = observe(&node.direct()).with_context(|| format!("{title}, without the shim"))?;
    let with = observe(&node.shim()).with_context(|| format!("{title}, with the shim"))?;
    ensure!(with != without, "{title}: the shim changed nothing: {with}");
    let version = node.direct().run(&["version"])?;
    let mut lines = version.lines();
    let version = lines.find_map(|line| line.strip_prefix("RuntimeVersion:"));
    let version = version.and_then(|version| version.trim().split(['~', '+']).next());
    let wrapper = if node.setup().wrapper {
        " + wrapper"
    } else {
        ""
    };
    let name = if node.setup().runtime == Runtime::Crio {
        "CRI-O"
    } else {
        "containerd"
    };
    let title = format!("{title} [{name} {}{wrapper}]", version.unwrap_or("?"));
    print_row(&title, &without, &with);
    Ok(())
}

fn print_row(title: &str, without: &str, with: &str) {
    println!("{title}");
    for line in [
        format!("  without  {without}"),
        format!("  with     {with}"),
    ] {
        println!("{}", shortened(&line));
    }
}

/// Cuts a long line in the middle, since an error chain ends with its cause.
fn shortened(line: &str) -> String {
    let chars: Vec<char> = line.chars().collect();
    if chars.len() <= WIDTH {
        return line.to_owned();
    }
    let head = String::from_iter(&chars[..WIDTH - TAIL - 3]);
    let head = head.rsplit_once(' ').map_or("", |(words, _)| words);
    let tail = String::from_iter(&chars[chars.len() - TAIL..]);
    let tail = tail.split_once(' ').map_or("", |(_, words)| words);
    format!("{head} … {tail}")
}

fn device(crictl: &Crictl) -> Result<String> {
    let app = Container::new("app").cdi_device(DEVICE);
    let id = crictl.launch(&Pod::new("cdi"), &app)?;
    let script = r#"
        node=$(stat -c '%n (%t:%T)' /dev/accel0 2>/dev/null)
        mount=$(grep -o ' /opt/accel ' /proc/mounts | xargs)
        env=$(tr '\0' '\n' < /proc/1/environ | grep ACCEL)
        echo "node ${node:-none}, mount ${mount:-none}, env ${env:-none}""#;
    crictl.exec(&id, script)
}

fn user_namespace(crictl: &Crictl, volume: &Path) -> Result<String> {
    let pod = Pod::new("userns").annotation("cri-shim/userns", "auto");
    let id = crictl.launch(&pod, &Container::new("app").mount(volume, "/data"))?;
    let (root, _) = crictl.uid_range(&id)?;
    let text = crictl.exec(&id, "cat /data/secret")?;
    Ok(format!("root is host uid {root}, reads {text:?}"))
}

/// Docker runs only behind the shim, since it would otherwise be root on this machine.
fn privileged() -> Result<()> {
    let mut node = Node::start(Setup::CONTAINERD_2.with_wrapper())?;
    let store = node.path(docker::STORE);
    node.set_policy(&format!(
        "{POOL_POLICY}\nprivileged_namespaces = ['ci']\nhost_paths = [{store:?}]"
    ))?;
    let pod = Pod::new("job").namespace("ci").security("privileged", true);
    compare(
        &node,
        "privileged: true, in privileged_namespaces",
        |crictl| {
            let id = crictl.launch(&pod, &Container::new("app").security("privileged", true))?;
            let (root, _) = crictl.uid_range(&id)?;
            let disks = crictl.exec(&id, "find /dev -type b | wc -l")?;
            Ok(format!(
                "root is host uid {root}, has {disks} of the node's block devices"
            ))
        },
    )?;
    let shim = node.shim();
    let id = docker::start(&node, &shim.run_pod(&pod)?)?;
    shim.exec(&id, nested::BUILD)?;
    let said = shim.exec(
        &id,
        "docker run --rm --privileged built cat /www/index.html",
    )?;
    println!("           and there `docker build` and `docker run --privileged` print {said:?}");
    Ok(())
}

fn swap_and_cpus(crictl: &Crictl) -> Result<String> {
    let app = Container::new("app")
        .annotation("cri-shim/memory-request", "256Mi")
        .resource("memory_limit_in_bytes", 512 << 20);
    let id = crictl.launch(&Pod::new("burstable"), &app)?;
    let swap = if lack_of_swap().is_none() {
        // Without a cgroup namespace, the container sees the whole hierarchy.
        let script = "cd /sys/fs/cgroup$(sed -n 's/^0:://p' /proc/1/cgroup); cat memory.swap.max";
        format!("memory.swap.max {}", crictl.exec(&id, script)?)
    } else if let Some(file) = crictl.plan_file(&id)? {
        let plan: Value = serde_json::from_slice(&fs::read(file)?)?;
        let bytes = plan["swap"]["bytes"].as_u64().context("no planned swap")?;
        format!("swap limit {bytes} (planned)")
    } else {
        "swap left to the runtime".into()
    };
    Ok(format!("CPUs {}, {swap}", crictl.cpus(&id)?))
}

/// What keeps this machine from showing a real swap limit.
fn lack_of_swap() -> Option<&'static str> {
    let v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
    match (v2, swaps.lines().count() > 1) {
        (true, true) => None,
        (true, false) => Some("no swap"),
        (false, true) => Some("no cgroup v2"),
        (false, false) => Some("no cgroup v2 and no swap"),
    }
}

fn pull(crictl: &Crictl) -> Result<String> {
    let outcome = crictl.run(&["pull", &format!("{CLOSED_REGISTRY}/app:1")]);
    let report = outcome.err().context("the pull succeeded")?.to_string();
    // crictl's last line is a log record that quotes the gRPC status.
    let last = report.lines().last().unwrap_or_default();
    let message = last
        .split_once("desc = ")
        .or(last.split_once("pulling image: "));
    let (_, message) = message.with_context(|| format!("crictl printed {report:?}"))?;
    Ok(message.trim_end_matches('"').replace("\\\"", "\""))
}
