//! Without a kubelet, the shim hosts a DRA driver that is built on Kubernetes' own library.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::api_server::{self, DRIVER, allocate};
use cri_shim_integration::host::{Node, Service};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::plugins::gpus;
use crate::{Suite, V1_7, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(claims_live_as_long_as_their_pods, &[V1_7]);
}

/// One test of several parts, since an API server is slow to start.
fn claims_live_as_long_as_their_pods(node: &mut Node) -> Result<()> {
    let control_plane = api_server::start(node)?;
    fs::create_dir(node.path("driver"))?;
    node.set_policy(&format!(
        "[hosting]\ndra_registry_dir = {:?}",
        node.path("registry")
    ))?;

    let claim = allocate(node, "shared", &[("big", "gpu0"), ("small", "gpu1")])?;
    let refusal = failure(node.shim().launch(&Pod::new("web"), &app(&claim)));
    assert_mentions(&refusal, &["claim default/shared: no DRA driver", DRIVER]);
    for api in ["v1beta1", "v1"] {
        a_shared_claim_goes_with_its_last_pod(node, &node.start_dra_driver(api)?, &claim)?;
    }
    let driver = node.start_dra_driver("v1")?;
    a_failed_prepare_is_undone(node, &driver, &claim)?;

    let pod = node.shim().run_pod(&Pod::new("web"))?;
    node.shim().launch_in(&pod, &app(&claim))?;
    drop((control_plane, driver));
    unprepare_needs_only_the_record(node, &pod.id)
}

fn app(claims: &str) -> Container {
    Container::new("app").annotation("cri-shim/claims", claims)
}

fn await_output(driver: &Service, ending: &str) -> Result<()> {
    wait::until(ending, Duration::from_secs(90), || {
        let output = driver.output();
        ensure!(output.ends_with(ending), "the driver printed {output:?}");
        Ok(())
    })
}

fn a_shared_claim_goes_with_its_last_pod(node: &Node, driver: &Service, claim: &str) -> Result<()> {
    let (direct, shim) = (node.direct(), node.shim());
    assert_eq!(
        gpus(&direct, &direct.launch(&Pod::new("web"), &app(claim))?)?,
        ""
    );
    // A pod's own annotation is no container's use.
    let first = shim.run_pod(&Pod::new("first").annotation("cri-shim/claims", claim))?;
    shim.launch_in(&first, &Container::new("idle"))?;
    assert_eq!(driver.output(), "");

    let second = shim.run_pod(&Pod::new("second"))?;
    assert_eq!(
        gpus(&shim, &shim.launch_in(&first, &app(claim))?)?,
        "gpu0 gpu1"
    );
    let refusal = failure(shim.create(&second, &app(&format!("{claim}/huge"))));
    assert_mentions(&refusal, &["request huge", "big", "small"]);
    let id = shim.launch_in(&second, &app(&format!("{claim}/small")))?;
    assert_eq!(gpus(&shim, &id)?, "gpu1");

    shim.run(&["rmp", "--force", &first.id])?;
    wait::until(
        "the first pod to leave the record",
        Duration::from_secs(90),
        || {
            ensure!(!records(node)?.contains(&first.id));
            Ok(())
        },
    )?;
    assert_mentions(&records(node)?, &[&second.id]);
    assert_eq!(driver.output(), "prepare shared\n");
    shim.run(&["stopp", &second.id])?;
    await_output(driver, "prepare shared\nunprepare shared\n")?;
    await_no_record(node)
}

fn a_failed_prepare_is_undone(node: &Node, driver: &Service, claim: &str) -> Result<()> {
    fs::write(node.path("driver/fail"), "")?;
    let refusal = failure(node.shim().launch(&Pod::new("web"), &app(claim)));
    assert_mentions(&refusal, &["refused NodePrepareResources: the firmware"]);
    fs::remove_file(node.path("driver/fail"))?;
    await_output(driver, "\nunprepare shared\n")?;
    await_no_record(node)
}

/// The API server and the driver are gone, and the shim is killed too.
fn unprepare_needs_only_the_record(node: &mut Node, pod: &str) -> Result<()> {
    node.shim().run(&["rmp", "--force", pod])?;
    node.await_log("refused a connection", 1)?;
    node.kill_shim();
    node.start_shim()?;

    fs::write(node.path("driver/fail"), "")?;
    let driver = node.start_dra_driver("v1")?;
    await_output(&driver, "cannot unprepare shared\n")?;
    fs::remove_file(node.path("driver/fail"))?;
    await_output(&driver, "\nunprepare shared\n")?;
    await_no_record(node)
}

fn records(node: &Node) -> Result<String> {
    let files = fs::read_dir(node.state_dir().join("claims"))?;
    files
        .map(|file| Ok(fs::read_to_string(file?.path())?))
        .collect()
}

fn await_no_record(node: &Node) -> Result<()> {
    wait::until("the claim's record to go", Duration::from_secs(30), || {
        ensure!(records(node)?.is_empty());
        Ok(())
    })
}
