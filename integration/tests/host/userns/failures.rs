//! What fails in an isolated pod says that the pod is isolated, and what runs says what it loses.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use cri_shim_integration::host::Node;
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use super::stateful::{pod, set_policy};
use crate::cdi_edits::asking_for;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

pub(super) fn register(suite: &mut Suite) {
    let wrapped = [V1_7, V2, CRIO].map(|setup| setup.with_wrapper());
    suite.add(a_hook_that_only_root_may_run_is_blamed, &wrapped);
    suite.add(a_limit_that_the_node_cannot_raise_is_blamed, &wrapped);
    suite.add(other_failures_say_that_the_pod_is_isolated, &wrapped);
    suite.add(a_loss_gets_an_event, &wrapped);
}

/// After `desc = ` crictl prints the error from its first word.
const CONTAINER_FAILED: &str =
    "desc = cri-shim: container app did not start, and the pod is isolated in a user namespace";

fn outside() -> Pod {
    Pod::new("db")
}

fn a_hook_that_only_root_may_run_is_blamed(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let hook = node.path("hook");
    fs::write(&hook, "#!/bin/sh\n")?;
    fs::set_permissions(&hook, Permissions::from_mode(0o700))?;
    let edits = json!({"hooks": [{"hookName": "createContainer", "path": hook}]});
    let app = asking_for(node, "0.5.0", edits)?;
    node.shim().launch(&outside(), &app)?;
    let error = failure(node.shim().launch(&pod(), &app));
    assert_mentions(
        &error,
        &[
            CONTAINER_FAILED,
            "likely cause: a hook",
            "permission denied",
        ],
    );
    Ok(())
}

fn a_limit_that_the_node_cannot_raise_is_blamed(node: &mut Node) -> Result<()> {
    let limited = node.path("limited/runc");
    fs::create_dir(node.path("limited"))?;
    let script = format!(
        "#!/bin/sh\nulimit -l 64\nexec setpriv --bounding-set -sys_resource {:?} \"$@\"\n",
        node.oci_runtime()
    );
    fs::write(&limited, script)?;
    fs::set_permissions(&limited, Permissions::from_mode(0o755))?;
    let settings = json!({"runtime": limited, "run_dir": node.run_dir()});
    fs::write(
        node.wrapper_link().with_extension("json"),
        settings.to_string(),
    )?;
    set_policy(node, "")?;

    let adding = json!({"add_capabilities": ["IPC_LOCK"]});
    let app = Container::new("app").security("capabilities", adding);
    node.shim().launch(&outside(), &app)?;
    let error = failure(node.shim().launch(&pod(), &app));
    assert_mentions(
        &error,
        &[CONTAINER_FAILED, "likely cause: the limits", "IPC_LOCK"],
    );
    Ok(())
}

fn other_failures_say_that_the_pod_is_isolated(node: &mut Node) -> Result<()> {
    set_policy(node, "")?;
    let shim = node.shim();
    let app = Container::new("app").security("run_as_username", "absent");
    assert_omits(&failure(shim.launch(&outside(), &app)), "cri-shim: ");
    let error = failure(shim.launch(&pod(), &app));
    assert_mentions(&error, &[CONTAINER_FAILED, "probably not the cause"]);

    let unknown = |pod: Pod| pod.sysctl("net.absent", "1");
    assert_omits(&failure(shim.run_pod(&unknown(outside()))), "cri-shim: ");
    let error = failure(shim.run_pod(&unknown(pod())));
    assert_mentions(
        &error,
        &["desc = cri-shim: the sandbox did not start", "is isolated"],
    );
    Ok(())
}

/// The body of a POST, as the API server would get it. Other requests are hung up on.
fn posted(mut stream: TcpStream) -> Result<Value> {
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut reader = BufReader::new(&stream);
    let head = reader.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.context("it has no body")?.parse()?];
    reader.read_exact(&mut body)?;
    stream.write_all(b"HTTP/1.1 201 Created\r\ncontent-length: 0\r\n\r\n")?;
    Ok(serde_json::from_slice(&body)?)
}

fn a_loss_gets_an_event(node: &mut Node) -> Result<()> {
    let server = node.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    server.set_nonblocking(true)?;
    let cluster = json!({"server": format!("http://{}", server.local_addr()?)});
    let kubeconfig = json!({
        "clusters": [{"name": "node", "cluster": cluster}],
        "contexts": [{"name": "node", "context": {"cluster": "node"}}],
        "current-context": "node",
    });
    let file = node.path("kubeconfig");
    fs::write(&file, kubeconfig.to_string())?;
    set_policy(node, &format!("[pods]\nkubeconfig = {file:?}"))?;

    // Events come in order, so one for either of the first two would come first.
    let adding = json!({"add_capabilities": ["SYS_TIME"]});
    let clock = Container::new("clock").security("capabilities", adding);
    node.shim().launch(&outside(), &clock)?;
    let sandbox = node.shim().run_pod(&pod())?;
    node.shim().launch_in(&sandbox, &Container::new("plain"))?;
    node.shim().launch_in(&sandbox, &clock)?;

    let event = wait::until("an Event", Duration::from_secs(30), || {
        posted(server.accept()?.0)
    })?;
    assert_eq!(event["reason"], "LostToIsolation");
    assert_eq!(event["involvedObject"]["namespace"], "tenant");
    assert_eq!(
        event["message"],
        "container clock is isolated in a user namespace, where it loses SYS_TIME: setting the clock"
    );
    Ok(())
}
