//! A range belongs to one pod, from its first sandbox to its last.

use std::fs;

use anyhow::Result;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, POOL_START, RANGE, SECRET};
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::spec::{Container, Pod};

use super::{AGENTS, HOST_IDS, isolated_pod};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    suite.add(a_range_lasts_until_the_last_sandbox_goes, &[V2]);
    suite.add(
        the_agents_ranges_and_the_shims_never_meet,
        &[V1_7.with_wrapper(), V2, CRIO],
    );
    suite.add(a_privileged_container_costs_its_pod_nothing, &[V2, CRIO]);
    suite.add(a_container_gets_its_agents_sandboxes_mapping, &[V1_7, V2]);
}

fn root_of(node: &Node, sandbox: &Sandbox, name: &str) -> Result<u32> {
    let id = node.shim().launch_in(sandbox, &Container::new(name))?;
    Ok(node.shim().uid_range(&id)?.0)
}

fn recreate(node: &Node, old: &Sandbox) -> Result<Sandbox> {
    node.shim().run(&["stopp", &old.id])?;
    node.shim().run_pod_again(old, |_| ())
}

fn lose_state(node: &mut Node) -> Result<()> {
    node.kill_shim();
    fs::remove_dir_all(node.state_dir())?;
    node.start_shim()
}

fn a_range_lasts_until_the_last_sandbox_goes(node: &mut Node) -> Result<()> {
    node.set_policy(&format!("[userns]\npool = '{POOL_START}:{}'", 2 * RANGE))?;
    let neighbour = node.shim().run_pod(&isolated_pod())?;
    let first = node.shim().run_pod(&isolated_pod())?;
    lose_state(node)?;
    let own = root_of(node, &first, "app")?;
    assert_eq!(own, POOL_START + RANGE);

    // A lower range is free by now, and the pod keeps its own.
    node.shim().run(&["rmp", "--force", &neighbour.id])?;
    // As after a reboot: both daemons are new, and so is run_dir.
    node.kill_shim();
    fs::remove_dir_all(node.run_dir())?;
    node.start_runtime()?;
    node.start_shim()?;
    let second = recreate(node, &first)?;
    assert_eq!(root_of(node, &second, "again")?, own);

    let shim = node.shim();
    shim.run(&["rmp", &first.id])?;
    shim.run_pod(&isolated_pod())?;
    let refusal = failure(shim.run_pod(&isolated_pod()));
    let full = "needs 65536 ids; 2 of 2 ranges are in use";
    assert_mentions(&refusal, &["ResourceExhausted", full]);

    shim.run(&["rmp", "--force", &second.id])?;
    assert_eq!(root_of(node, &shim.run_pod(&isolated_pod())?, "heir")?, own);
    Ok(())
}

fn the_agents_ranges_and_the_shims_never_meet(node: &mut Node) -> Result<()> {
    let agents_pod = |slot| Pod::new("own").user_namespace(POOL_START + slot * RANGE);
    // One is older than the shim, and the other passes through it.
    node.direct().run_pod(&agents_pod(0))?;
    node.set_policy(POOL_POLICY)?;
    node.shim().run_pod(&agents_pod(1))?;
    for slot in [2, 3] {
        let sandbox = node.shim().run_pod(&isolated_pod())?;
        assert_eq!(root_of(node, &sandbox, "app")?, POOL_START + slot * RANGE);
        lose_state(node)?;
    }

    // The kubelet has drawn ids that the shim gave to another pod.
    let (shim, drawn) = (node.shim(), POOL_START + 3 * RANGE);
    let app = Container::new("app").user_namespace_with_volume(drawn, &fixtures::volume(node)?);
    let id = shim.launch(&agents_pod(3), &app)?;
    assert_eq!(shim.uid_range(&id)?, (drawn + RANGE, RANGE));
    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
    Ok(())
}

fn a_container_gets_its_agents_sandboxes_mapping(node: &mut Node) -> Result<()> {
    let sandbox = node
        .shim()
        .run_pod(&Pod::new("web").user_namespace(AGENTS))?;
    // The agent has forgotten the mapping, in its copy of the pod's config too.
    let config = fs::read_to_string(&sandbox.config)?;
    fs::write(
        &sandbox.config,
        config.replace("userns_options", "forgotten"),
    )?;
    let id = node
        .direct()
        .launch_in(&sandbox, &Container::new("direct"))?;
    assert_eq!(node.direct().uid_range(&id)?, HOST_IDS);

    assert_eq!(root_of(node, &sandbox, "remembered")?, AGENTS);
    node.set_policy("mode = 'off'")?;
    assert_eq!(root_of(node, &sandbox, "looked-up")?, AGENTS);

    let stray = Container::new("stray").user_namespace(AGENTS + RANGE);
    let refusal = failure(node.shim().create(&sandbox, &stray));
    assert_mentions(&refusal, &["cri-shim: ", &format!("{AGENTS}:{RANGE}")]);
    Ok(())
}

/// After `kubectl debug --profile=sysadmin`, the kubelet asks for a privileged sandbox.
fn a_privileged_container_costs_its_pod_nothing(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let shim = node.shim();
    let first = shim.run_pod(&isolated_pod())?;
    shim.run(&["stopp", &first.id])?;
    let next = shim.run_pod_again(&first, |pod| {
        pod["linux"]["security_context"]["privileged"] = true.into()
    })?;
    assert_eq!(root_of(node, &next, "app")?, POOL_START);
    let debugger = Container::new("debugger").security("privileged", true);
    assert_mentions(
        &failure(shim.create(&next, &debugger)),
        &["container debugger", "it is privileged"],
    );
    Ok(())
}
