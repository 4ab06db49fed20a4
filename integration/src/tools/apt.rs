//! Unpacks Debian packages of any suite without installing them.
//!
//! apt runs with a sources list and state of its own, so the machine's are neither needed in
//! an updated state nor changed. Signatures are checked as usual.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::cache::lock;
use crate::process::Run;
use crate::workspace;

/// The keys that sign Debian's archive.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The suite for parts whose version does not matter: its programs need the oldest C library.
pub const BASE_SUITE: &str = "bookworm";

const MIRROR_VARIABLE: &str = "CRI_SHIM_DEBIAN_MIRROR";
const SUITES: [&str; 8] = [
    "bullseye", "bookworm", "trixie", "forky", "sid", "stable", "testing", "unstable",
];

/// The Debian mirror that this machine's apt uses.
pub fn mirror() -> Result<String> {
    if let Ok(mirror) = env::var(MIRROR_VARIABLE) {
        return Ok(mirror);
    }
    let targets = Command::new("apt-get")
        .args(["indextargets", "--no-release-info", "--format"])
        .arg("$(REPO_URI) $(RELEASE) $(COMPONENT)")
        .read()?;
    let mirror = choose_mirror(&targets).with_context(|| {
        format!("apt's sources name no Debian mirror: set {MIRROR_VARIABLE} to the URL of one")
    })?;
    Ok(mirror.to_owned())
}

/// Vendors reuse Debian's suite names, but only its mirrors also carry `<suite>-updates`.
fn choose_mirror(targets: &str) -> Option<&str> {
    let sources: Vec<_> = targets
        .lines()
        .filter_map(|line| line.strip_suffix(" main")?.split_once(' '))
        .collect();
    let candidates = || sources.iter().filter(|(_, suite)| SUITES.contains(suite));
    candidates()
        .find(|(uri, suite)| sources.contains(&(uri, &format!("{suite}-updates"))))
        .or_else(|| candidates().find(|(uri, _)| uri.ends_with("/debian/")))
        .map(|(uri, _)| *uri)
}

/// Unpacks exactly `packages`, without their dependencies, as if `into` were the root directory.
pub fn unpack(suite: &str, packages: &[&str], into: &Path) -> Result<()> {
    fetch_and_unpack(suite, into, |apt, _| {
        apt.arg("download").args(packages);
    })
}

/// The same with all that they depend on.
pub fn unpack_with_dependencies(suite: &str, packages: &[&str], into: &Path) -> Result<()> {
    fetch_and_unpack(suite, into, |apt, downloads| {
        apt.args([
            "install",
            "--download-only",
            "--no-install-recommends",
            "--yes",
        ]);
        apt.args(["-o", "Debug::NoLocking=true", "-o"]);
        apt.arg(format!("Dir::Cache::Archives={}", downloads.display()));
        apt.args(packages);
    })
}

/// `ask` completes a command that leaves packages in the directory that it is given.
fn fetch_and_unpack(suite: &str, into: &Path, ask: impl FnOnce(&mut Command, &Path)) -> Result<()> {
    let tools = workspace::target_dir().join("tools");
    let name = format!("apt-{suite}");
    let _lock = lock(&tools, &name)?;
    let state = tools.join(name);
    update(suite, &state)?;

    let downloads = tempfile::tempdir_in(&state)?;
    let mut apt = apt_get(&state);
    ask(&mut apt, downloads.path());
    apt.current_dir(&downloads).read()?;
    for entry in fs::read_dir(&downloads)? {
        let package = entry?.path();
        if package.extension().is_some_and(|kind| kind == "deb") {
            Command::new("dpkg-deb")
                .arg("--extract")
                .args([&package, into])
                .read()?;
        }
    }
    Ok(())
}

/// Refreshes a suite's index once a process: mirrors drop the files that an old index names.
fn update(suite: &str, state: &Path) -> Result<()> {
    static FRESH: Mutex<Vec<String>> = Mutex::new(Vec::new());
    if FRESH.lock().is_ok_and(|f| f.iter().any(|s| s == suite)) {
        return Ok(());
    }
    ensure!(
        Path::new(KEYRING).exists(),
        "{KEYRING} does not exist: install debian-archive-keyring"
    );
    fs::create_dir_all(state.join("lists/partial"))?;
    let source = format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror()?);
    fs::write(state.join("sources.list"), source)?;
    // The machine's hooks and extra indexes serve its own package database.
    let settings = "#clear APT::Update::Pre-Invoke;\n\
        #clear APT::Update::Post-Invoke;\n\
        #clear APT::Update::Post-Invoke-Success;\n\
        #clear Acquire::IndexTargets::deb::DEP-11;\n\
        Acquire::Languages \"none\";\n\
        Acquire::Retries \"3\";\n";
    fs::write(state.join("apt.conf"), settings)?;
    apt_get(state).args(["update", "--error-on=any"]).read()?;
    if let Ok(mut fresh) = FRESH.lock() {
        fresh.push(suite.to_owned());
    }
    Ok(())
}

fn apt_get(state: &Path) -> Command {
    let mut apt = Command::new("apt-get");
    apt.arg("--config-file").arg(state.join("apt.conf"));
    for (option, path) in [
        ("Dir::Etc::SourceList", state.join("sources.list")),
        ("Dir::Etc::SourceParts", "/dev/null".into()),
        ("Dir::State::Lists", state.join("lists")),
        ("Dir::State::Status", "/dev/null".into()),
        ("Dir::Cache", state.into()),
    ] {
        apt.arg("-o").arg(format!("{option}={}", path.display()));
    }
    apt
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vendors_and_the_security_archive_are_not_the_mirror() {
        let others = "https://vendor.example/debian/ bookworm main\n\
            https://sdk.example/apt/ sdk-bookworm main\n\
            http://mirror.example/debian-security/ bookworm-security main\n";
        let debian = "http://mirror.example/pub/ bookworm main\n\
            http://mirror.example/pub/ bookworm-updates main\n";
        let all = format!("{others}{debian}");
        assert_eq!(choose_mirror(&all), Some("http://mirror.example/pub/"));
        assert_eq!(choose_mirror("http://other.example/ noble main"), None);
    }
}
