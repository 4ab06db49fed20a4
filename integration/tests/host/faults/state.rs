//! The shim's directories are full or read-only, or its files are cut short or of a newer release.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Result, ensure};
use cri_shim_integration::host::fixtures::{
    self, DEVICE, POOL_POLICY, POOL_START, RANGE, SECRET, parse_cpus,
};
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use nix::mount::{MsFlags, mount};
use serde_json::Value;

use super::assert_teardown_works;
use crate::exclusive_cpus::guaranteed;
use crate::plugins::{app, host_plugin};
use crate::userns::isolated_pod;
use crate::{Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(the_directories_are_full, &[v1_7]);
    suite.add(the_directories_are_read_only, &[v1_7]);
    suite.add(every_file_is_cut_short, &[V2]);
    suite.add(every_file_is_of_a_newer_release, &[v1_7]);
    suite.add(unreadable_files_give_nothing_twice, &[V2]);
    suite.add(a_wiped_run_dir_costs_running_pods_nothing, &[v1_7]);
    suite.add(a_wiped_run_dir_gives_nothing_twice, &[V2]);
    suite.add(a_killed_write_leaves_nothing, &[V2]);
}

fn mount_tmpfs(dir: &Path, flags: MsFlags) -> Result<()> {
    Ok(mount(
        Some("test"),
        dir,
        Some("tmpfs"),
        flags,
        Some("size=256k"),
    )?)
}

fn the_directories_are_full(node: &mut Node) -> Result<()> {
    let fill = |dir: &Path| {
        let mut ballast = fs::File::create(dir.join("ballast"))?;
        let end = io::copy(&mut io::repeat(0), &mut ballast).map_err(|error| error.kind());
        assert_eq!(end, Err(io::ErrorKind::StorageFull));
        Ok(())
    };
    let empty = |dir: &Path| Ok(fs::remove_file(dir.join("ballast"))?);
    only_new_plans_are_refused(node, fill, "No space left", empty)
}

fn the_directories_are_read_only(node: &mut Node) -> Result<()> {
    let protect = |dir: &Path| mount_tmpfs(dir, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY);
    let release = |dir: &Path| mount_tmpfs(dir, MsFlags::MS_REMOUNT);
    only_new_plans_are_refused(node, protect, "Read-only file system", release)
}

fn only_new_plans_are_refused(
    node: &mut Node,
    damage: fn(&Path) -> Result<()>,
    cause: &str,
    repair: fn(&Path) -> Result<()>,
) -> Result<()> {
    let dirs = [node.state_dir(), node.run_dir()];
    let on_both = |node: &Node, act: fn(&Path) -> Result<()>| {
        node.enter(|| dirs.iter().try_for_each(|dir| act(dir)))
    };
    on_both(node, |dir| {
        fs::create_dir_all(dir)?;
        mount_tmpfs(dir, MsFlags::empty())
    })?;
    node.set_policy(POOL_POLICY)?;
    let (pod, id) = run_isolated(node)?;
    let shim = node.shim();

    on_both(node, damage)?;
    for _ in ["the shim that saw it happen", "a restarted one"] {
        let refusal = failure(shim.run_pod(&isolated_pod()));
        assert_mentions(&refusal, &["cri-shim: ", "shim-state", cause]);
        let refusal = failure(shim.create(&pod, &Container::new("second")));
        assert_mentions(&refusal, &["cri-shim: ", "shim-run", cause]);
        node.start_shim()?;
    }
    shim.launch(&Pod::new("unplanned"), &Container::new("app"))?;
    assert_eq!(shim.exec(&id, "echo probed")?, "probed");
    assert_teardown_works(node, &pod, &id)?;

    on_both(node, repair)?;
    assert_eq!(shim.uid_range(&run_isolated(node)?.1)?.1, RANGE);
    Ok(())
}

fn run_isolated(node: &Node) -> Result<(Sandbox, String)> {
    let pod = node.shim().run_pod(&isolated_pod())?;
    let id = node.shim().launch_in(&pod, &Container::new("app"))?;
    Ok((pod, id))
}

fn json_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(dir) => dir.flatten().flat_map(|e| json_files(&e.path())).collect(),
        Err(_) if path.extension().is_some_and(|end| end == "json") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

type Rewrite = fn(String) -> Result<String>;

fn halve(text: String) -> Result<String> {
    Ok(text[..text.len() / 2].to_owned())
}

fn renew(text: String) -> Result<String> {
    let mut file: Value = text.parse()?;
    file["version"] = 99.into();
    Ok(file.to_string())
}

fn restart_with_every_file(node: &Node, rewrite: Rewrite) -> Result<()> {
    node.kill_shim();
    for file in [json_files(&node.state_dir()), json_files(&node.run_dir())].concat() {
        fs::write(&file, rewrite(fs::read_to_string(&file)?)?)?;
    }
    node.start_shim()
}

fn every_file_is_cut_short(node: &mut Node) -> Result<()> {
    unreadable_files_keep_their_ranges(node, halve, "is damaged")
}

fn every_file_is_of_a_newer_release(node: &mut Node) -> Result<()> {
    unreadable_files_keep_their_ranges(node, renew, "format version 99")?;
    let record = format!("id-ranges/{POOL_START}+{RANGE}.json");
    let record = fs::read_to_string(node.state_dir().join(record))?;
    assert_mentions(&record, &["\"version\":99"]);
    Ok(())
}

