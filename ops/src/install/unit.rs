//! The command line of a systemd service, worked out from its files as systemd would.
//!
//! Files serve a stopped service and a rendered root alike, and show where each flag is written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::text::plain;
use super::tree::Tree;

/// The first one wins.
const DIRECTORIES: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default)]
pub(crate) struct Unit {
    /// The unit, its drop-ins and its environment files.
    pub(super) files: Vec<PathBuf>,
    pub(super) args: Vec<String>,
    environment: BTreeMap<String, String>,
}

/// The file that systemd loads for this unit.
pub(crate) fn find(tree: &Tree, name: &str) -> Option<PathBuf> {
    let paths = DIRECTORIES.map(|directory| Path::new(directory).join(name));
    paths.into_iter().find(|path| tree.exists(path))
}

/// Whether a path means itself both to systemd and to a shell, without quotes.
pub(super) fn can_name(path: &Path) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-+".contains(c);
    path.to_str().is_some_and(|path| path.chars().all(is_plain))
}

/// Lists the name of every service.
pub(super) fn names(tree: &Tree) -> BTreeSet<String> {
    let files = DIRECTORIES
        .iter()
        .flat_map(|directory| tree.list(directory).unwrap_or_default());
    let names = files.filter_map(|file| Some(file.file_name()?.to_str()?.to_owned()));
    names.filter(|name| name.ends_with(".service")).collect()
}

/// Whether some service runs a program of this name.
pub(super) fn any_runs(tree: &Tree, program: &str) -> bool {
    let runs_it = |unit: Unit| {
        unit.args
            .iter()
            .any(|word| Path::new(word).ends_with(program))
    };
    names(tree)
        .iter()
        .any(|name| Unit::read(tree, name).is_ok_and(runs_it))
}

impl Unit {
    /// Without files it has no arguments.
    pub(crate) fn read(tree: &Tree, name: &str) -> Result<Self> {
        let mut drop_ins = BTreeMap::new();
        for directory in DIRECTORIES.iter().rev() {
            let files = tree.list(format!("{directory}/{name}.d"))?.into_iter();
            let files = files.filter(|file| file.extension().is_some_and(|end| end == "conf"));
            drop_ins.extend(files.map(|file| (file.file_name().map(ToOwned::to_owned), file)));
        }
        let files = find(tree, name).into_iter().chain(drop_ins.into_values());
        let mut unit = Self {
            files: files.collect(),
            ..Self::default()
        };
        let mut command = String::new();
        let mut environment_files = Vec::new();
        for file in &unit.files {
            for (key, value) in assignments(&tree.read(file)?.unwrap_or_default()) {
                match (key.as_str(), value.as_str()) {
                    ("ExecStart", _) => command = value,
                    ("Environment", "") => unit.environment.clear(),
                    ("Environment", pairs) => {
                        let pairs = words(pairs);
                        let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
                        (unit.environment).extend(pairs.map(|(k, v)| (k.into(), v.into())));
                    }
                    ("EnvironmentFile", "") => environment_files.clear(),
                    ("EnvironmentFile", path) => {
                        environment_files.push(PathBuf::from(path.trim_start_matches('-')));
                    }
                    _ => {}
                }
            }
        }
        for file in environment_files {
            let text = tree.read(&file)?.unwrap_or_default();
            unit.environment.extend(variables(&text));
            unit.files.push(file);
        }
        let args = words(&command).into_iter();
        unit.args = args.flat_map(|word| unit.expand(word)).collect();
        Ok(unit)
    }

    /// `$NAME` as a whole word becomes any number of words; `${NAME}` stays within its word.
    fn expand(&self, word: String) -> Vec<String> {
        let value = |name| self.environment.get(name).map_or("", String::as_str);
        if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            return words(value(name));
        }
        let mut pieces = word.split("${");
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for (name, rest) in pieces.filter_map(|piece| piece.split_once('}')) {
            expanded.extend([value(name), rest]);
        }
        vec![expanded]
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    /// Puts `dir` first on PATH, as the service does for the programs that it starts.
    pub(super) fn with_path_before(mut self, dir: &Path) -> Self {
        let path = format!(
            "{}:{}",
            dir.display(),
            self.variable("PATH").unwrap_or(DEFAULT_PATH)
        );
        self.environment.insert("PATH".into(), path);
        self
    }

