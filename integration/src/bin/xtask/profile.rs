//! `cargo xtask profile`: rewrites the profile that guides the compiler for the packaged binaries.

use std::fs;
use std::process::Command;

use anyhow::Result;
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::llvm;
use cri_shim_integration::workspace;

use crate::bench::{self, Part};
use crate::package;

pub(crate) fn run() -> Result<()> {
    let profdata = llvm::profdata()?;
    let counts = workspace::target_dir().join("counts");
    // Each process adds to what it finds there.
    if counts.exists() {
        fs::remove_dir_all(&counts)?;
    }
    fs::create_dir_all(&counts)?;
    bench::measure_as_root(&package::build_counting(&counts)?, &[Part::Tour])?;
    Command::new(profdata)
        // Sparse: without the functions that never ran.
        .args(["merge", "--sparse"])
        // With the parsers' counts LLVM 22 did not finish the shim in half an hour.
        .args(["--no-function=serde|granit", "--output"])
        .args([package::profile(), counts])
        .run()?;
    println!("The compiler now inlines other functions; run `cargo xtask layout` next.");
    Ok(())
}
