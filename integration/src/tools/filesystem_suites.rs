//! pjdfstest and fsx, from their crates.

use std::path::PathBuf;

use anyhow::Result;

use super::{apt, cached};
use crate::process::Run;
use crate::workspace::cargo;

pub fn programs() -> Result<[PathBuf; 2]> {
    let dir = cached("pjdfstest-0.2.2-fsx-0.3.2", |dir| {
        apt::unpack(apt::BASE_SUITE, &["libacl1-dev", "libacl1"], dir)?;
        let arch = format!("{}-linux-gnu", std::env::consts::ARCH);
        cargo()
            .args([
                "install",
                "--debug",
                "pjdfstest@0.2.2",
                "fsx@0.3.2",
                "--root",
            ])
            .arg(dir)
            .env("CPATH", dir.join("usr/include"))
            .env("LIBRARY_PATH", dir.join("usr/lib").join(arch))
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .read()
            .map(drop)
    })?;
    Ok(["pjdfstest", "fsx"].map(|name| dir.join("bin").join(name)))
}
