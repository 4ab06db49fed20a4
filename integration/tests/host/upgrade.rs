//! Upgrades from earlier releases to this one, under running pods.

mod layer;

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::api_server::{self, allocate};
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, POOL_START, RANGE};
use cri_shim_integration::host::{CLOSED_REGISTRY, Node};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::old_releases::OldRelease;
use cri_shim_integration::{wait, workspace};

use crate::exclusive_cpus::guaranteed;
use crate::plugins::{app, gpus};
use crate::{Suite, V1_7, V2, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    let setups = [V1_7.with_wrapper(), V2];
    suite.add(pods_of_8f02676_keep_what_they_have, &setups);
    suite.add(pods_of_a92e97a_keep_what_they_have, &setups);
    suite.add(layer::one_of_a92e97a_serves_on_and_is_named, &setups);
    suite.add(
        an_old_wrapper_starts_no_privileged_container,
        &[V2.with_wrapper()],
    );
    suite.add(the_old_installs_are_undone, &[V2]);
}

fn an_old_wrapper_starts_no_privileged_container(node: &mut Node) -> Result<()> {
    node.set_policy(&format!(
        "{POOL_POLICY}\nprivileged_namespaces = ['default']"
    ))?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&Pod::new("job"))?;
    let app = |name| Container::new(name).security("privileged", true);
    shim.launch_in(&sandbox, &app("current"))?;
    for release in OldRelease::ALL {
        fs::remove_file(node.wrapper_link())?;
        symlink(release.bin_dir()?.join("cri-shim-oci"), node.wrapper_link())?;
        let refusal = failure(shim.launch_in(&sandbox, &app(release.commit())));
        assert_mentions(&refusal, &["cri-shim: ", "plans/"]);
    }
    Ok(())
}

fn pods_of_8f02676_keep_what_they_have(node: &mut Node) -> Result<()> {
    running_pods_keep_what_they_have(node, OldRelease::Format1)
}

fn pods_of_a92e97a_keep_what_they_have(node: &mut Node) -> Result<()> {
    running_pods_keep_what_they_have(node, OldRelease::Format2)
}

fn running_pods_keep_what_they_have(node: &mut Node, old: OldRelease) -> Result<()> {
    let _control_plane = api_server::start(node)?;
    node.install_release(Some(&old.bin_dir()?))?;
    for dir in ["gpu", "driver"] {
        fs::create_dir(node.path(dir))?;
    }
    let online = fixtures::online_cpus()?;
    let reserved = Vec::from_iter(online.iter().skip(2).map(u32::to_string)).join(",");
    let [plugins, registry] = ["plugins", "registry"].map(|dir| node.path(dir));
    node.set_policy(&format!(
        "{POOL_POLICY}\n[cpu]\npolicy = 'static'\nreserved = '{reserved}'\n\
         [hosting]\ndevice_plugin_dir = {plugins:?}\ndra_registry_dir = {registry:?}"
    ))?;
    let _plugin = node.start_device_plugin()?;
    let driver = node.start_dra_driver("v1")?;
    let claim = allocate(node, "kept", &[("only", "gpu0")])?;

    let isolated = || Pod::new("db").annotation("cri-shim/userns", "auto");
    let pods = [
        isolated(),
        guaranteed(node, "owner"),
        Pod::new("gpus"),
        Pod::new("claimant"),
    ];
    let containers = [
        Container::new("app").mount(&fixtures::volume(node)?, "/data"),
        Container::new("app").whole_cpus(1),
        app(3),
        Container::new("app").annotation("cri-shim/claims", &claim),
    ];
    let pods = pods
        .iter()
        .map(|pod| node.shim().run_pod(pod))
        .collect::<Result<Vec<_>>>()?;
    let launch = |node: &Node| -> Result<Vec<String>> {
        pods.iter()
            .zip(&containers)
            .map(|(pod, container)| node.shim().launch_in(pod, container))
            .collect()
    };
    let look = |node: &Node, ids: &[String]| -> Result<[String; 6]> {
        let crictl = node.shim();
        Ok([
            format!("{:?}", crictl.uid_range(&ids[0])?),
            crictl.exec(&ids[0], "cat /data/secret")?,
            crictl.cpus(&ids[0])?,
            crictl.cpus(&ids[1])?,
            gpus(&crictl, &ids[2])?,
            gpus(&crictl, &ids[3])?,
        ])
    };
    let ids = launch(node)?;
    let before = look(node, &ids)?;
    assert_eq!(before[0], format!("{:?}", (POOL_START, RANGE)));
    assert_ne!(before[2], before[3]);
    failure(
        node.shim()
            .run(&["pull", &format!("{CLOSED_REGISTRY}/app:1")]),
    );

    node.install_release(None)?;
    assert_eq!(look(node, &ids)?, before, "after the upgrade");
    let crictl = node.shim();
    let newcomer = crictl.launch(&isolated(), &Container::new("app"))?;
    assert_eq!(crictl.uid_range(&newcomer)?.0, POOL_START + RANGE);
    assert_mentions(
        &failure(crictl.launch(&guaranteed(node, "second"), &containers[1])),
        &["0 are free"],
    );
    assert_mentions(
        &failure(crictl.launch(&Pod::new("more"), &app(2))),
        &["1 of 4"],
    );

    for id in &ids {
        crictl.run(&["rm", "--force", id])?;
    }
    assert_eq!(look(node, &launch(node)?)?, before, "after their restarts");
    assert_eq!(driver.output(), "prepare kept\n");

    crictl.run(&["rmp", "--force", "--all"])?;
    wait::until(
        "the claim to be unprepared",
        Duration::from_secs(60),
        || {
            ensure!(
                driver.output() == "prepare kept\nunprepare kept\n",
                "{}",
                driver.output()
            );
            Ok(())
        },
    )?;
    crictl
        .launch(&guaranteed(node, "next"), &app(4).whole_cpus(1))
        .map(drop)
}

fn the_old_installs_are_undone(node: &mut Node) -> Result<()> {
    for old in OldRelease::ALL {
        undo_install(node, old).context(old.commit())?;
    }
    Ok(())
}

fn undo_install(node: &Node, old: OldRelease) -> Result<()> {
    let root = node.path(old.commit());
    let files = [
        ("etc/containerd/config.toml", "version = 2 # ours\n"),
        (
            "etc/crictl.yaml",
            "runtime-endpoint: unix:///run/containerd/containerd.sock\n",
        ),
        (
            "etc/systemd/system/kubelet.service",
            "[Service]\nExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml\n",
        ),
        (
            "var/lib/kubelet/config.yaml",
            "containerRuntimeEndpoint: unix:///run/containerd/containerd.sock\n",
        ),
    ]
    .map(|(path, text)| (root.join(path), text));
    for (path, text) in &files {
        fs::create_dir_all(path.parent().context("no parent")?)?;
        fs::write(path, text)?;
    }
    let flag = format!("--root={}", root.display());
    node.run(&old.bin_dir()?.join("cri-shim"), &["install", &flag])?;

    assert_mentions(&fs::read_to_string(&files[0].0)?, &["cri-shim"]);
    assert_mentions(&fs::read_to_string(&files[3].0)?, &["cri-shim"]);
    node.run(&workspace::product("cri-shim")?, &["uninstall", &flag])?;
    for (path, text) in files {
        assert_eq!(fs::read_to_string(path)?, text);
    }
    Ok(())
}
