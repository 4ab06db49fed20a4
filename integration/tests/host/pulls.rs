//! A failed pull names its cause, leaks no secret, and holds up no other call.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::{BUSYBOX, CLOSED_REGISTRY, Node, REGISTRY, UNTRUSTED_REGISTRY};
use cri_shim_integration::registry::{Fault, SIGNATURE};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, assert_omits, failure};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(each_fault_is_named, &[V1_6, V1_7, V2, CRIO]);
    suite.add(a_denial_says_what_was_sent, &[V1_7, V2, CRIO]);
    suite.add(a_stall_is_a_timeout, &[V1_7, V2]); // 1.6.20 waits for ever.
    suite.add(the_callers_timeout_is_not_the_pulls, &[V1_6]);
    suite.add(a_signed_url_loses_its_query, &[V1_6, V1_7]); // 2.x hides the values itself.
    suite.add(an_echoed_password_is_removed, &[V1_6, V2]);
    suite.add(back_off_keeps_the_cause, &[V2]);
    suite.add(images_may_come_from_another_socket, &[V1_7]);
    suite.add(a_stalled_pull_holds_up_nothing, &[V1_7]);
}

fn image_with(fault: Fault) -> String {
    format!("{REGISTRY}/{}:1", fault.repository())
}

/// The kubelet matches a reason only at the start of the text, and only under this code.
fn named(reason: &str) -> String {
    format!("code = Unknown desc = {reason}: ")
}

fn each_fault_is_named(node: &mut Node) -> Result<()> {
    let status = |code| image_with(Fault::Status(code));
    for (image, reason) in [
        (status(401), "Unauthorized"),
        (status(403), "Unauthorized"),
        (status(404), "ImageNotFound"),
        (status(429), "RateLimited"),
        (status(500), "RegistryUnavailable"),
        (status(503), "RegistryUnavailable"),
        (format!("{CLOSED_REGISTRY}/app:1"), "RegistryUnavailable"),
        (
            format!("{UNTRUSTED_REGISTRY}/app:1"),
            "TLSVerificationFailed",
        ),
        (image_with(Fault::WrongPlatform), "PlatformMismatch"),
        (image_with(Fault::CorruptLayer), "ImageCorrupt"),
        (image_with(Fault::SignedRedirect), "RegistryUnavailable"),
        (format!("{REGISTRY}/UPPER:1"), "InvalidImageName"),
    ] {
        let direct = failure(node.direct().run(&["pull", &image]));
        if node.setup() != CRIO {
            assert_omits(&direct, &named(reason));
        }
        let error = failure(node.shim().run(&["pull", &image]));
        assert_mentions(&error, &[&named(reason)]);
        assert_omits(&error, SIGNATURE);
    }
    Ok(())
}

fn a_denial_says_what_was_sent(node: &mut Node) -> Result<()> {
    // Its claims are {"exp":1000000000}.
    let (image, claims) = (image_with(Fault::EchoedLogin), "eyJleHAiOjEwMDAwMDAwMDB9");
    let error = failure(node.shim().run(&["pull", &image]));
    assert_mentions(
        &error,
        &[&(named("Unauthorized") + "no credentials were sent for the registry 127.0.0.1:5000")],
    );

    let rejected =
        named("Unauthorized") + "credentials were rejected by the registry 127.0.0.1:5000";
    let error = failure(node.shim().run(&["pull", "--creds=me:hunter2", &image]));
    assert_mentions(&error, &[&format!("{rejected}; ")]);
    let error = failure(node.shim().run(&[
        "pull",
        &format!("--creds=me:e30.{claims}.c2ln"),
        &format!("{image}2"),
    ]));
    assert_mentions(&error, &[&rejected, "expired at 2001-09-09T01:46:40Z"]);
    for secret in [claims, "hunter2"] {
        assert_omits(&(node.shim_log() + &error), secret);
    }
    Ok(())
}

