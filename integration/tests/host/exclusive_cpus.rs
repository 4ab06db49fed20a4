//! The static policy, on two CPUs: all others are reserved.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, parse_cpus};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(
        others_leave_first_and_return_afterwards,
        &[V1_6, v1_7, V2, CRIO],
    );
    suite.add(an_assignment_outlives_a_restart_and_its_record, &[V2]);
    suite.add(a_pod_gets_its_own_request_once_and_no_quota, &[V2, CRIO]);
    suite.add(a_kubelets_own_sets_are_kept, &[V2]);
}

/// Returns the two.
fn turn_on(node: &mut Node) -> Result<Vec<u32>> {
    let mut reserved = fixtures::online_cpus()?;
    let two = reserved.split_off(reserved.len().checked_sub(2).context("it takes two CPUs")?);
    let reserved: Vec<_> = reserved.iter().map(u32::to_string).collect();
    node.set_policy(&format!(
        "[cpu]\npolicy = 'static'\nreserved = '{}'",
        reserved.join(",")
    ))?;
    Ok(two)
}

pub(crate) fn guaranteed(node: &Node, name: &str) -> Pod {
    Pod::new(name).cgroup_parent(&format!("{}/kubepods/pod{name}", node.cgroup_parent()))
}

fn others_leave_first_and_return_afterwards(node: &mut Node) -> Result<()> {
    let older = node
        .direct()
        .launch(&Pod::new("older"), &Container::new("app"))?;
    let two = turn_on(node)?;
    let (crictl, direct) = (node.shim(), node.direct());
    let cpus = |id: &str| parse_cpus(&direct.cpus(id)?);
    let shared = crictl.launch(&Pod::new("shared"), &Container::new("app"))?;
    let late = crictl.create(&crictl.run_pod(&Pod::new("late"))?, &Container::new("app"))?;
    assert_eq!(cpus(&shared)?, two);

    let pid = direct.pid(&shared)?.into();
    let app = Container::new("app").whole_cpus(1).watching_cpus_of(pid);
    let without = direct.launch(&guaranteed(node, "direct"), &app)?;
    assert_eq!(cpus(&without)?, fixtures::online_cpus()?);

    let pod = crictl.run_pod(&guaranteed(node, "owner"))?;
    let owner = crictl.launch_in(&pod, &app)?;
    crictl.start(&late)?;
    let (own, rest): (Vec<u32>, Vec<u32>) = {
        let own = cpus(&owner)?;
        two.iter().partition(|cpu| own.contains(cpu))
    };
    assert_eq!((own.len(), cpus(&owner)?), (1, own));
    assert_eq!(parse_cpus(&crictl.exec(&owner, "cat /neighbour")?)?, rest);
    for id in [&older, &shared, &late] {
        assert_eq!(cpus(id)?, rest);
    }
    let refusal = failure(crictl.launch(&guaranteed(node, "second"), &app));
    assert_mentions(&refusal, &["asks for 1 exclusive CPUs, and 0 are free"]);

    node.start_shim()?;
    crictl.run(&["stopp", &pod.id])?;
    wait::until("the CPU's return", Duration::from_secs(30), || {
        for id in [&older, &shared, &late] {
            ensure!(cpus(id)? == two, "{id} has {:?}", cpus(id)?);
        }
        Ok(())
    })
}

fn an_assignment_outlives_a_restart_and_its_record(node: &mut Node) -> Result<()> {
    turn_on(node)?;
    let (crictl, app) = (node.shim(), Container::new("app").whole_cpus(1));
    let [a, b] = ["a", "b"].map(|name| crictl.run_pod(&guaranteed(node, name)));
    let (a, b) = (a?, b?);
    crictl.launch_in(&a, &app)?;
    let id = crictl.launch_in(&b, &app)?;
    let own = crictl.cpus(&id)?;

    node.kill_shim();
    fs::write(node.run_dir().join("cpus.json"), "{\"use")?;
    node.start_shim()?;
    let refusal = failure(crictl.launch(&guaranteed(node, "c"), &app));
    assert_mentions(&refusal, &["0 are free"]);

    // The CPU that a first choice would take is free again by then.
    crictl.run(&["stopp", &a.id])?;
    crictl.run(&["rm", "--force", &id])?;
    node.start_shim()?;
    assert_eq!(crictl.cpus(&crictl.launch_in(&b, &app)?)?, own);
    assert_ne!(
        crictl.cpus(&crictl.launch(&guaranteed(node, "d"), &app)?)?,
        own
    );
    Ok(())
}

fn a_kubelets_own_sets_are_kept(node: &mut Node) -> Result<()> {
    let last = turn_on(node)?[1].to_string();
    let app = Container::new("app")
        .whole_cpus(1)
        .resource("cpuset_cpus", last.as_str());
    let app = app.label("io.kubernetes.pod.uid", "1");
    // The shim would not give one CPU to two.
    for name in ["a", "b"] {
        let id = node.shim().launch(&guaranteed(node, name), &app)?;
        assert_eq!(node.direct().cpus(&id)?, last);
    }
    assert_mentions(
        &node.shim_log(),
        &["the kubelet's own static CPU policy is on"],
    );
    Ok(())
}

/// With pod-level resources, the kubelet sends each container the pod's limit.
fn a_pod_gets_its_own_request_once_and_no_quota(node: &mut Node) -> Result<()> {
    turn_on(node)?;
    let shim = node.shim();
    let pod = shim.run_pod(&guaranteed(node, "pod").whole_cpus(1))?;
    let [a, b] = ["a", "b"].map(|name| shim.launch_in(&pod, &Container::new(name).whole_cpus(1)));
    let (a, b) = (a?, b?);
    assert_eq!(parse_cpus(&shim.cpus(&a)?)?.len(), 1);
    assert_eq!(shim.cpus(&a)?, shim.cpus(&b)?);
    let quota = "cd /sys/fs/cgroup; cat cpu/cpu.cfs_quota_us 2>/dev/null || cut -d' ' -f1 cpu.max";
    assert!(["-1", "max"].contains(&&*shim.exec(&a, quota)?));
    Ok(())
}