fn unreadable_files_keep_their_ranges(
    node: &mut Node,
    rewrite: Rewrite,
    cause: &str,
) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let (pod, running) = run_isolated(node)?;
    let shim = node.shim();
    let created = shim.create(&pod, &Container::new("created"))?;

    restart_with_every_file(node, rewrite)?;

    assert_mentions(&failure(shim.start(&created)), &["cri-shim: ", cause]);
    assert!(node.processes_of(&created)?.is_empty());
    assert_eq!(shim.exec(&running, "echo probed")?, "probed");
    let sibling = shim.launch_in(&pod, &Container::new("sibling"))?;
    assert_eq!(shim.uid_range(&sibling)?.0, POOL_START);
    assert_eq!(
        shim.uid_range(&run_isolated(node)?.1)?.0,
        POOL_START + RANGE
    );
    assert_teardown_works(node, &pod, &running)
}

/// Nobody can tell which devices and CPUs the owner has, so no rival gets any while it runs.
fn unreadable_files_give_nothing_twice(node: &mut Node) -> Result<()> {
    let _plugin = host_plugin(node)?;
    let plugins = node.path("plugins");
    node.set_policy(&format!(
        "[hosting]\ndevice_plugin_dir = {plugins:?}\n[cpu]\npolicy = 'static'"
    ))?;
    // The plugin registers with each new shim in its own time.
    let mut registrations = 2;
    node.await_log("a device plugin registered", registrations)?;
    let shim = node.shim();
    let (gpu, cpu) = (app(1), Container::new("app").whole_cpus(1));
    let owner = shim.run_pod(&guaranteed(node, "owner"))?;
    let id = shim.launch_in(&owner, &gpu.clone().whole_cpus(1))?;

    for (rewrite, cause) in [
        (renew as Rewrite, "format version 99"),
        (halve, "is damaged"),
    ] {
        restart_with_every_file(node, rewrite)?;
        registrations += 1;
        node.await_log("a device plugin registered", registrations)?;
        for wish in [&gpu, &cpu] {
            let rival = shim.run_pod(&guaranteed(node, "rival"))?;
            assert_mentions(
                &failure(shim.launch_in(&rival, wish)),
                &["cri-shim: ", cause],
            );
            shim.run(&["rmp", "--force", &rival.id])?;
        }
    }
    assert_teardown_works(node, &owner, &id)?;
    let heir = shim.launch(&guaranteed(node, "heir"), &app(4).whole_cpus(1))?;
    assert_eq!(parse_cpus(&shim.cpus(&heir)?)?.len(), 1);
    Ok(())
}

fn a_killed_write_leaves_nothing(node: &mut Node) -> Result<()> {
    let ranges = node.state_dir().join("id-ranges");
    fs::create_dir_all(&ranges)?;
    fs::create_dir_all(node.run_dir())?;
    let old = [&ranges, &node.run_dir()].map(|dir| dir.join(".unfinished-old"));
    let (foreign, fresh) = (ranges.join("notes"), ranges.join(".unfinished-fresh"));
    for file in old.iter().chain([&foreign]) {
        fs::File::create(file)?.set_modified(SystemTime::UNIX_EPOCH)?;
    }
    fs::File::create(&fresh)?;
    node.start_shim()?;
    wait::until("the remains to go", Duration::from_secs(20), || {
        ensure!(!old.iter().any(|file| file.exists()));
        Ok(())
    })?;
    assert!(foreign.exists() && fresh.exists());
    Ok(())
}

fn a_wiped_run_dir_costs_running_pods_nothing(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let shim = node.shim();
    let pod = shim.run_pod(&isolated_pod())?;
    let running = shim.launch_in(&pod, &Container::new("app").cdi_device(DEVICE))?;
    node.kill_shim();
    fs::remove_dir_all(node.run_dir())?;
    assert_eq!(node.direct().exec(&running, "echo $ACCEL")?, "0");

    node.start_shim()?;
    let id = shim.launch_in(&pod, &Container::new("plain"))?;
    assert_eq!(shim.exec(&id, "stat -c %u /etc/hosts > /dev/stdout")?, "0");
    let app = Container::new("volume").mount(&fixtures::volume(node)?, "/data");
    assert_eq!(
        shim.exec(&shim.launch_in(&pod, &app)?, "cat /data/secret")?,
        SECRET
    );
    Ok(())
}

fn a_wiped_run_dir_gives_nothing_twice(node: &mut Node) -> Result<()> {
    let _plugin = host_plugin(node)?;
    let (plugins, all) = (node.path("plugins"), fixtures::online_cpus()?);
    let reserved = Vec::from_iter(all[2..].iter().map(u32::to_string)).join(",");
    node.set_policy(&format!(
        "[hosting]\ndevice_plugin_dir = {plugins:?}\n[cpu]\npolicy = 'static'\nreserved = '{reserved}'"
    ))?;
    node.await_log("a device plugin registered", 2)?;
    let shim = node.shim();
    let owner = shim.launch(&guaranteed(node, "owner"), &app(3).whole_cpus(1))?;
    let own = shim.cpus(&owner)?;

    fs::remove_dir_all(node.run_dir())?;
    let neighbour = shim.launch(&Pod::new("shared"), &Container::new("app"))?;
    assert_eq!(parse_cpus(&shim.cpus(&neighbour)?)?.len(), 1);
    assert_ne!(shim.cpus(&neighbour)?, own);
    assert_eq!(shim.cpus(&owner)?, own);
    assert_mentions(
        &failure(shim.launch(&Pod::new("rival"), &app(2))),
        &["3 in use"],
    );
    Ok(())
}
