//! Reads the runc command lines that containerd, CRI-O and conmon produce.
//!
//! The arguments are only looked at; the real runtime gets them exactly as they came.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::RuntimeId;

/// Flags before the verb that take a value, in runc or crun.
const GLOBAL_VALUE_FLAGS: [&str; 7] = [
    "root",
    "log",
    "log-format",
    "log-level",
    "rootless",
    "criu",
    "cgroup-manager",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct CommandLine {
    pub(super) verb: Option<Verb>,
    pub(super) id: Option<RuntimeId>,
    pub(super) log: Option<PathBuf>,
    /// Where the OCI runtime keeps a directory for each container.
    pub(super) root: Option<PathBuf>,
    pub(super) bundle: Option<PathBuf>,
    pub(super) pid_file: Option<PathBuf>,
    pub(super) process: Option<PathBuf>,
    pub(super) resources_on_stdin: bool,
}

/// The verbs that a plan bears on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Create,
    Start,
    Update,
    Exec,
    /// `run` and `restore` start user code with no pause in which to verify.
    Run,
    Restore,
    Kill,
    Delete,
}

impl CommandLine {
    pub(super) fn parse(args: &[OsString]) -> Self {
        let mut line = Self::default();
        let mut rest = args.iter().map(OsString::as_os_str);
        let verb = loop {
            let Some(arg) = rest.next() else { return line };
            let Some((name, value)) = flag(arg) else {
                break arg;
            };
            if GLOBAL_VALUE_FLAGS.contains(&name) {
                let value = value.or_else(|| rest.next());
                match name {
                    "log" => line.log = value.map(PathBuf::from),
                    "root" => line.root = value.map(PathBuf::from),
                    _ => {}
                }
            }
        };
        line.verb = match verb.as_bytes() {
            b"create" => Some(Verb::Create),
            b"start" => Some(Verb::Start),
            b"update" => Some(Verb::Update),
            b"exec" => Some(Verb::Exec),
            b"run" => Some(Verb::Run),
            b"restore" => Some(Verb::Restore),
            b"kill" => Some(Verb::Kill),
            b"delete" => Some(Verb::Delete),
            _ => return line,
        };
        // The signal follows the id, and no flag of this verb takes a value.
        if line.verb == Some(Verb::Kill) {
            let id = rest.find(|arg| flag(arg).is_none());
            line.id = id.and_then(|id| id.to_str()?.parse().ok());
            return line;
        }
        // The daemons put the id last, so flags that we don't know cannot hide it.
        line.id = rest.next_back().and_then(|id| id.to_str()?.parse().ok());
        while let Some(arg) = rest.next() {
            let Some((name, value)) = flag(arg) else {
                continue;
            };
            let mut value = || value.or_else(|| rest.next()).map(PathBuf::from);
            match name {
                "bundle" | "b" => line.bundle = value(),
                "pid-file" => line.pid_file = value(),
                "process" | "p" => line.process = value(),
                "resources" | "r" => {
                    // As paths, `-/` would equal `-`.
                    line.resources_on_stdin = value().is_some_and(|file| file.as_os_str() == "-");
                }
                _ => {}
            }
        }
        line
    }
}

/// Splits `--name`, `-name` or `--name=value`.
fn flag(arg: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let text = arg.as_bytes().strip_prefix(b"-")?;
    let mut parts = text
        .strip_prefix(b"-")
        .unwrap_or(text)
        .splitn(2, |&byte| byte == b'=');
    let name = str::from_utf8(parts.next()?).unwrap_or_default();
    Some((name, parts.next().map(OsStr::from_bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> CommandLine {
        CommandLine::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn every_spelling_of_create_reads_the_same() {
        let expected = CommandLine {
            verb: Some(Verb::Create),
            id: "c1".parse().ok(),
            log: Some("/l".into()),
            root: Some("start".into()),
            bundle: Some("/a=b".into()),
            pid_file: Some("/p".into()),
            ..CommandLine::default()
        };
        for line in [
            "--root start --log /l --log-format json --systemd-cgroup create --bundle /a=b --pid-file /p c1",
            "--root=start --log=/l create --console-socket /s --no-pivot --bundle=/a=b --pid-file=/p c1",
            "-root start -log /l create -b /a=b -pid-file /p --future x c1",
        ] {
            assert_eq!(parse(line), expected, "{line}");
        }
    }

    #[test]
    fn updates_and_execs_name_their_document() {
        assert!(parse("--root /r update --resources - c1").resources_on_stdin);
        assert!(parse("update --resources=- c1").resources_on_stdin);
        assert!(!parse("update -r /file c1").resources_on_stdin);
        assert!(!parse("update -r -/ c1").resources_on_stdin);
        let exec = parse("exec --pid-file /p --process /f --detach c1");
        assert_eq!(
            (exec.process, exec.id),
            (Some("/f".into()), "c1".parse().ok())
        );
    }

    #[test]
    fn a_signal_is_not_taken_for_the_id() {
        for line in [
            "kill c1",
            "kill c1 9",
            "--root /r kill --all c1 KILL",
            "delete --force c1",
        ] {
            assert_eq!(parse(line).id, "c1".parse().ok(), "{line}");
        }
    }

    #[test]
    fn other_lines_have_no_verb() {
        for line in [
            "--version",
            "features",
            "--root",
            "--root create",
            "state create",
            "",
        ] {
            assert_eq!(parse(line).verb, None, "{line}");
        }
    }
}
