//! The tool that turns an instrumented program's counts into a profile for the compiler.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::{cached, conda};
use crate::process::Run;

/// Never taken from PATH, since it reads only the counts of its own release of LLVM.
pub fn profdata() -> Result<PathBuf> {
    let about = Command::new("rustc").arg("-vV").read()?;
    let (major, _) = (about.lines())
        .find_map(|line| line.strip_prefix("LLVM version: ")?.split_once('.'))
        .context("`rustc -vV` names no version of LLVM")?;
    let installed = cached(&format!("llvm-{major}"), |dir| {
        conda::install(&[&format!("llvm-tools={major}")], dir)
    })
    .with_context(|| format!("cannot get llvm-profdata {major}: install micromamba"))?;
    Ok(installed.join("env/bin/llvm-profdata"))
}
