//! Asks the kernel whether the filesystems under some paths can be id-mapped.
//!
//! The asking is done by a child process. A thread that touched a hung mount could not be killed,
//! and would keep the whole proxy from exiting. It reads a JSON list of paths from each line, and
//! answers with a line for each path.

mod child;

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::timeout;

pub(crate) use self::child::{Args, run};
use crate::holds::lock;

/// The hidden subcommand that the child runs.
pub(crate) const COMMAND: &str = "probe-mounts";
/// For one path's look-up, which a healthy filesystem answers in milliseconds.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// Bounds the children, stuck ones included. Beyond it volumes go unprobed, and no call waits.
static CHILDREN: Semaphore = Semaphore::const_new(64);
/// The paths that a child is still stuck on. The agent's retries need no second one.
static STUCK: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
/// One child stays for the next container, since starting it takes milliseconds.
static IDLE: Mutex<Option<Prober>> = Mutex::new(None);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Mappable,
    /// With the type of the filesystem.
    Unsupported(String),
    AlreadyMapped,
    KernelTooOld,
    Hung,
    /// With the reason why the kernel could not be asked.
    Unknown(String),
}

/// One verdict for each path. The question goes out at once, so the caller can work meanwhile.
pub(crate) fn ask(paths: Vec<PathBuf>) -> impl Future<Output = Vec<Verdict>> {
    let (count, (answer, answered)) = (paths.len(), oneshot::channel());
    let mut asking = Box::pin(ask_child(paths, answer));
    if (&mut asking).now_or_never().is_none() {
        // A task of its own, so that the child is counted and reaped even if the caller hangs up.
        tokio::spawn(asking);
    }
    async move {
        let (mut verdicts, rest) = match answered.await.unwrap_or_else(|_| Err(ended())) {
            Ok(verdicts) => (verdicts, not_reached()),
            Err(error) => (Vec::new(), Verdict::Unknown(error.to_string())),
        };
        verdicts.resize(count, rest);
        verdicts
    }
}

/// The first of `paths` whose filesystem does not answer.
pub(crate) async fn first_hung(mut paths: Vec<PathBuf>) -> Option<PathBuf> {
    if paths.is_empty() {
        return None;
    }
    let hung = ask(paths.clone())
        .await
        .iter()
        .position(|v| *v == Verdict::Hung)?;
    Some(paths.swap_remove(hung))
}

fn not_reached() -> Verdict {
    Verdict::Unknown("another volume hangs".into())
}

/// Answers with the verdicts up to the first path that hangs.
async fn ask_child(paths: Vec<PathBuf>, answer: oneshot::Sender<io::Result<Vec<Verdict>>>) {
    if let Some(index) = paths.iter().position(|path| lock(&STUCK).contains(path)) {
        let mut verdicts = vec![not_reached(); index];
        verdicts.push(Verdict::Hung);
        return drop(answer.send(Ok(verdicts)));
    }
    let mut prober = match Prober::idle_or_new().await {
        Ok(prober) => prober,
        Err(error) => return drop(answer.send(Err(error))),
    };
    let verdicts = prober.ask(&paths).await;
    let hung = verdicts.iter().flatten().position(|v| *v == Verdict::Hung);
    let hung = hung.map(|index| &paths[index]);
    lock(&STUCK).extend(hung.cloned());
    // What kept a child from asking may be mended by the time of the next one.
    let is_sound = |v: &Verdict| !matches!(v, Verdict::Hung | Verdict::Unknown(_));
    let spent = match verdicts.as_ref().is_ok_and(|all| all.iter().all(is_sound)) {
        true => lock(&IDLE).replace(prober),
        false => Some(prober),
    };
    let _ = answer.send(verdicts);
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
        let permit = CHILDREN
            .try_acquire()
            .map_err(|_| io::Error::other("too many probes are under way"))?;
        let mut child = Command::new("/proc/self/exe")
            .arg0("cri-shim")
            .arg(COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut answers = BufReader::new(child.stdout.take().ok_or_else(ended)?).lines();
        // It prints an empty line when it is ready, so that a slow start is not taken for a hang.
        timeout(PATIENCE, answers.next_line()).await??;
        Ok(Self {
            questions: child.stdin.take().ok_or_else(ended)?,
            answers,
            child,
            _permit: permit,
        })
    }

    async fn ask(&mut self, paths: &[PathBuf]) -> io::Result<Vec<Verdict>> {
        let question = serde_json::to_string(paths)? + "\n";
        timeout(PATIENCE, self.questions.write_all(question.as_bytes())).await??;
        let mut verdicts = Vec::new();
        while verdicts.len() < paths.len() && verdicts.last() != Some(&Verdict::Hung) {
            verdicts.push(match timeout(PATIENCE, self.answers.next_line()).await {
                Ok(line) => serde_json::from_str(&line?.ok_or_else(ended)?)?,
                Err(_) => Verdict::Hung,
            });
        }
        Ok(verdicts)
    }
}
