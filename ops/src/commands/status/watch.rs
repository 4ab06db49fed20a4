//! `cri-shim status --watch`: the pulls in progress, until it is interrupted.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use cri_shim_daemon::config::Endpoint;
use cri_shim_daemon::node::pulls_in_progress::PullInProgress;
use serde_json::json;

use super::{ask_daemon, text};
use crate::commands::output::{Output, inert};

const BAR_WIDTH: u128 = 30;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub(super) fn run(socket: &Endpoint, output: Output) -> Result<ExitCode> {
    let mut out = io::stdout();
    loop {
        let frame = match ask_daemon(socket).map(|state| state.pulls_in_progress) {
            Ok(pulls) if !output.is_text() => json!({"pulls": {"in_progress": pulls}}).to_string(),
            Ok(pulls) if out.is_terminal() && !pulls.is_empty() => {
                inert(&pulls.iter().map(bar).collect::<String>())
            }
            Ok(pulls) => inert(&text::pulls_in_progress(&pulls)),
            Err(error) if output.is_text() => {
                inert(&format!("Daemon: does not answer ({error:#})"))
            }
            Err(error) => json!({"daemon": {"error": format!("{error:#}")}}).to_string(),
        };
        let start = if output.is_text() && out.is_terminal() {
            CLEAR_SCREEN
        } else {
            ""
        };
        if writeln!(out, "{start}{}", frame.trim_end()).is_err() {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn bar(pull: &PullInProgress) -> String {
    let filled = pull
        .bytes_done
        .zip(pull.bytes_total)
        .and_then(|(done, total)| (u128::from(done) * BAR_WIDTH).checked_div(total.into()));
    let cell = |at| filled.map_or('?', |filled| if at < filled { '#' } else { '.' });
    format!(
        "{}  {}\n  [{}] {pull}\n",
        pull.image,
        pull.pod,
        String::from_iter((0..BAR_WIDTH).map(cell))
    )
}
