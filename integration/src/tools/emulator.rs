//! QEMU's user mode, which runs one program of another architecture.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{apt, cached, on_path};
use crate::architecture::Architecture;

/// The fetched one is only unpacked, so no binfmt handler is registered.
pub fn qemu_user(architecture: Architecture) -> Result<PathBuf> {
    let plain = format!("qemu-{}", architecture.machine());
    let name = format!("{plain}-static");
    if let Some(qemu) = on_path(&name).or_else(|| on_path(&plain)) {
        return Ok(qemu);
    }
    let unpacked = cached("qemu-user-static", |dir| {
        apt::unpack(apt::BASE_SUITE, &["qemu-user-static"], dir)
    });
    let unpacked = unpacked.with_context(|| format!("cannot get QEMU: put {name} on PATH"))?;
    Ok(unpacked.join("usr/bin").join(name))
}
