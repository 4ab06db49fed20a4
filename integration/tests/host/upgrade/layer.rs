//! An upgrade does not replace a running FUSE layer, and names the pods that have an old one.

use std::time::Duration;

use anyhow::Result;
use cri_shim_integration::doctor::Diagnosis;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::SECRET;
use cri_shim_integration::spec::Pod;
use cri_shim_integration::tools::old_releases::OldRelease;
use cri_shim_integration::{tools, wait, workspace};
use serde_json::{Value, json};

use crate::insight::report;
use crate::userns::layer_life::none_is_left;
use crate::userns::layers::{app, layers, share};
use crate::{assert_mentions, failure};

pub(super) fn one_of_a92e97a_serves_on_and_is_named(node: &mut Node) -> Result<()> {
    node.install_release(Some(&OldRelease::Format2.bin_dir()?))?;
    let share = share(node)?;
    let pod = |name| Pod::new(name).annotation("cri-shim/userns", "auto");
    let restarted = node.shim().run_pod(&pod("restarted"))?;
    let deleted = node.shim().run_pod(&pod("deleted"))?;
    let reader = node.shim().launch_in(&restarted, &app("app", &share, 0))?;
    let writer = node.shim().launch_in(&deleted, &app("app", &share, 999))?;
    node.shim().exec(&writer, "echo before >> /data/db/rows")?;
    let range = node.shim().uid_range(&reader)?;
    let old_layers = layers(node)?;
    assert_eq!(old_layers.len(), 2);

    node.install_release(None)?;
    let shim = node.shim();
    shim.exec(&writer, "echo after >> /data/db/rows")?;
    let rows = "stat -c %u:%g /data/db/rows; cat /data/db/rows";
    assert_eq!(shim.exec(&reader, rows)?, "999:998\nold\nbefore\nafter");
    assert_eq!(
        pods_to_recreate(node)?,
        ["default/deleted", "default/restarted"]
    );
    doctor(node)?.expect("layers", "fail", "default/restarted")?;
    let refusal = failure(shim.create(&restarted, &app("second", &share, 0)));
    assert_mentions(&refusal, &["earlier release", "re-create the pod"]);
    assert_eq!(layers(node)?, old_layers);

    shim.run(&["stopp", &deleted.id])?;
    assert_eq!(pods_to_recreate(node)?, ["default/restarted"]);
    shim.run(&["rm", "--force", &reader])?;
    let reader = shim.launch_in(&restarted, &app("app", &share, 0))?;
    assert_eq!(shim.uid_range(&reader)?, range);
    assert_eq!(shim.exec(&reader, "cat /data/secret")?, SECRET);
    let running = layers(node)?;
    assert_eq!(running.len(), 1);
    assert!(!old_layers.contains(&running[0]), "{running:?}");
    assert_eq!(report(node, &["status"])?["pods_to_recreate"], json!([]));
    doctor(node)?.expect("layers", "ok", "no pod")?;

    shim.run(&["stopp", &restarted.id])?;
    wait::until("the clean-up", Duration::from_secs(30), || {
        none_is_left(node)
    })
}

fn pods_to_recreate(node: &Node) -> Result<Vec<Value>> {
    let status = report(node, &["status"])?;
    let listed = status["pods_to_recreate"].as_array().into_iter().flatten();
    let mut pods = Vec::from_iter(listed.map(|entry| entry["pod"].clone()));
    pods.sort_by_key(Value::to_string);
    Ok(pods)
}

fn doctor(node: &Node) -> Result<Diagnosis> {
    let program = workspace::product("cri-shim")?.display().to_string();
    let args = [
        "sh",
        "-c",
        Diagnosis::SCRIPT,
        &program,
        "--config=shim.toml",
    ];
    Diagnosis::parse(&node.run(&tools::busybox()?, &args)?)
}
