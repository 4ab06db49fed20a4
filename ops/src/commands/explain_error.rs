//! `cri-shim explain-error`: what the shim would make of a runtime's pull error.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use cri_shim_agent::pull::{Failure, Redactor};
use serde_json::json;

use super::output::{Output, inert};

/// The longest error that gRPC carries; it stops an endless input from filling memory.
const SIZE_LIMIT: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "The first word printed is the cause, or Unknown.

Examples:
  cri-shim explain-error 'reading manifest 1 in example.com/app: manifest unknown'
  cri-shim explain-error < error.txt")]
pub struct Args {
    /// The runtime's error [default: standard input]
    message: Option<OsString>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let message = match args.message.filter(|message| message != "-") {
        Some(message) => message.into_vec(),
        None => read_input().context("cannot use standard input")?,
    };
    let failure = Failure::explain("", message.trim_ascii(), &Redactor::default());
    let report = json!({"cause": failure.reason(), "message": failure.text});
    args.output.print(&report, |_| match failure.cause {
        Some(_) => inert(&failure.text),
        None => format!("{}: {}", failure.reason(), inert(&failure.text)),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn read_input() -> anyhow::Result<Vec<u8>> {
    let mut message = Vec::new();
    io::stdin().take(SIZE_LIMIT + 1).read_to_end(&mut message)?;
    ensure!(
        message.len() as u64 <= SIZE_LIMIT,
        "it is larger than {SIZE_LIMIT} bytes; pass one error"
    );
    Ok(message)
}
