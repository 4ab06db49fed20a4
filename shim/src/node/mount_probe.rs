//! Asks the kernel where some paths lead, and whether their filesystems can be id-mapped.
//!
//! The asking is done by a child process. A thread that touched a hung mount could not be killed,
//! and would keep the whole proxy from exiting. It reads a request as JSON from each line, and
//! answers with a line for each path.

mod child;
mod mount_table;
mod origin;
mod recent_table;
mod source;

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use cri_shim_agent::facts::{Finding, PROBE_TIMEOUT, Verdict};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::timeout;

pub use self::child::{Args, run};
pub(crate) use self::mount_table::{MOUNTINFO, MountTable};
use crate::activity::waiting_for;
use crate::sync::lock;
use crate::threads::DISK;

/// The hidden subcommand that the child runs.
pub const COMMAND: &str = "probe-mounts";

/// Bounds the children, stuck ones included. A question waits for one as long as for a path.
static CHILDREN: Semaphore = Semaphore::const_new(64);
/// The paths that a child is still stuck on. The kubelet's retries need no second one.
static STUCK: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
/// One child stays for the next container, since starting it takes milliseconds.
static IDLE: Mutex<Option<Prober>> = Mutex::new(None);

#[derive(Serialize, Deserialize)]
struct Request {
    paths: Vec<PathBuf>,
    /// The findings need tell only whether a path hangs, which takes no mount table.
    only_hangs: bool,
}

/// One finding for each path.
pub async fn ask(paths: Vec<PathBuf>) -> Vec<Finding> {
    let only_hangs = false;
    send(Request { paths, only_hangs }).await
}

/// The first of `paths` whose filesystem does not answer.
pub(crate) async fn first_hung(mut paths: Vec<PathBuf>) -> Option<PathBuf> {
    let request = Request {
        paths: paths.clone(),
        only_hangs: true,
    };
    let hung = send(request).await.iter().position(Finding::is_hung)?;
    Some(paths.swap_remove(hung))
}

async fn send(request: Request) -> Vec<Finding> {
    let count = request.paths.len();
    if count == 0 {
        return Vec::new();
    }
    let (answer, answered) = oneshot::channel();
    // It has a task of its own, so that the child is counted and reaped even if the caller hangs up.
    DISK.spawn(ask_child(request, answer));
    let answered = waiting_for("a volume's filesystem", answered).await;
    let (mut findings, rest) = match answered.unwrap_or_else(|_| Err(ended())) {
        Ok(findings) => (findings, not_reached()),
        Err(error) => (Vec::new(), Finding::unknown(error.to_string())),
    };
    findings.resize(count, rest);
    findings
}

fn not_reached() -> Finding {
    Finding::unknown("another volume hangs".into())
}

/// Answers with the findings up to the first path that hangs.
async fn ask_child(request: Request, answer: oneshot::Sender<io::Result<Vec<Finding>>>) {
    let paths = &request.paths;
    if let Some(index) = paths.iter().position(|path| lock(&STUCK).contains(path)) {
        let mut findings = vec![not_reached(); index];
        findings.push(Finding::hung());
        return drop(answer.send(Ok(findings)));
    }
    let mut prober = match Prober::idle_or_new().await {
        Ok(prober) => prober,
        Err(error) => return drop(answer.send(Err(error))),
    };
    let findings = prober.ask(&request).await;
    let hung = findings.iter().flatten().position(Finding::is_hung);
    let hung = hung.map(|index| &paths[index]);
    lock(&STUCK).extend(hung.cloned());
    // What kept a child from asking may be repaired by the time of the next one.
    let is_sound = |found: &Finding| !matches!(found.verdict, Verdict::Hung | Verdict::Unknown(_));
    let spent = if findings.as_ref().is_ok_and(|all| all.iter().all(is_sound)) {
        lock(&IDLE).replace(prober)
    } else {
        Some(prober)
    };
    let _ = answer.send(findings);
    if let Some(mut spent) = spent {
        let _ = spent.child.kill().await;
        lock(&STUCK).retain(|path| Some(path) != hung);
    }
}

struct Prober {
    child: Child,
    questions: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _permit: SemaphorePermit<'static>,
}

fn ended() -> io::Error {
    io::Error::other("the probe ended early")
}

impl Prober {
    async fn idle_or_new() -> io::Result<Self> {
        let idle = lock(&IDLE).take();
        if let Some(mut idle) = idle
            && matches!(idle.child.try_wait(), Ok(None))
        {
            return Ok(idle);
        }
        let permit = timeout(PROBE_TIMEOUT, CHILDREN.acquire())
            .await
            .ok()
            .and_then(Result::ok);
        let permit = permit.ok_or_else(|| io::Error::other("too many probes are under way"))?;
        let mut child = Command::new("/proc/self/exe")
            .arg0("cri-shim")
            .arg(COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut answers = BufReader::new(child.stdout.take().ok_or_else(ended)?).lines();
        // It prints an empty line when it is ready, so that a slow start is not taken for a hang.
        timeout(PROBE_TIMEOUT, answers.next_line()).await??;
        Ok(Self {
            questions: child.stdin.take().ok_or_else(ended)?,
            answers,
            child,
            _permit: permit,
        })
    }

    async fn ask(&mut self, request: &Request) -> io::Result<Vec<Finding>> {
        let paths = &request.paths;
        let question = serde_json::to_string(request)? + "\n";
        timeout(PROBE_TIMEOUT, self.questions.write_all(question.as_bytes())).await??;
        let mut findings = Vec::new();
        while findings.len() < paths.len() && !findings.last().is_some_and(Finding::is_hung) {
            findings.push(
                match timeout(PROBE_TIMEOUT, self.answers.next_line()).await {
                    Ok(line) => serde_json::from_str(&line?.ok_or_else(ended)?)?,
                    Err(_) => Finding::hung(),
                },
            );
        }
        Ok(findings)
    }
}
