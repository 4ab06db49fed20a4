//! The operator's policy has no way around it, and audit mode shows whom it would refuse.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use cri_shim_integration::doctor::Diagnosis;
use cri_shim_integration::host::fixtures::{self, DEVICE, POOL_POLICY, RANGE};
use cri_shim_integration::host::{Node, UNKNOWN_HANDLER};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::workspace;
use serde_json::json;

use super::{AGENTS, HOST_IDS, id};
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

/// `NamespaceMode` and `MountPropagation` values.
const NODE: u8 = 2;
const BIDIRECTIONAL: u8 = 2;

pub(super) fn register(suite: &mut Suite) {
    suite.add(the_policy_goes_by_namespace_alone, &[V2, CRIO]);
    suite.add(what_cannot_be_isolated_is_refused_or_audited, &[V2, CRIO]);
    suite.add(
        the_nodes_network_is_refused_unless_the_operator_allows_it,
        &[V1_7.with_wrapper(), V2, CRIO],
    );
    suite.add(pods_from_before_the_policy_are_named, &[V2, CRIO]);
}

pub(super) fn set_policy(node: &mut Node, mode: &str) -> Result<()> {
    node.set_policy(&format!(
        "{POOL_POLICY}\nmode = '{mode}'\n\
         auto_namespaces = ['tenant-*']\nexempt_namespaces = ['tenant-ops']"
    ))
}

pub(super) fn tenants(name: &str) -> Pod {
    Pod::new(name).namespace("tenant-a")
}

fn the_policy_goes_by_namespace_alone(node: &mut Node) -> Result<()> {
    set_policy(node, "enforce")?;
    let host_users = json!({"pid": 1, "userns_options": {"mode": NODE}});
    let app = Container::new("app").security("namespace_options", host_users.clone());
    let exempt = Pod::new("web").namespace("tenant-ops");
    for (pod, count) in [
        (tenants("web"), RANGE),
        (exempt.clone(), HOST_IDS.1),
        (exempt.annotation("cri-shim/userns", "auto"), RANGE),
    ] {
        let pod = pod.security("namespace_options", host_users.clone());
        let id = node.shim().launch(&pod, &app)?;
        assert_eq!(node.shim().uid_range(&id)?.1, count);
    }
    Ok(())
}

fn what_cannot_be_isolated_is_refused_or_audited(node: &mut Node) -> Result<()> {
    let sharing = |kind: &str| tenants(kind).security("namespace_options", json!({kind: NODE}));
    let pods = [
        (sharing("pid"), "the node's PID namespace"),
        (sharing("ipc"), "the node's IPC namespace"),
        (tenants("b").handler(UNKNOWN_HANDLER), "is not runc or crun"),
        (
            tenants("c").annotation("cri-shim/userns", "host"),
            "its only value is",
        ),
        (
            tenants("d").security("run_as_user", id(65_536)),
            "runAsUser 65536 is outside",
        ),
    ];
    let volume = fixtures::volume(node)?;
    let shared = Container::new("a").mount(&volume, "/data");
    fs::set_permissions(node.path("accel/accel0"), Permissions::from_mode(0o660))?;
    let containers = [
        (
            Container::new("d").security("privileged", true),
            "it is privileged",
        ),
        (Container::new("e").mount(&volume, "/data"), "host_paths"),
        (Container::new("f").cdi_device(DEVICE), "cannot open"),
        (
            shared.mount_option("propagation", BIDIRECTIONAL),
            "/data is bidirectional",
        ),
        (
            Container::new("b").security("run_as_user", id(70_000)),
            "runAsUser 70000 is outside",
        ),
        (
            Container::new("c").security("supplemental_groups", [5, 80_000]),
            "group 80000 is outside",
        ),
    ];

    for mode in ["audit", "enforce"] {
        set_policy(node, mode)?;
        let shim = node.shim();
        let check = |outcome: Result<()>, reason| {
            if mode == "enforce" {
                assert_mentions(&failure(outcome), &["cri-shim: ", reason]);
                return;
            }
            let log = node.shim_log();
            let line = log
                .lines()
                .rfind(|line| line.contains("audit: would refuse"));
            assert_mentions(line.unwrap_or_default(), &["tenant-a/", reason]);
            // The runtime may have objections of its own.
            assert_omits(&format!("{outcome:?}"), "cri-shim: ");
        };
        for (pod, reason) in &pods {
            check(shim.run_pod(pod).map(drop), reason);
        }
        let sandbox = shim.run_pod(&tenants("web"))?;
        for (container, reason) in &containers {
            check(shim.create(&sandbox, container).map(drop), reason);
        }
    }
    Ok(())
}

