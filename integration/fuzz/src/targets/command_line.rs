//! The wrapper reads from a runc command line what was put there, and invents nothing.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use crate::command_line::{CommandLine, Verb};

const VERBS: [(&str, Verb); 6] = [
    ("create", Verb::Create),
    ("start", Verb::Start),
    ("update", Verb::Update),
    ("exec", Verb::Exec),
    ("run", Verb::Run),
    ("restore", Verb::Restore),
];

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let lines = [
        "--root /r --log /l --log-format json create --bundle /b --pid-file /p c1",
        "--root=/r --systemd-cgroup exec --process /f --detach --pid-file=/p c1",
        "-log /l update --resources - c1",
    ];
    lines.map(|line| line.replace(' ', "\0").into()).into()
}

/// The input is read twice: as a command line, and as the values to write one from.
pub(crate) fn check(input: &[u8]) -> bool {
    let words = input.split(|&byte| byte == 0).map(OsStr::from_bytes);
    let words: Vec<OsString> = words.map(OsStr::to_owned).collect();
    let (written, meant) = write(&words);
    assert_eq!(CommandLine::parse(&written), meant, "{written:?}");

    let line = CommandLine::parse(&words);
    let paths = [&line.log, &line.bundle, &line.pid_file, &line.process];
    for path in paths.into_iter().flatten() {
        let path = path.as_os_str().as_bytes();
        assert!(words.iter().any(|word| word.as_bytes().ends_with(path)));
    }
    if let Some(id) = &line.id {
        assert_eq!(words.last(), Some(&id.to_string().into()));
        // It becomes a file's name.
        assert!(!id.to_string().contains('/') && id.to_string() != "..");
    }
    match VERBS.iter().find(|(_, verb)| Some(*verb) == line.verb) {
        Some((name, _)) => assert!(words.contains(&name.into())),
        None => assert_eq!((&line.id, &line.bundle), (&None, &None)),
    }
    line.verb.is_some()
}

/// A line as a daemon writes one, and its meaning. A word's first byte picks a flag and spelling.
fn write(words: &[OsString]) -> (Vec<OsString>, CommandLine) {
    let (name, verb) = VERBS[words.len() % VERBS.len()];
    let mut meant = CommandLine {
        verb: Some(verb),
        id: "c1".parse().ok(),
        ..CommandLine::default()
    };
    let (mut global, mut own) = (Vec::new(), vec![name.into()]);
    for (choice, value) in words.iter().filter_map(|w| w.as_bytes().split_first()) {
        let mut unread = None;
        let (list, flag, slot) = match choice % 8 {
            0 => (&mut global, "root", &mut meant.root),
            1 => (&mut global, "log", &mut meant.log),
            2 => (&mut global, "cgroup-manager", &mut unread),
            3 => (&mut own, "bundle", &mut meant.bundle),
            4 => (&mut own, "b", &mut meant.bundle),
            5 => (&mut own, "pid-file", &mut meant.pid_file),
            6 => (&mut own, "process", &mut meant.process),
            _ => {
                meant.resources_on_stdin = value == b"-";
                (&mut own, "resources", &mut unread)
            }
        };
        *slot = Some(PathBuf::from(OsStr::from_bytes(value)));
        let flag = format!("{}{flag}", if choice & 8 == 0 { "--" } else { "-" });
        let spelled = match choice & 16 {
            0 => vec![flag.into_bytes(), value.to_vec()],
            _ => vec![[flag.as_bytes(), b"=", value].concat()],
        };
        list.extend(spelled.into_iter().map(OsString::from_vec));
        list.extend((choice & 32 != 0).then(|| "--some-switch".into()));
    }
    ([global, own, vec!["c1".into()]].concat(), meant)
}
