//! Mapped files behind a FUSE layer, and the locks that a mapping or a process keeps.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::shared_volume::file_user;
use cri_shim_integration::{shared_volume, tools, wait};
use nix::mount::{MsFlags, mount};

use super::layer_cases::{OWNER, Pod, Story, compare};
use super::layer_life::PATIENCE;
use super::layer_rig::{self, FIRST_HOST_ID, Layer};
use crate::Suite;

type Check = fn(&Path) -> Result<()>;

pub(super) fn register(suite: &mut Suite) {
    let name = |name| format!("userns::layer_mappings::{name}");
    let stories: [(&str, Story); 5] = [
        ("a_mapping_keeps_the_locks_of_its_open", close_while_mapped),
        ("a_childs_mapping_keeps_them_too", fork_while_mapped),
        ("another_opens_mapping_keeps_none", lock_beside_mapping),
        ("a_lock_ends_with_its_holder", kill_holder),
        ("a_locks_holder_starts_a_program", spawn_while_locked),
    ];
    for (title, story) in stories {
        layer_rig::add(suite, name(title), move |top| compare(top, story));
    }
    let checks: [(&str, Check); 7] = [
        ("with_passthrough_pods_share_a_mapping", share_a_page),
        ("without_it_one_pod_writes_or_many_read", take_turns),
        ("without_it_changes_are_written_out", write_out),
        ("without_it_a_change_is_undone_after_an_error", roll_back),
        ("without_it_a_failed_write_hides_no_store", store_again),
        ("without_it_a_hole_undoes_no_other_write", punch_hole),
        ("without_it_a_program_runs", run_program),
    ];
    for (title, check) in checks {
        layer_rig::add(suite, name(title), check);
    }
}

/// A process of a pod, whose steps are those of `integration/go/cmd/file-user`.
struct User(Child, BufReader<ChildStdout>);

