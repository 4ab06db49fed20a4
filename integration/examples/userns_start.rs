//! How long an isolated pod takes to start, by the size of its volume and of its image.
//!
//! Run it as root, after `cargo build`. It needs 6 GiB in `/var/tmp`.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY};
use cri_shim_integration::host::{self, Node, Setup};
use cri_shim_integration::image::Image;
use cri_shim_integration::spec::{Container, Pod};

const ROUNDS: usize = 9;

fn main() -> Result<()> {
    host::take_over_if_keeper();
    let large = Image::busybox()?.with_files(8192, 128 << 10)?;
    for setup in [Setup::CONTAINERD_1_7.with_wrapper(), Setup::CONTAINERD_2] {
        println!("{setup}");
        let mut node = Node::start(setup)?;
        node.set_policy(POOL_POLICY)?;
        by_volume(&node)?;
        by_image(&node, &large)?;
    }
    Ok(())
}

/// The time from RunPodSandbox to the end of StartContainer, and the sandbox's id.
fn start(node: &Node, app: &Container) -> Result<(Duration, String)> {
    let began = Instant::now();
    let pod = Pod::new("web").annotation("cri-shim/userns", "auto");
    let sandbox = node.shim().run_pod(&pod)?;
    node.shim().launch_in(&sandbox, app)?;
    Ok((began.elapsed(), sandbox.id))
}

fn by_volume(node: &Node) -> Result<()> {
    let mut cases = Vec::new();
    for files in [10, 100_000] {
        let volume = fixtures::volume(node)?;
        (1..files).try_for_each(|name| fs::write(volume.join(name.to_string()), ""))?;
        cases.push((files, Container::new("app").mount(&volume, "/data"), vec![]));
    }
    for _ in 0..ROUNDS {
        for (_, app, times) in &mut cases {
            let (time, sandbox) = start(node, app)?;
            times.push(time);
            node.shim().run(&["rmp", "--force", &sandbox])?;
        }
    }
    for (files, _, mut times) in cases {
        times.sort();
        println!(
            "  a volume of {files} files: median {:.2?}",
            times[ROUNDS / 2]
        );
    }
    Ok(())
}

fn by_image(node: &Node, image: &Image) -> Result<()> {
    node.replace_busybox(image)?;
    let mebibytes = || -> Result<i64> {
        let mut du = Command::new("du");
        let output = du.arg("-sm").arg(node.path("runtime/root")).output()?;
        let text = String::from_utf8(output.stdout)?;
        Ok(text.split('\t').next().unwrap_or_default().parse()?)
    };
    for pod in ["first", "second"] {
        let before = mebibytes()?;
        let (time, _) = start(node, &Container::new("app"))?;
        let grown = mebibytes()? - before;
        println!("  the {pod} pod of a 1 GiB image: {time:.2?}, {grown} MiB more on disk");
    }
    Ok(())
}