fn a_stall_is_a_timeout(node: &mut Node) -> Result<()> {
    let setting = r#"image_pull_progress_timeout = "2s""#;
    fs::write(node.path("runtime/cri.toml"), setting)?;
    node.start_runtime()?;
    node.await_ready(&node.shim())?;

    let pull = ["pull", &image_with(Fault::Stall)];
    assert_omits(&failure(node.direct().run(&pull)), "PullTimeout");
    let error = failure(node.shim().run(&pull));
    assert_mentions(&error, &[&named("PullTimeout"), "context canceled"]);
    node.await_log("PullTimeout", 1)
}

fn the_callers_timeout_is_not_the_pulls(node: &mut Node) -> Result<()> {
    let pull = ["pull", "--pull-timeout=1s", &image_with(Fault::Stall)];
    assert_mentions(&failure(node.shim().run(&pull)), &["DeadlineExceeded"]);
    assert_omits(&node.shim_log(), "PullTimeout");
    Ok(())
}

fn a_signed_url_loses_its_query(node: &mut Node) -> Result<()> {
    let pull = ["pull", &image_with(Fault::SignedRedirect)];
    assert_mentions(&failure(node.direct().run(&pull)), &[SIGNATURE]);

    let error = failure(node.shim().run(&pull));
    assert_mentions(&error, &[&format!("{REGISTRY}/storage/layer")]);
    assert_omits(&error, SIGNATURE);
    node.await_log("/storage/layer", 1)?;
    assert_omits(&node.shim_log(), SIGNATURE);
    Ok(())
}

fn an_echoed_password_is_removed(node: &mut Node) -> Result<()> {
    let (login, encoded) = ("me:hunter2", "bWU6aHVudGVyMg");
    let pull = ["pull", "--creds", login, &image_with(Fault::EchoedLogin)];
    assert_mentions(&failure(node.direct().run(&pull)), &[encoded]);

    let error = failure(node.shim().run(&pull));
    assert_mentions(&error, &[&named("Unauthorized")]);
    assert_omits(&error, encoded);
    node.await_log("No entry for", 1)?;
    assert_omits(&node.shim_log(), encoded);
    Ok(())
}

fn back_off_keeps_the_cause(node: &mut Node) -> Result<()> {
    node.set_policy("[pulls]\nbackoff = true")?;
    let pull = ["pull", &image_with(Fault::Status(429))];
    assert_omits(&failure(node.shim().run(&pull)), "Back-off");
    // On a slow machine the first delay may pass unused; each later one is twice as long.
    wait::until("a withheld pull", Duration::from_secs(120), || {
        let error = failure(node.shim().run(&pull));
        ensure!(error.contains("desc = Back-off pulling image "), "{error}");
        assert_mentions(&error, &[": RateLimited: ", "429 Too Many Requests"]);
        Ok(())
    })?;
    node.shim().run(&["pull", BUSYBOX]).map(drop)
}

fn images_may_come_from_another_socket(node: &mut Node) -> Result<()> {
    let other = Node::start(V2)?;
    node.set_policy(&format!("image_endpoint = {:?}", other.runtime_socket()))?;
    let image = format!("{REGISTRY}/busybox:elsewhere");
    node.shim().run(&["pull", &image])?;

    assert_mentions(&node.shim().run(&["images"])?, &["elsewhere"]);
    assert_mentions(&other.direct().run(&["images"])?, &["elsewhere"]);
    assert_omits(&node.direct().run(&["images"])?, "elsewhere");
    assert_eq!(
        node.shim().run(&["version"])?,
        node.direct().run(&["version"])?
    );
    Ok(())
}

fn a_stalled_pull_holds_up_nothing(node: &mut Node) -> Result<()> {
    let shim = node.shim();
    let stalled = shim.spawn(&["pull", &image_with(Fault::Stall)])?;
    let downloading = || {
        ensure!(node.ctr(&["content", "active"])?.contains("layer-sha256"));
        Ok(())
    };
    wait::until("the download", Duration::from_secs(30), downloading)?;

    shim.run(&["pull", BUSYBOX])?;
    shim.launch(&Pod::new("web"), &Container::new("app"))?;
    assert_eq!(stalled.output(), "", "the pull has ended");
    Ok(())
}
