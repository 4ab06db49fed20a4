//! Finds programs on PATH and reads their versions.

use std::env;
use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;

/// A release's major, minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Asks `program --version`.
    pub fn of(program: &Path) -> Result<Self> {
        let text = Command::new(program).arg("--version").read()?;
        Self::find(&text).with_context(|| format!("{} names no version", program.display()))
    }

    /// The first word of `text` that begins like `1.2` or `v1.2.3`.
    fn find(text: &str) -> Option<Self> {
        text.split_whitespace().find_map(|word| {
            let word = word.trim_start_matches('v');
            let dotted = word.split(|c: char| c != '.' && !c.is_ascii_digit());
            let mut numbers = dotted.take(1).flat_map(|d| d.split('.')).map(str::parse);
            let (major, minor) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
            Some(Self(major, minor, numbers.next().unwrap_or(Ok(0)).ok()?))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The first executable called `name` on PATH, or in the `sbin` directories that a user's PATH omits.
pub fn on_path(name: &str) -> Option<PathBuf> {
    candidates(name).next()
}

/// The first such executable whose version `fits`.
pub fn fitting(name: &str, fits: impl Fn(Version) -> bool) -> Option<PathBuf> {
    candidates(name).find(|program| Version::of(program).is_ok_and(&fits))
}

fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    let mut dirs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.extend(["/usr/sbin".into(), "/sbin".into()]);
    dirs.retain(|dir| dir.is_absolute());
    dirs.into_iter().map(move |d| d.join(name)).filter(|path| {
        path.metadata()
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_version_lines_of_real_programs() {
        for (text, version) in [
            (
                "containerd github.com/containerd/containerd/v2 2.1.9+ds1 2.1.9+ds1-5",
                Some(Version(2, 1, 9)),
            ),
            ("runc version 1.4.1\nspec: 1.3.0", Some(Version(1, 4, 1))),
            ("crun version 1.27", Some(Version(1, 27, 0))),
            ("crictl version v1.37.0-rc.1", Some(Version(1, 37, 0))),
            ("crictl version unknown", None),
        ] {
            assert_eq!(Version::find(text), version, "{text}");
        }
    }
}
