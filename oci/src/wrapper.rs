//! `cri-shim-oci`: stands in for runc, finishes the plan, then becomes the real runtime.
//!
//! During `create` its standard streams are the container's. So it prints nothing on success,
//! and execs rather than spawns.

mod command_line;
mod device_mounts;
mod device_nodes;
mod image_copy;
mod privileged;
mod read_only;
mod settings;
mod steps;

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use cri_shim_agent::drift::Unverified;
use cri_shim_agent::text::joined;

use self::command_line::CommandLine;
pub use self::device_nodes::DeviceNode;
pub use self::settings::{Settings, SettingsError};
use self::steps::Steps;
use crate::plan::LOST_USER_NAMESPACE;
use crate::run_dir::{BadName, PlanError};
use crate::{RunDir, StateError};

/// The name of the wrapper's binary.
pub const NAME: &str = "cri-shim-oci";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("the container's cri-shim/plan label is damaged: {0}")]
    Label(#[from] BadName),
    #[error("cannot edit {name}: {cause}")]
    Document { name: String, cause: io::Error },
    #[error("cannot give the container its standard streams: {0}")]
    Stdio(io::Error),
    #[error("cannot give the container its device nodes: {0}")]
    DeviceNodes(io::Error),
    #[error("cannot lock the container's read-only mounts: {0}")]
    ReadOnly(io::Error),
    #[error("container {container} cannot be privileged in its pod: {cause}")]
    Privileged { container: String, cause: io::Error },
    #[error("cannot restore the setuid programs and file capabilities of the image: {0}")]
    ImageCopy(io::Error),
    #[error("container {container} did not get what was planned: {}", faults.join("; "))]
    NotAsPlanned {
        container: String,
        faults: Vec<String>,
    },
    #[error(
        "a container that is to get {0} cannot be restored or run in one step; create and start it"
    )]
    NotRestorable(String),
    #[error("container {0} would run as host root: {LOST_USER_NAMESPACE}")]
    LostUserNamespace(String),
    #[error(
        "the user namespace of container {container} cannot be verified: {}",
        joined(reasons, "; ")
    )]
    Unverified {
        container: String,
        reasons: Vec<Unverified>,
    },
    #[error(
        "cannot run the OCI runtime {runtime}: {cause}; set \"runtime\" in {link}.json to runc or crun"
    )]
    Runtime {
        runtime: PathBuf,
        link: PathBuf,
        cause: io::Error,
    },
}

/// Runs the wrapper on this process's arguments. It returns only if it failed.
pub fn main() -> ExitCode {
    let mut args = std::env::args_os();
    let called_as = args.next().unwrap_or_default();
    let args: Vec<OsString> = args.collect();
    if let Some(outcome) = run_as_helper(&args) {
        let Err(error) = outcome else {
            return ExitCode::SUCCESS;
        };
        report(&error.to_string(), None);
        return ExitCode::FAILURE;
    }
    let line = CommandLine::parse(&args);
    let Err(error) = hand_over(&called_as, &args, &line);
    report(&format!("cri-shim: {error}"), line.log.as_deref());
    ExitCode::FAILURE
}

/// The wrapper starts itself again for work that changes a process for good. `None` if it has not.
fn run_as_helper(args: &[OsString]) -> Option<io::Result<()>> {
    match args {
        [role] if role == read_only::HOLD_NAMESPACES => Some(read_only::hold_namespaces()),
        [role, cgroup] if role == privileged::PROBE_DEVICES => {
            Some(privileged::probe_devices(cgroup.as_ref()))
        }
        [role, access] if role == privileged::MOUNT_BINFMT => {
            Some(privileged::mount_binfmt(access))
        }
        _ => None,
    }
}

fn hand_over(
    called_as: &OsStr,
    args: &[OsString],
    line: &CommandLine,
) -> Result<Infallible, Error> {
    let link = which::which(called_as).unwrap_or_else(|_| called_as.into());
    let settings = Settings::of_link(&link)?;
    let cannot_run = |cause| Error::Runtime {
        runtime: settings.runtime.clone(),
        link: link.clone(),
        cause,
    };
    let mut runtime = Command::new(locate(&settings.runtime).map_err(cannot_run)?);
    runtime.args(args);

    if let (Some(verb), Some(id)) = (line.verb, &line.id) {
        let run_dir = RunDir::new(&settings.run_dir);
        if let Some(input) = (Steps { line, id, run_dir }).run(verb)? {
            runtime.stdin(input);
        }
    }
    Err(cannot_run(runtime.exec()))
}

fn locate(runtime: &Path) -> io::Result<PathBuf> {
    let path = which::which(runtime).map_err(io::Error::other)?;
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    if identity(&path)? == identity(Path::new("/proc/self/exe"))? {
        return Err(io::Error::other("it is this wrapper itself"));
    }
    Ok(path)
}

/// CRI-O shows the user our standard error; containerd, the last error in the `--log` file.
/// If neither can be written, the exit code still stops the container.
fn report(message: &str, log: Option<&Path>) {
    let _ = writeln!(io::stderr(), "{message}");
    if let Some(Ok(mut log)) = log.map(|path| File::options().create(true).append(true).open(path))
    {
        let entry = serde_json::json!({"level": "error", "msg": message});
        let _ = log.write_all(format!("{entry}\n").as_bytes());
    }
}