    /// Where the service finds `program`.
    pub(crate) fn which(&self, tree: &Tree, program: &Path) -> Option<PathBuf> {
        let path = self.environment.get("PATH").map_or(DEFAULT_PATH, |p| p);
        let mut candidates = std::env::split_paths(path).map(|dir| dir.join(program));
        candidates.find(|candidate| tree.exists(candidate))
    }
}

/// The last value of a flag with any of these names.
pub(crate) fn flag<'a>(args: &'a [String], names: &[&str]) -> Option<&'a str> {
    let value = |(index, arg): (usize, &'a String)| match arg.split_once('=') {
        Some((name, value)) => names.contains(&name).then_some(value),
        None if names.contains(&arg.as_str()) => args.get(index + 1).map(String::as_str),
        None => None,
    };
    args.iter().enumerate().rev().find_map(value)
}

fn words(text: &str) -> Vec<String> {
    shlex::Shlex::new(text).collect()
}

/// Each `KEY=VALUE`, with continued lines joined and comments dropped.
fn assignments(text: &str) -> Vec<(String, String)> {
    let text = plain(text);
    let is_comment = |line: &&str| line.trim_start().starts_with(['#', ';']);
    let lines: Vec<_> = text.lines().filter(|line| !is_comment(line)).collect();
    let joined = lines.join("\n").replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('='));
    (pairs.map(|(key, value)| (key.trim().into(), value.trim().into()))).collect()
}

/// The variables of an environment file, in which a quoted value may span lines.
pub(super) fn variables(text: &str) -> Vec<(String, String)> {
    let mut pairs = assignments(&join_quoted_lines(&plain(text)));
    for (_, value) in &mut pairs {
        if value.starts_with(['"', '\'']) {
            *value = words(value).join(" ");
        }
    }
    pairs
}

fn join_quoted_lines(text: &str) -> String {
    let mut joined = String::new();
    let mut open = None;
    for line in text.lines() {
        if open.is_none() && !line.trim_start().starts_with(['#', ';']) {
            let value = line.split_once('=').map_or("", |(_, value)| value.trim());
            open = value.chars().next().filter(|c| ['"', '\''].contains(c));
            open = open.filter(|quote| !value[1..].contains(*quote));
        } else {
            open = open.filter(|quote| !line.contains(*quote));
        }
        match open {
            Some(_) => joined.extend([line.trim_end_matches('\\'), " "]),
            None => joined.extend([line, "\n"]),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn drop_ins_and_environment_files_make_the_command_line() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("usr/lib/systemd/system/a.service", "ExecStart=/old"),
            (
                "usr/lib/systemd/system/a.service.d/20.conf",
                "ExecStart=/masked",
            ),
            (
                "usr/lib/systemd/system/a.service.d/10.conf",
                "Environment=\"A=--a=1 --b 2\" B=lost\nEnvironmentFile=-/etc/a\nExecStart=\n\
                 ExecStart=/new $A \\\n# a comment\n  $B $UNSET --e=${C}/x\n",
            ),
            ("etc/systemd/system/a.service.d/20.conf", ""),
            (
                "etc/a",
                "# it's B=no\r\nB=\"--a=3 \\\r\n --c=4\r\n --d=5\"\r\nC=/c\r\n",
            ),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let args = Unit::read(&Tree::at(root.path()), "a.service")
            .unwrap()
            .args;
        assert_eq!(
            args.join(" "),
            "/new --a=1 --b 2 --a=3 --c=4 --d=5 --e=/c/x"
        );
        assert_eq!(flag(&args, &["--a"]), Some("3"));
        assert_eq!(flag(&args, &["--b"]), Some("2"));
    }
}