fn the_nodes_network_is_refused_unless_the_operator_allows_it(node: &mut Node) -> Result<()> {
    set_policy(node, "enforce")?;
    let options = json!({"pid": 1, "network": NODE});
    let sharing = |pod: Pod| {
        pod.security("namespace_options", options.clone())
            .name("web")
    };
    let app = |name| Container::new(name).security("namespace_options", options.clone());
    let (pod, connect) = (sharing(tenants("")), "nc 127.0.0.1 5000 -e true");
    let shim = node.shim();
    shim.exec(&shim.launch(&sharing(Pod::new("")), &app("app"))?, connect)?;
    for pod in [pod.clone(), pod.clone().user_namespace(AGENTS)] {
        let refusal = failure(shim.run_pod(&pod));
        assert_mentions(&refusal, &["cri-shim: ", "the node's network namespace"]);
    }
    if node.setup() != V2 {
        return Ok(());
    }

    node.set_policy(&format!(
        "[runtime]\nuser_namespaces_host_network = true\n{POOL_POLICY}\nauto_namespaces = ['tenant-*']"
    ))?;
    let sandbox = node.shim().run_pod(&pod)?;
    // A pod that runs keeps its network, and is named as one that could not be made again.
    set_policy(node, "enforce")?;
    let id = node.shim().launch_in(&sandbox, &app("app"))?;
    assert_eq!(node.shim().uid_range(&id)?.1, RANGE);
    node.shim().exec(&id, connect)?;
    let status = report(node, &["status"])?;
    assert_mentions(&status["containers"].to_string(), &["ports below 1024"]);
    let refused = status["pods_that_would_be_refused"].to_string();
    assert_mentions(&refused, &["tenant-a/web", "network namespace"]);
    Ok(())
}

fn pods_from_before_the_policy_are_named(node: &mut Node) -> Result<()> {
    set_policy(node, "audit")?;
    let (shim, app) = (node.shim(), Container::new("app"));
    shim.launch(&tenants("plain"), &app)?;
    shim.launch(
        &tenants("mounts"),
        &app.clone().mount(&fixtures::volume(node)?, "/data"),
    )?;
    shim.launch(
        &tenants("high"),
        &app.clone().security("run_as_user", id(70_000)),
    )?;
    set_policy(node, "enforce")?;
    node.shim().launch(&tenants("new"), &app)?;

    let status = report(node, &["status"])?;
    let recreate = json!([{"pod": "tenant-a/plain", "reason": "it runs without the user namespace that policy demands"}]);
    assert_eq!(status["pods_to_recreate"], recreate);
    let refused = status["pods_that_would_be_refused"].to_string();
    assert_mentions(
        &refused,
        &["tenant-a/mounts", "host_paths", "tenant-a/high", "70000"],
    );
    assert_omits(&refused, "tenant-a/new");

    let program = workspace::product("cri-shim")?.display().to_string();
    let doctor = node.run(
        "sh".as_ref(),
        &["-c", Diagnosis::SCRIPT, &program, "--config=shim.toml"],
    )?;
    Diagnosis::parse(&doctor)?.expect("isolation", "fail", "3 pods")
}
