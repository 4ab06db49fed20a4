//! Audit mode reports what it would do, and it and `off` change nothing.

use anyhow::Result;
use cri_shim_integration::host::fixtures::{self, DEVICE};
use cri_shim_integration::host::{CLOSED_REGISTRY, Node};
use cri_shim_integration::spec::{Container, Pod};

use crate::cdi::{UNKNOWN_DEVICE, assert_lacks_device, with_device};
use crate::userns::{HOST_IDS, isolated_pod};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(audit_logs_and_changes_nothing, &[V1_7.with_wrapper()]);
    suite.add(audit_warns_of_a_meshs_cni_plugin, &[V1_7, V2, CRIO]);
    suite.add(off_changes_nothing, &[V1_7.with_wrapper()]);
}

fn audit_logs_and_changes_nothing(node: &mut Node) -> Result<()> {
    assert_changes_nothing(node, "audit")?;
    assert_mentions(&node.shim_log(), &[DEVICE, "reserved"]);
    Ok(())
}

fn audit_warns_of_a_meshs_cni_plugin(node: &mut Node) -> Result<()> {
    node.set_policy(&format!("{}\nmode = 'audit'", fixtures::POOL_POLICY))?;
    let (shim, validator) = (node.shim(), Container::new("linkerd-network-validator"));
    shim.launch(&Pod::new("plain"), &validator)?;
    shim.launch(&isolated_pod(), &Container::new("linkerd-init"))?;
    assert_omits(&node.shim_log(), "would fail");

    let id = shim.launch(&isolated_pod(), &validator)?;
    assert_eq!(shim.uid_range(&id)?, HOST_IDS);
    node.await_log("audit: would fail", 1)?;
    assert_mentions(&node.shim_log(), &["linkerd-cni cannot", "linkerd-init"]);
    Ok(())
}

fn off_changes_nothing(node: &mut Node) -> Result<()> {
    assert_changes_nothing(node, "off")?;
    assert_omits(&node.shim_log(), DEVICE);
    Ok(())
}

fn assert_changes_nothing(node: &mut Node, mode: &str) -> Result<()> {
    let policy = fixtures::pool_and_reserved_cpu()?;
    node.set_policy(&format!("mode = \"{mode}\"\n{policy}"))?;
    let (direct, shim) = (node.direct(), node.shim());
    let all_cpus = direct.cpus(&direct.launch(&isolated_pod(), &with_device())?)?;

    let id = shim.launch(&isolated_pod(), &with_device())?;
    assert_lacks_device(&shim, &id)?;
    assert_eq!(shim.uid_range(&id)?, HOST_IDS);
    assert_eq!(shim.cpus(&id)?, all_cpus);
    assert_eq!(shim.plan_file(&id)?, None);

    // Nothing is refused or reworded either.
    let unknown_device = Container::new("app").cdi_device(UNKNOWN_DEVICE);
    shim.launch(&Pod::new("web"), &unknown_device)?;
    let error = failure(shim.run(&["pull", &format!("{CLOSED_REGISTRY}/app:1")]));
    assert_mentions(&error, &["connection refused"]);
    assert_omits(&error, "RegistryUnavailable");
    Ok(())
}
