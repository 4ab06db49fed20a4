//! The processors that the packages come for, and what each tool calls them.

use std::fmt;

use anyhow::{Context, Result};
use clap::ValueEnum;

/// It is displayed as Debian, OCI and Kubernetes name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Architecture {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    /// This machine's.
    pub fn native() -> Result<Self> {
        let native = Self::ALL.into_iter().find(|one| one.is_native());
        native.context("this machine is neither amd64 nor arm64")
    }

    pub fn is_native(self) -> bool {
        self.machine() == std::env::consts::ARCH
    }

    /// As `uname -m`, rpm, Rust and QEMU name it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The `e_machine` of an ELF header.
    pub(crate) fn elf_machine(self) -> u16 {
        match self {
            Self::Amd64 => 62,
            Self::Arm64 => 183,
        }
    }

    /// The largest page size that its kernels are built with.
    pub(crate) fn largest_page(self) -> u64 {
        match self {
            Self::Amd64 => 4 << 10,
            Self::Arm64 => 64 << 10,
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}
