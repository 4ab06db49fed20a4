//! `cri-shim serve-volume`: the processes that serve a layer, bind its parts and unmount it.
//!
//! The daemon starts them, and hears from them only through the layer's directory.

mod bind;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::fuse_mount::{FuseMount, Process};
use crate::mount::{mount, unmount};
use crate::server::{Mounted, Settings};

/// The name of the hidden subcommand.
pub const COMMAND: &str = "serve-volume";

#[derive(clap::Args)]
pub struct Args {
    /// The layer's directory
    dir: PathBuf,
    /// With --unmount, those of further layers
    #[arg(requires = "unmount")]
    others: Vec<PathBuf>,
    /// Take its mounts away instead
    #[arg(long)]
    unmount: bool,
    /// Bind this part of its volume instead
    #[arg(long, conflicts_with = "unmount")]
    bind: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let fuse_mount = FuseMount { dir: args.dir };
    if args.unmount {
        let others = args.others.into_iter().map(|dir| FuseMount { dir });
        unmount_all(others.chain([fuse_mount]))?;
    } else if !args.bind.is_empty() {
        bind::bind_all(&fuse_mount, &args.bind)?;
    } else {
        serve(&fuse_mount)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(fuse_mount: &FuseMount) -> io::Result<()> {
    // A layer that has lost a thread must end, so that its containers get a new one.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("cri-shim: {panic}");
        std::process::exit(1);
    }));
    let _lock = fuse_mount.lock_as(Process::Server)?;
    let mounted = mount_source(fuse_mount);
    let failure = mounted.as_ref().err().map(ToString::to_string);
    fuse_mount.write_outcome(&failure.unwrap_or_default())?;
    mounted?.serve()
}

fn mount_source(fuse_mount: &FuseMount) -> io::Result<Mounted> {
    let spec = fuse_mount.spec().map_err(io::Error::other)?;
    let spec = spec.ok_or(io::ErrorKind::NotFound)?;
    let settings = Settings {
        mount_point: fuse_mount.mount_point(),
        mapping: spec.mapping,
        nested_names: fuse_mount.nested_names(),
        shared_dir: fuse_mount.shared_dir(),
    };
    mount(&spec.source, settings)
}

/// One failure must not keep the rest mounted.
fn unmount_all(fuse_mounts: impl Iterator<Item = FuseMount>) -> io::Result<()> {
    let mut result = Ok(());
    for fuse_mount in fuse_mounts {
        for point in fuse_mount.mount_points()? {
            result = result.and(unmount(&point));
        }
    }
    result
}
