//! The findings that no test node can show: a strange runtime, and swap under cgroup v1.

use std::path::Path;
use std::sync::Arc;

use cri_shim_agent::runtime::Profile;
use cri_shim_agent::swap::SwapControl;
use cri_shim_daemon::config::{Config, Endpoint};
use cri_shim_proto::cri::VersionResponse;
use tokio::net::UnixListener;

use super::node::{Node, Runtime};
use super::{Examine, Status, endpoints, machine, runtime};
use crate::install::tree::Tree;

/// A node without files, whose runtime and shim are one server that implements no call.
async fn strange_node(root: &Path) -> Node {
    let socket = Endpoint::at(root.join("strange.sock"));
    let listener = UnixListener::bind(socket.path()).unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                let answer = tonic::Status::unimplemented("").into_http();
                respond.send_response(answer, true).unwrap();
            }
        }
    });
    let config = Config {
        listen: socket.clone(),
        runtime_endpoint: Some(socket),
        ..Config::default()
    };
    let tree = Tree::at(root);
    let inspector = move || Node {
        runtime: Runtime::ask(&tree, &config),
        machine: cri_shim_daemon::machine::Machine::detect(),
        connections: Ok(0),
        config_fault: None,
        kubelet_args: None,
        tree,
        config,
    };
    tokio::task::spawn_blocking(inspector).await.unwrap()
}

/// On another thread, since a check blocks while the server needs this one.
async fn faults(node: Node, examine: Examine) -> Vec<(Status, String)> {
    let findings = tokio::task::spawn_blocking(move || examine(&node));
    let faults = findings.await.unwrap().unwrap().faults.into_iter();
    faults.map(|fault| (fault.status, fault.detail)).collect()
}

#[tokio::test]
async fn an_unknown_runtime_is_a_warning() {
    let root = tempfile::tempdir().unwrap();
    let node = strange_node(root.path()).await;
    let detail = "this runtime is neither containerd nor CRI-O".into();
    assert_eq!(
        faults(node, runtime::answers).await,
        [(Status::Warn, detail)]
    );
}

#[tokio::test]
async fn a_shim_that_leads_to_another_runtime_is_a_failure() {
    let root = tempfile::tempdir().unwrap();
    let mut node = strange_node(root.path()).await;
    let version = VersionResponse {
        runtime_name: "containerd".into(),
        runtime_version: "2.2.7".into(),
    };
    let other = Profile::of_version(&version, node.config.runtime);
    let detail = format!("it leads to this runtime, not {}", other.name);
    node.runtime.as_mut().unwrap().profile = Arc::new(other);
    let found = faults(node, endpoints::shim_answers).await;
    assert_eq!(found, [(Status::Fail, detail)]);
}

#[tokio::test]
async fn swap_under_cgroup_v1_is_a_warning() {
    let warning = "2048 MiB of swap cannot be shared out under cgroup v1";
    for (swap, control, wanted) in [
        (
            2 << 30,
            SwapControl::V1,
            vec![(Status::Warn, warning.into())],
        ),
        (2 << 30, SwapControl::V2, vec![]),
        (0, SwapControl::V1, vec![]),
    ] {
        let root = tempfile::tempdir().unwrap();
        let mut node = strange_node(root.path()).await;
        (node.machine.swap, node.machine.swap_control) = (Some(swap), control);
        assert_eq!(faults(node, machine::swap).await, wanted);
    }
}
