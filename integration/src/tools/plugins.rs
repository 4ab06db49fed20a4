//! The device plugin and the DRA driver in `integration/go/cmd`, built on Kubernetes' own code.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::{cached, go};
use crate::process::Run;

pub fn device_plugin() -> Result<PathBuf> {
    built("device-plugin")
}

pub fn dra_driver() -> Result<PathBuf> {
    built("dra-driver")
}

/// Kept under the hash of its sources, so that the tests, which run as root, need no Go.
pub(super) fn built(name: &str) -> Result<PathBuf> {
    let module = go::module_dir();
    let own = fs::read_dir(module.join("cmd").join(name))?.map(|file| Ok(file?.path()));
    let mut own = own.collect::<Result<Vec<_>>>()?;
    own.sort();
    let common = ["go.mod", "internal/gpus/gpus.go"].map(|file| module.join(file));
    let mut hash = Sha256::new();
    for source in common.iter().chain(&own) {
        hash.update(fs::read(source)?);
    }
    let dir = cached(&format!("{name}-{:.12x}", hash.finalize()), |dir| {
        let mut build = go::command()?;
        build.args(["build", "-ldflags=-s -w", "-o"]).arg(dir);
        build.arg(format!("./cmd/{name}")).read().map(drop)
    })?;
    Ok(dir.join(name))
}
