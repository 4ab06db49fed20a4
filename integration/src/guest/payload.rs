//! The disk that is made for each boot: programs, the binaries under test and their .deb, and
//! configuration.
//!
//! The guest mounts it on `/usr/local` and copies its `overlay` directory over `/`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::debian;
use crate::package::Contents;
use crate::process::Run;
use crate::tools::{self, Containerd};
use crate::workspace;

/// The releases of containerd on the disk.
const LINES: [Containerd; 2] = [Containerd::V1_7, Containerd::V2];

/// The name of a release's directory on the disk.
pub(super) fn directory(line: Containerd) -> String {
    line.to_string().replace(' ', "-")
}

/// Other projects' programs, each with its directory on the disk.
pub(super) fn programs() -> Result<Vec<(PathBuf, String)>> {
    let mut files = vec![
        (tools::runc()?, "bin".to_owned()),
        (tools::crictl()?, "bin".to_owned()),
        (tools::plugins::device_plugin()?, "bin".to_owned()),
        (tools::shared_volume::client()?, "bin".to_owned()),
        (tools::shared_volume::file_user()?, "bin".to_owned()),
    ];
    for plugin in ["bridge", "host-local", "loopback"] {
        files.push((tools::cni_plugins()?.join(plugin), "cni".to_owned()));
    }
    for line in LINES {
        for program in ["containerd", "containerd-shim-runc-v2"] {
            files.push((line.bin_dir()?.join(program), directory(line)));
        }
    }
    // For the container images, and for `ip` outside the guest.
    tools::busybox()?;
    tools::engines::usr()?;
    Ok(files)
}

/// Returns the disk's image. `extra` programs go into `bin`.
pub(super) fn build(extra: &[PathBuf], scratch: &Path) -> Result<PathBuf> {
    let mut files = programs()?;
    files.extend(extra.iter().map(|path| (path.clone(), "bin".to_owned())));
    for binary in ["cri-shim", "cri-shim-oci"] {
        files.push((workspace::product(binary)?, "overlay/usr/bin".to_owned()));
    }
    for unit in ["cri-shim.socket", "cri-shim.service"] {
        let packaged = workspace::root().join("packaging").join(unit);
        files.push((packaged, "overlay/usr/lib/systemd/system".to_owned()));
    }

    let tree = scratch.join("payload");
    for (source, directory) in files {
        let directory = tree.join(directory);
        fs::create_dir_all(&directory)?;
        fs::copy(
            &source,
            directory.join(source.file_name().unwrap_or_default()),
        )
        .with_context(|| format!("cannot copy {}", source.display()))?;
    }
    let overlay = tree.join("overlay");
    let packages = tree.join("packages");
    fs::create_dir(&packages)?;
    // Uncompressed, since an emulated CPU would unpack it.
    Contents::of(&overlay.join("usr/bin"), scratch)?.deb(&packages, "none")?;
    let configuration = workspace::root().join("integration/guest/node/.");
    let mut copy = Command::new("cp");
    copy.arg("-R").args([&configuration, &overlay]).read()?;
    for link in ["etc/cri-shim/runc", "etc/cri-shim/crun"] {
        symlink("/usr/bin/cri-shim-oci", overlay.join(link))?;
    }
    let mut copy = Command::new("cp");
    copy.arg("-R")
        .args([tools::engines::usr()?, tree.join("engines")])
        .read()?;
    // Whatever the umask of the checkout and of this process.
    let mut chmod = Command::new("chmod");
    chmod.args(["-R", "u=rwX,go=rX"]).arg(&tree).read()?;

    let image = scratch.join("payload.img");
    debian::pack(&tree, &image)?;
    fs::remove_dir_all(tree)?;
    Ok(image)
}
