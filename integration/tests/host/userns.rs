//! A pod that asks for a user namespace runs in one, volumes included, or does not run.

mod devices;
mod failures;
mod fields;
mod host_paths;
mod images;
mod layer_cases;
pub(crate) mod layer_life;
mod layer_mappings;
mod layer_model;
mod layer_rig;
mod layer_sub_paths;
pub(crate) mod layers;
mod lost_namespace;
mod neighbours;
mod parity;
mod privileged;
mod ranges;
mod read_only;
mod refusals;
mod shared_volume;
mod special_files;
mod stateful;
mod volumes;

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, POOL_START, RANGE, SECRET};
use cri_shim_integration::spec::{Container, Pod};
use serde_json::{Value, json};

use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, failure};

/// The uid range of a process outside any user namespace.
pub(crate) const HOST_IDS: (u32, u32) = (0, u32::MAX);

pub(crate) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(
        an_annotated_pod_has_its_own_ids_and_reads_its_volume,
        &[v1_7, v1_7.with_crun(), V2, V2.with_wrapper(), CRIO],
    );
    suite.add(ranges_are_distinct_and_survive_kill_9, &[v1_7, V2, CRIO]);
    suite.add(the_agents_own_range_is_kept, &[V1_7, V2, CRIO]);
    suite.add(
        containers_follow_their_sandbox_in_every_mode,
        &[v1_7, V2, CRIO],
    );
    suite.add(refused_where_the_runtime_ignores_it, &[V1_6.with_wrapper()]);
    suite.add(refused_without_a_pool, &[V2]);
    suite.add(volumes_are_refused_without_the_wrapper, &[V1_7]);
    devices::register(suite);
    failures::register(suite);
    fields::register(suite);
    host_paths::register(suite);
    images::register(suite);
    layer_cases::register(suite);
    layer_life::register(suite);
    layer_mappings::register(suite);
    layer_model::register(suite);
    layer_sub_paths::register(suite);
    layers::register(suite);
    lost_namespace::register(suite);
    neighbours::register(suite);
    parity::register(suite);
    privileged::register(suite);
    ranges::register(suite);
    read_only::register(suite);
    refusals::register(suite);
    shared_volume::register(suite);
    special_files::register(suite);
    stateful::register(suite);
    volumes::register(suite);
}

/// A node agent's range, outside the pool.
pub(crate) const AGENTS: u32 = 3 * POOL_START;

/// A CRI `Int64Value`.
fn id(value: u32) -> Value {
    json!({"value": value})
}

pub(crate) fn isolated_pod() -> Pod {
    Pod::new("web").annotation("cri-shim/userns", "auto")
}

fn an_annotated_pod_has_its_own_ids_and_reads_its_volume(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let (direct, shim) = (node.direct(), node.shim());
    let volume = fixtures::volume(node)?;
    let app = Container::new("app").mount(&volume, "/data");
    let id = direct.launch(&isolated_pod(), &app)?;
    assert_eq!(direct.uid_range(&id)?, HOST_IDS);

    let sandbox = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(&sandbox, &app)?;
    let (first, count) = shim.uid_range(&id)?;
    assert!(first >= POOL_START && count == RANGE, "{first}:{count}");
    assert_eq!(
        shim.proc_file(&id, "gid_map")?,
        shim.proc_file(&id, "uid_map")?
    );
    let labels = &shim.json(&["inspectp", &sandbox.id])?["status"]["labels"];
    assert_eq!(labels["cri-shim/userns-range"], format!("{first}:{count}"));

    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
    assert_eq!(shim.exec(&id, "stat -c %u /etc/hostname")?, "0");
    shim.exec(&id, "touch /data/new")?;
    assert_eq!(volume.join("new").metadata()?.uid(), 0);

    // The pod next to it did not ask.
    let id = shim.launch(&Pod::new("plain"), &app)?;
    assert_eq!(shim.uid_range(&id)?, HOST_IDS);
    Ok(())
}

fn ranges_are_distinct_and_survive_kill_9(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let first_id = |node: &Node, sandbox, name| -> Result<u32> {
        let id = node.shim().launch_in(sandbox, &Container::new(name))?;
        Ok(node.shim().uid_range(&id)?.0)
    };
    let one = node.shim().run_pod(&isolated_pod())?;
    let two = node.shim().run_pod(&isolated_pod())?;
    let mut firsts = vec![first_id(node, &one, "app")?, first_id(node, &two, "app")?];

    node.kill_shim();
    node.start_shim()?;

    let three = node.shim().run_pod(&isolated_pod())?;
    firsts.push(first_id(node, &three, "app")?);
    assert_eq!(first_id(node, &one, "late")?, firsts[0]);
    firsts.sort_unstable();
    let apart = firsts.windows(2).all(|pair| pair[1] - pair[0] >= RANGE);
    assert!(apart && firsts[0] >= POOL_START, "{firsts:?}");
    Ok(())
}

fn the_agents_own_range_is_kept(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let pod = isolated_pod().user_namespace(AGENTS);
    let shim = node.shim();
    let id = shim.launch(&pod, &Container::new("app").user_namespace(AGENTS))?;
    assert_eq!(shim.uid_range(&id)?, (AGENTS, RANGE));
    Ok(())
}

/// containerd would start a container that arrives without its pod's mapping as host root.
fn containers_follow_their_sandbox_in_every_mode(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let sandbox = node.shim().run_pod(&isolated_pod())?;
    for mode in ["audit", "off"] {
        node.set_policy(&format!("mode = \"{mode}\"\n{POOL_POLICY}"))?;
        let id = node.shim().launch_in(&sandbox, &Container::new(mode))?;
        assert_eq!(node.shim().uid_range(&id)?.1, RANGE, "{mode}");
    }
    Ok(())
}

fn refused_where_the_runtime_ignores_it(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let (direct, shim) = (node.direct(), node.shim());
    let agents_pod = Pod::new("web").user_namespace(AGENTS);
    let app = Container::new("app").user_namespace(AGENTS);
    let id = direct.launch(&agents_pod, &app)?;
    assert_eq!(direct.uid_range(&id)?, HOST_IDS);

    for pod in [agents_pod, isolated_pod()] {
        let refusal = failure(shim.run_pod(&pod));
        assert_mentions(&refusal, &["cri-shim: ", "user namespace", "1.6"]);
    }
    // Only the direct one: the runtime never heard of the others.
    assert_eq!(shim.run(&["pods", "--quiet"])?.lines().count(), 1);
    assert_eq!(node.ctr(&["tasks", "list", "--quiet"])?.lines().count(), 2);
    Ok(())
}

fn refused_without_a_pool(node: &mut Node) -> Result<()> {
    node.direct().run_pod(&isolated_pod())?;
    let refusal = failure(node.shim().run_pod(&isolated_pod()));
    assert_mentions(&refusal, &["cri-shim: ", "pool"]);
    Ok(())
}

fn volumes_are_refused_without_the_wrapper(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let app = Container::new("app").mount(&fixtures::volume(node)?, "/data");
    node.direct().launch(&isolated_pod(), &app)?;

    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let refusal = failure(shim.create(&sandbox, &app));
    assert_mentions(&refusal, &["cri-shim: ", "cri-shim-oci"]);
    let id = shim.launch_in(&sandbox, &Container::new("no-volumes"))?;
    assert_eq!(shim.uid_range(&id)?.1, RANGE);
    Ok(())
}
