//! Runs commands in the guest through the QEMU guest agent, which needs no network and no keys.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::PATIENCE;
use crate::wait;

/// A command that has been started in the guest.
#[must_use]
pub struct Job {
    line: String,
    process: Value,
}

pub(super) struct Agent {
    port: BufReader<UnixStream>,
    last_id: u64,
}

impl Agent {
    /// Waits until the agent at the other end of `port` answers.
    pub(super) fn connect(port: UnixStream) -> Result<Self> {
        port.set_read_timeout(Some(PATIENCE))?;
        let mut agent = Self {
            port: BufReader::new(port),
            last_id: 0,
        };
        agent.call("guest-ping", json!({}))?;
        Ok(agent)
    }

    /// Reboots the guest, and waits until its agent answers again. A call may be lost meanwhile.
    pub(super) fn reboot(&mut self) -> Result<()> {
        let boot_id = |agent: &mut Self| {
            agent
                .start(&["cat", "/proc/sys/kernel/random/boot_id"], "")
                .and_then(|job| agent.finish(job, PATIENCE))
        };
        let before = boot_id(self)?;
        let _ending = self.start(&["sh", "-c", "sleep 1; sync; systemctl reboot --force"], "")?;
        self.port
            .get_ref()
            .set_read_timeout(Some(Duration::from_secs(10)))?;
        let booted = wait::until("the reboot", PATIENCE, || {
            ensure!(boot_id(self)? != before, "it has not begun");
            Ok(())
        });
        self.port.get_ref().set_read_timeout(Some(PATIENCE))?;
        booted
    }

    pub(super) fn start(&mut self, argv: &[&str], stdin: &str) -> Result<Job> {
        let line = argv.join(" ");
        let (program, args) = argv.split_first().context("the command is empty")?;
        let mut request = json!({"path": program, "arg": args, "capture-output": true});
        if !stdin.is_empty() {
            request["input-data"] = BASE64_STANDARD.encode(stdin).into();
        }
        let process = self.call("guest-exec", request);
        let process = process.with_context(|| format!("cannot start `{line}` in the guest"))?;
        Ok(Job { line, process })
    }

    pub(super) fn finish(
        &mut self,
        Job { line, process }: Job,
        patience: Duration,
    ) -> Result<String> {
        let status = self.wait(&process, patience);
        let status = status.with_context(|| format!("`{line}` did not end in the guest"))?;
        let (stdout, stderr) = (text(&status["out-data"])?, text(&status["err-data"])?);
        ensure!(
            status["exitcode"] == 0,
            "`{line}` failed in the guest (code {}): {stdout}{}",
            status["exitcode"],
            stderr.trim_end()
        );
        Ok(stdout.trim().to_owned())
    }

    fn wait(&mut self, process: &Value, patience: Duration) -> Result<Value> {
        let start = Instant::now();
        while start.elapsed() < patience {
            // Every poll takes emulated CPU time from the command.
            let pause = start.elapsed() / 5;
            std::thread::sleep(pause.clamp(Duration::from_millis(50), Duration::from_secs(1)));
            let status = self.call("guest-exec-status", process.clone())?;
            if status["exited"] == true {
                return Ok(status);
            }
        }
        bail!("it still runs after {patience:?}")
    }

    fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id += 1;
        let request = json!({"execute": command, "arguments": arguments, "id": self.last_id});
        let request = format!("{request}\n");
        let sent = self.port.get_mut().write_all(request.as_bytes());
        sent.context("QEMU has exited")?;
        loop {
            let mut line = String::new();
            let read = self.port.read_line(&mut line);
            ensure!(
                read.context("the guest does not answer")? > 0,
                "QEMU has exited"
            );
            let mut reply: Value = serde_json::from_str(&line)?;
            // Any other id is the late answer to a call that timed out.
            if reply["id"] == self.last_id {
                ensure!(reply["error"].is_null(), "{}", reply["error"]["desc"]);
                return Ok(reply["return"].take());
            }
        }
    }
}

fn text(encoded: &Value) -> Result<String> {
    let bytes = BASE64_STANDARD.decode(encoded.as_str().unwrap_or_default())?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
