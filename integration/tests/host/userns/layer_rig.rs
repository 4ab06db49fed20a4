//! FUSE layers without a shim or a pod, whose users are this thread under other ids.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use cri_shim_integration::{layer, wait, workspace};
use libtest_mimic::Trial;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Suite;

pub(super) const FIRST_HOST_ID: u32 = 1 << 20;

/// Adds a test that gets a tmpfs which only its own thread sees.
pub(super) fn add(
    suite: &mut Suite,
    name: String,
    test: impl FnOnce(&Path) -> Result<()> + Send + 'static,
) {
    let in_private = move || {
        let (top, none) = (Path::new("/mnt"), None::<&str>);
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
        mount(Some("test"), top, Some("tmpfs"), MsFlags::empty(), none)?;
        test(top)
    };
    suite.0.push(Trial::test(name, || {
        let outcome = thread::spawn(in_private).join().expect("it panicked");
        outcome.map_err(|error| format!("{error:?}").into())
    }));
}

/// Does `work` as the user and the group `id` of a pod whose host ids begin at `shift`.
pub(super) fn as_user<T>(
    shift: u32,
    id: u32,
    groups: &[u32],
    work: impl FnOnce() -> T,
) -> Result<T> {
    let groups = Vec::from_iter(groups.iter().map(|group| Gid::from_raw(group + shift)));
    set_thread_groups(&groups)?;
    set_thread_res_gid(Gid::ROOT, Gid::from_raw(id + shift), Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::from_raw(id + shift), Uid::ROOT)?;
    let done = work();
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    Ok(done)
}

/// Its process and its mount point.
pub(super) struct Layer(Child, pub(super) PathBuf);

impl Layer {
    pub(super) fn start(dir: PathBuf, source: &Path, first_host_id: u32) -> Result<Self> {
        fs::create_dir(&dir)?;
        fs::write(dir.join("layer.json"), layer::spec(source, first_host_id))?;
        let child = Command::new(workspace::product("cri-shim")?)
            .arg("serve-volume")
            .arg(&dir)
            .spawn()?;
        let layer = Self(child, dir.join("mount"));
        let outcome = wait::until("the layer", Duration::from_secs(30), || {
            Ok(fs::read_to_string(dir.join("outcome"))?)
        })?;
        ensure!(outcome.is_empty(), "{outcome}");
        Ok(layer)
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // A layer that waits for its own mount dies only once that is aborted.
        let _ = umount2(&self.1, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
        let _ = (self.0.kill(), self.0.wait());
    }
}
