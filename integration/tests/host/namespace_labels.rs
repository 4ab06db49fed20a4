//! A namespace's label and a pod's condition, with a real API server. The test is the kubelet.

use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::fixtures::{POOL_POLICY, RANGE};
use cri_shim_integration::host::{Node, api_server};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::userns::HOST_IDS;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(
        a_label_isolates_and_the_condition_proves_it,
        &[V1_7.with_wrapper(), V2, CRIO],
    );
}

fn make_namespace(node: &Node, name: &str, labels: &Value) -> Result<()> {
    let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
    api_server::send(node, "create", "/api/v1/namespaces", &object).map(drop)
}

/// Makes the pod's object, and returns what a kubelet would send for it.
fn make_pod(node: &Node, namespace: &str, name: &str) -> Result<Pod> {
    let spec = json!({"nodeName": "node", "containers": [{"name": "app", "image": "app"}]});
    let object =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    let path = format!("/api/v1/namespaces/{namespace}/pods");
    let made = api_server::send(node, "create", &path, &object)?;
    let uid = made["metadata"]["uid"].as_str().unwrap_or_default();
    Ok(Pod::new(name).namespace(namespace).uid(uid))
}

/// Waits until the pod's condition has this reason, or until it has none. Returns the condition.
fn await_condition(
    node: &Node,
    namespace: &str,
    name: &str,
    reason: Option<&str>,
) -> Result<Value> {
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    wait::until("the condition", Duration::from_secs(180), || {
        let pod: Value = api_server::kubectl(node, &["get", "--raw", &path])?.parse()?;
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let ours = conditions.find(|condition| condition["type"] == "cri-shim/Isolated");
        let ours = ours.cloned().unwrap_or_default();
        ensure!(ours["reason"].as_str() == reason, "it is {ours}");
        Ok(ours)
    })
}

fn a_label_isolates_and_the_condition_proves_it(node: &mut Node) -> Result<()> {
    let control_plane = api_server::start(node)?;
    let kubeconfig = node.path("kubeconfig");
    node.set_policy(&format!(
        "{POOL_POLICY}\nmode = 'audit'\nnamespace_labels = true\n\
         [pods]\nkubeconfig = {kubeconfig:?}\nnode_name = 'node'\nconditions = true"
    ))?;
    let shim = node.shim();
    let app = Container::new("app");
    make_namespace(node, "plain", &json!({}))?;
    let plain = shim.run_pod(&make_pod(node, "plain", "web")?)?;
    assert_eq!(shim.uid_range(&shim.launch_in(&plain, &app)?)?, HOST_IDS);

    make_namespace(node, "shop", &json!({"cri-shim/userns": "enforce"}))?;
    let shop = shim.run_pod(&make_pod(node, "shop", "web")?)?;
    let (first, count) = shim.uid_range(&shim.launch_in(&shop, &app)?)?;
    assert_eq!(count, RANGE);
    let condition = await_condition(node, "shop", "web", Some("Verified"))?;
    assert_eq!(condition["status"], "True");
    assert_eq!(
        condition["message"],
        format!("host uids {first}:{count} and gids {first}:{count}")
    );
    await_condition(node, "plain", "web", None)?;

    // A pod that has gone round the shim is shown as it is, whatever its namespace's label.
    node.direct()
        .launch(&make_pod(node, "shop", "direct")?, &app)?;
    for (label, reason) in [
        ("cri-shim/userns=audit", Some("Audited")),
        ("cri-shim/userns=enforce", Some("PredatesPolicy")),
        ("cri-shim/userns-", None),
    ] {
        api_server::kubectl(node, &["label", "--overwrite", "namespace/plain", label])?;
        await_condition(node, "plain", "web", reason)?;
    }
    let direct = await_condition(node, "shop", "direct", Some("PredatesPolicy"))?;
    assert_eq!(direct["status"], "False");

    drop(control_plane);
    node.start_shim()?;
    let on_the_node = Container::new("writer").mount("/etc".as_ref(), "/node");
    assert_mentions(
        &failure(shim.create(&shop, &on_the_node)),
        &["would let it write to the node's /etc"],
    );
    let latecomer = shim.launch(&Pod::new("late").namespace("shop"), &app)?;
    assert_eq!(shim.uid_range(&latecomer)?.1, RANGE);
    let unknown = failure(shim.run_pod(&Pod::new("new").namespace("unknown")));
    assert_mentions(&unknown, &["the API server cannot be asked"]);
    shim.run(&["stopp", &plain.id])?;
    let again = shim.run_pod_again(&plain, |_| ())?;
    assert_eq!(
        shim.uid_range(&shim.launch_in(&again, &Container::new("again"))?)?,
        HOST_IDS
    );
    Ok(())
}