impl User {
    fn of(pod: &Pod) -> Result<Self> {
        let mut child = Command::new(file_user()?)
            .arg(format!("-id={}", pod.shift + OWNER))
            .current_dir(&pod.root)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self(child, answers))
    }

    /// Returns the answer to the last step. All before it have to succeed.
    fn ask(&mut self, steps: &str) -> Result<String> {
        let mut answer = String::from("ok\n");
        for step in steps.split(", ") {
            ensure!(answer == "ok\n", "{answer:?} before {step:?} in {steps:?}");
            writeln!(self.0.stdin.as_ref().context("no pipe")?, "{step}")?;
            answer.clear();
            self.1.read_line(&mut answer)?;
        }
        Ok(answer.trim_end().into())
    }

    fn does(&mut self, steps: &str) -> Result<()> {
        let answer = self.ask(steps)?;
        ensure!(answer == "ok", "{answer:?} at the end of {steps:?}");
        Ok(())
    }

    /// Another pod's layer hears of a close or of a mapping's end a little later.
    fn soon_does(&mut self, steps: &str) -> Result<()> {
        wait::until(steps, PATIENCE, || self.does(steps))
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn close_while_mapped(one: &Pod, other: &Pod) -> Result<String> {
    let mut seen = Vec::new();
    for kind in ["flock", "ofd"] {
        let (mut holder, open) = (User::of(one)?, format!("open write {kind}"));
        let lock = format!("lock {kind}");
        holder.does(&format!("{open}, grow, {lock}, map write, close"))?;
        // Its next open file may get the address of the closed one.
        seen.push(holder.ask(&format!("{open}, {lock}"))?);
        let mut rival = User::of(other)?;
        seen.push(rival.ask(&format!("{open}, {lock}"))?);
        holder.does("unmap")?;
        rival.soon_does(&lock)?;
    }
    Ok(format!("{seen:?}"))
}

fn fork_while_mapped(one: &Pod, _: &Pod) -> Result<String> {
    let mut seen = Vec::new();
    // The second child also opens the file by itself.
    for fork in ["fork", "fork file"] {
        let (mut parent, mut rival) = (User::of(one)?, User::of(one)?);
        parent.does("open write file, grow, map write, lock flock, close")?;
        parent.does(&format!("{fork}, unmap"))?;
        seen.push(rival.ask("open write file, lock flock")?);
        parent.does("reap")?;
        rival.does("lock flock")?;
    }
    Ok(format!("{seen:?}"))
}

fn lock_beside_mapping(one: &Pod, _: &Pod) -> Result<String> {
    let mut user = User::of(one)?;
    user.does("open write file, grow, map write, close")?;
    for _ in 0..2 {
        user.does("open write file, lock flock, close")?;
        // The second mapping gets the address of the first.
        user.does("open write file, map write, lock flock, close, unmap")?;
    }
    user.ask("open write file, lock flock")
}

fn kill_holder(one: &Pod, other: &Pod) -> Result<String> {
    let mut seen = Vec::new();
    for kind in ["flock", "ofd", "posix"] {
        let (mut holder, mut rival) = (User::of(one)?, User::of(other)?);
        let lock = format!("open write {kind}, lock {kind}");
        holder.does(&lock)?;
        seen.push(rival.ask(&lock)?);
        drop(holder);
        rival.soon_does(&format!("lock {kind}"))?;
    }
    Ok(format!("{seen:?}"))
}

fn spawn_while_locked(one: &Pod, other: &Pod) -> Result<String> {
    let (mut holder, mut rival) = (User::of(one)?, User::of(other)?);
    holder.does("open write file, grow, lock flock, spawn, map write, spawn, close")?;
    let refusal = rival.ask("open write file, lock flock")?;
    holder.does("unmap")?;
    rival.soon_does("lock flock")?;
    Ok(refusal)
}

/// Two pods on a volume that has the page `file`.
struct Pods {
    pods: Vec<Pod>,
    below: PathBuf,
    /// The upper ones come first, and so end first.
    _layers: Vec<Layer>,
}

impl Pods {
    /// No file is passed through to another FUSE filesystem.
    fn new(top: &Path, is_stacked: bool) -> Result<Self> {
        let below = top.join("below");
        fs::create_dir(&below)?;
        fs::write(below.join("file"), [0; 4096])?;
        for path in [&below, &below.join("file")] {
            fs::set_permissions(path, Permissions::from_mode(0o777))?;
        }
        let lower = is_stacked.then(|| Layer::start(top.join("lower"), &below, 0));
        let mut layers = Vec::from_iter(lower.transpose()?);
        let source = layers.first().map_or(&below, |lower| &lower.1).clone();
        let mut pods = Vec::new();
        for shift in [FIRST_HOST_ID, 2 * FIRST_HOST_ID] {
            layers.insert(
                0,
                Layer::start(top.join(shift.to_string()), &source, shift)?,
            );
            let root = layers[0].1.clone();
            pods.push(Pod { root, shift });
        }
        Ok(Self {
            pods,
            below,
            _layers: layers,
        })
    }

    fn users(&self) -> Result<[User; 2]> {
        Ok([User::of(&self.pods[0])?, User::of(&self.pods[1])?])
    }

    fn holds(&self, text: &str) -> Result<()> {
        let page = fs::read_to_string(self.below.join("file"))?;
        let found = page.trim_end_matches('\0');
        ensure!(found == text, "the file holds {found:?}, not {text:?}");
        Ok(())
    }
}

fn share_a_page(top: &Path) -> Result<()> {
    let pods = Pods::new(top, false)?;
    let [mut one, mut other] = pods.users()?;
    one.does("open write file, map write")?;
    let mapped = other.ask("open write file, map write")?;
    if !shared_volume::offers_passthrough(&fs::read_to_string("/proc/sys/kernel/osrelease")?)? {
        assert_eq!(mapped, "ENODEV");
        return Ok(());
    }
    assert_eq!(other.ask("load")?, "");
    one.does("store shared")?;
    assert_eq!(other.ask("load")?, "shared");
    pods.holds("shared")
}

fn take_turns(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    let [mut one, mut other] = pods.users()?;
    assert_eq!(one.ask("open append file, map write")?, "ENODEV");
    one.does("close, open write file")?;
    for access in ["read", "write"] {
        let steps = format!("open {access} file, map {access}");
        assert_eq!(other.ask(&steps)?, "ENODEV");
        other.does("map private, unmap, close")?;
    }
    one.does("map write, unmap, close")?;
    other.soon_does("open read file, map read")?;
    one.does("open read file, map read")?;
    assert_eq!(one.ask("open write file, map write")?, "ENODEV");
    Ok(())
}

fn write_out(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    let [mut user, _] = pods.users()?;
    user.does("open write file, map write, store 1, msync")?;
    pods.holds("1")?;
    user.does("open write guard, lock flock, store 2, unlock")?;
    pods.holds("2")?;
    user.does("close, store 3, close")?;
    pods.holds("3")?;
    user.does("store 4")?;
    wait::until("the write-back", PATIENCE, || pods.holds("4"))
}

/// Leaves no room for another page, until the file that it returns is removed.
fn fill(top: &Path) -> Result<PathBuf> {
    let (none, filler) = (None::<&str>, top.join("filler"));
    mount(none, top, none, MsFlags::MS_REMOUNT, Some("size=1m"))?;
    ensure!(fs::write(&filler, vec![1; 1 << 20]).is_err(), "it fits");
    Ok(filler)
}

fn roll_back(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    let [mut user, _] = pods.users()?;
    user.does("open write file, grow 4096, map write, store old, msync")?;
    fill(top)?;
    assert_eq!(user.ask("store new, store more 4096, msync")?, "ENOSPC");
    user.does("store old, msync")?;
    pods.holds("old")
}

fn store_again(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    let [mut user, _] = pods.users()?;
    let filler = fill(top)?;
    assert_eq!(
        user.ask("open write file, grow 4096, map write, load 4096")?,
        ""
    );
    assert_eq!(user.ask("write text 4096")?, "ENOSPC");
    fs::remove_file(filler)?;
    user.does("store text 4096, msync")?;
    pods.holds(&format!("{}text", "\0".repeat(4096)))
}

fn punch_hole(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    let [mut one, mut other] = pods.users()?;
    one.does("open write file, map write, store ab, msync, punch 1")?;
    other.does("open write file, write c 2")?;
    one.does("store b 1, msync")?;
    pods.holds("abc")
}

fn run_program(top: &Path) -> Result<()> {
    let pods = Pods::new(top, true)?;
    // A copy by this process could still be open in another test's child.
    let mut copy = Command::new("cp");
    copy.args([tools::busybox()?, pods.below.join("echo")])
        .read()?;
    let mut program = Command::new(pods.pods[0].root.join("echo"));
    assert_eq!(program.arg("runs").read()?.trim(), "runs");
    Ok(())
}
