//! With the wrapper, containerd 1.7 gives an isolated pod what 2.x gives it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, RANGE, SECRET};
use cri_shim_integration::host::{Crictl, Node};
use cri_shim_integration::image::{IDLE, Image};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;
use serde_json::json;

use super::{AGENTS, id, isolated_pod};
use crate::{CRIO, Suite, V1_7, V2, V2_1, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let v1_7 = V1_7.with_wrapper();
    suite.add(the_agents_mapped_volume_works, &[v1_7, V2, CRIO]);
    suite.add(
        the_runtimes_own_files_belong_to_the_pod,
        &[v1_7, V2_1.with_wrapper(), V2],
    );
    suite.add(status_lists_the_handlers_that_can_deliver, &[v1_7]);
    suite.add(an_old_oci_runtime_is_named, &[v1_7]);
    suite.add(status_is_otherwise_unchanged, &[V1_7, V2.with_wrapper()]);
}

fn the_agents_mapped_volume_works(node: &mut Node) -> Result<()> {
    let (pod, volume) = (
        Pod::new("web").user_namespace(AGENTS),
        fixtures::volume(node)?,
    );
    let app = |name| Container::new(name).user_namespace_with_volume(AGENTS, &volume);
    if node.setup().wrapper {
        assert_mentions(
            &failure(node.direct().launch(&pod, &app("app"))),
            &["idmap"],
        );
    }
    let sandbox = node.shim().run_pod(&pod)?;
    for mode in ["enforce", "off"] {
        node.set_policy(&format!("mode = '{mode}'"))?;
        let id = node.shim().launch_in(&sandbox, &app(mode))?;
        assert_eq!(node.shim().uid_range(&id)?, (AGENTS, RANGE));
        assert_eq!(node.shim().exec(&id, "cat /data/secret")?, SECRET);
    }
    Ok(())
}

fn the_runtimes_own_files_belong_to_the_pod(node: &mut Node) -> Result<()> {
    // The image has the directory of one of its volumes, and lacks the other's.
    node.replace_busybox(&Image::busybox()?.with_volumes(&["/root", "/cache"])?)?;
    node.set_policy(POOL_POLICY)?;

    let owners = "stat -c %u:%g /etc/hosts /etc/hostname /etc/resolv.conf /root /cache | sort -u";
    let app = Container::new("app").script(&format!("echo reopened > /dev/stdout; {IDLE}"));
    let (direct, shim) = (node.direct(), node.shim());
    if node.setup().runtime == V1_7.runtime {
        let pod = Pod::new("web").user_namespace(AGENTS);
        let id = direct.launch(&pod, &app.clone().user_namespace(AGENTS))?;
        assert_mentions(&direct.exec(&id, owners)?, &["65534"]);
        assert_mentions(&first_log(&direct, &id)?, &["Permission denied"]);
    }
    for user in [0, 1000] {
        let app = app.clone().security("run_as_user", id(user));
        let id = shim.launch(&isolated_pod(), &app)?;
        assert_eq!(
            shim.exec(&id, "grep -c ' /root \\| /cache ' /proc/mounts")?,
            "2"
        );
        assert_eq!(shim.exec(&id, owners)?, "0:0");
        assert_eq!(first_log(&shim, &id)?, "reopened");
        assert_eq!(shim.exec(&id, "echo again > /dev/stdout")?, "again");
    }
    Ok(())
}

/// The text of the first line, from either stream.
pub(super) fn first_log(crictl: &Crictl, id: &str) -> Result<String> {
    let path = crictl.status(id)?["logPath"].take();
    wait::until("a line of log", Duration::from_secs(30), || {
        let log = fs::read_to_string(path.as_str().unwrap_or_default())?;
        let text = log.lines().next().and_then(|line| line.split_once(" F "));
        Ok(text.with_context(|| format!("it is {log:?}"))?.1.to_owned())
    })
}

/// The handlers that Status lists with user namespaces.
fn advertised(crictl: &Crictl) -> Result<Vec<String>> {
    let info = crictl.json(&["info"])?;
    let handlers = info["runtimeHandlers"].as_array().into_iter().flatten();
    let able = handlers.filter(|handler| handler["features"]["user_namespaces"] == true);
    let name = |handler: &serde_json::Value| handler["name"].as_str().unwrap_or_default().into();
    Ok(able.map(name).collect())
}

/// Calls Status until the shim has logged `text`.
fn await_verdict(node: &Node, text: &str) -> Result<()> {
    wait::until(text, Duration::from_secs(30), || {
        node.shim().run(&["info"])?;
        ensure!(node.shim_log().contains(text));
        Ok(())
    })
}

fn status_lists_the_handlers_that_can_deliver(node: &mut Node) -> Result<()> {
    await_verdict(node, "advertising user namespaces")?;
    assert_eq!(advertised(&node.direct())?, [""; 0]);
    assert_eq!(advertised(&node.shim())?, ["", "runc"]);

    node.set_policy("mode = 'audit'")?;
    assert_eq!(node.shim().run(&["info"])?, node.direct().run(&["info"])?);
    Ok(())
}

fn status_is_otherwise_unchanged(node: &mut Node) -> Result<()> {
    let sign = if node.setup().wrapper {
        "detected the runtime"
    } else {
        "does not call cri-shim-oci"
    };
    await_verdict(node, sign)?;
    let status = |crictl: Crictl| -> Result<_> {
        let mut info = crictl.json(&["info"])?;
        // containerd lists them in any order.
        if let Some(handlers) = info["runtimeHandlers"].as_array_mut() {
            handlers.sort_by_key(|handler| handler["name"].to_string());
        }
        Ok(info)
    };
    assert_eq!(status(node.shim())?, status(node.direct())?);
    Ok(())
}

/// The real runc, but for its answer to `features`, which is that of runc 1.1.
fn an_old_oci_runtime_is_named(node: &mut Node) -> Result<()> {
    let old = node.path("bin/runc-1.1");
    let script =
        "#!/bin/sh\n[ \"$1\" = features ] && exec echo '{\"linux\": {}}'\nexec runc \"$@\"\n";
    fs::write(&old, script)?;
    fs::set_permissions(&old, fs::Permissions::from_mode(0o755))?;
    let settings = json!({"runtime": old, "run_dir": node.run_dir()});
    fs::write(
        node.wrapper_link().with_extension("json"),
        settings.to_string(),
    )?;
    node.set_policy(POOL_POLICY)?;

    await_verdict(node, "predates runc 1.2")?;
    let shim = node.shim();
    assert_eq!(advertised(&shim)?, [""; 0]);
    let sandbox = shim.run_pod(&isolated_pod())?;
    let app = Container::new("app").mount(&fixtures::volume(node)?, "/data");
    let refusal = failure(shim.create(&sandbox, &app));
    assert_mentions(&refusal, &["cri-shim: ", "/data", "runc-1.1", "runc 1.2"]);
    let id = shim.launch_in(&sandbox, &Container::new("no-volumes"))?;
    assert_eq!(shim.uid_range(&id)?.1, RANGE);
    Ok(())
}
