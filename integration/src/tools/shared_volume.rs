//! The programs of the tests in which several pods share a volume.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{apt, cached, plugins};

pub fn client() -> Result<PathBuf> {
    plugins::built("shared-volume")
}

pub fn file_user() -> Result<PathBuf> {
    plugins::built("file-user")
}

pub fn idmap_mount() -> Result<PathBuf> {
    plugins::built("idmap-mount")
}

/// A PATH with rclone and the `fusermount` that it calls.
pub fn rclone_path() -> Result<String> {
    let unpacked = cached("rclone", |dir| {
        apt::unpack(apt::BASE_SUITE, &["rclone", "fuse3"], dir)
    });
    let root = unpacked.context("cannot get rclone")?;
    Ok(format!("{0}/usr/bin:{0}/bin", root.display()))
}

/// Gets all that the host tests need.
pub fn provision() -> Result<()> {
    client()?;
    file_user()?;
    idmap_mount()?;
    rclone_path().map(drop)
}
