//! A pod under the policy is root on its own volumes, and on nothing else.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, SECRET};
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::spec::Container;
use nix::mount::{MsFlags, mount};
use serde_json::Value;

use super::refusals::tenants;
use super::{AGENTS, isolated_pod};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    suite.add(the_real_source_decides, &[V1_7.with_wrapper(), V2, CRIO]);
    suite.add(a_final_slash_hides_no_link, &[V2]);
    suite.add(pods_outside_the_policy_are_as_they_were, &[V2]);
}

/// The provisioner's directory is a link to another disk.
fn set_policy(node: &mut Node) -> Result<()> {
    fs::create_dir(node.path("disk"))?;
    symlink("disk", node.path("provisioner"))?;
    let glob = node.path("provisioner/*");
    node.set_policy(&format!(
        "{POOL_POLICY}\nauto_namespaces = ['tenant-*']\nhost_paths = [{glob:?}]"
    ))
}

/// A [`fixtures::volume`] at this place.
fn volume_at(node: &Node, path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(path.parent().context("no parent")?)?;
    fs::rename(fixtures::volume(node)?, &path)?;
    Ok(path)
}

pub(super) fn bind(node: &Node, source: &Path, target: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&target)?;
    let none = None::<&str>;
    node.enter(|| Ok(mount(Some(source), &target, none, MsFlags::MS_BIND, none)?))?;
    Ok(target)
}

pub(super) fn kubelets_dir(node: &Node, sandbox: &Sandbox) -> Result<PathBuf> {
    let config: Value = fs::read_to_string(&sandbox.config)?.parse()?;
    Ok(node
        .path("root dir/pods")
        .join(config["metadata"]["uid"].as_str().context("no uid")?))
}

fn the_real_source_decides(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let shim = node.shim();
    for kubelets_ids in [None, Some(AGENTS)] {
        let pod = kubelets_ids
            .into_iter()
            .fold(tenants("web"), |pod, first| pod.user_namespace(first));
        let sandbox = shim.run_pod(&pod)?;
        let (dir, name) = (kubelets_dir(node, &sandbox)?, &sandbox.id);
        let own = volume_at(node, dir.join("volumes/kubernetes.io~empty-dir/v"))?;
        let claimed = volume_at(node, node.path("provisioner").join(name))?;
        let others = volume_at(node, dir.with_file_name(name).join("volumes/v"))?;
        let nodes = fixtures::volume(node)?;
        let link = |path: PathBuf| symlink(&nodes, &path).map(|()| path);
        let sub_path = |source: &Path, index: u8| {
            bind(
                node,
                source,
                dir.join(format!("volume-subpaths/v/app/{index}")),
            )
        };
        let mut count = 0;
        let mut mounting = |path: &Path| {
            count += 1;
            let app = Container::new(&format!("app-{count}"));
            match kubelets_ids {
                Some(first) => app.user_namespace_with_volume(first, path),
                None => app.mount(path, "/data"),
            }
        };

        let part = volume_at(node, claimed.join("part"))?;
        for path in [
            sub_path(&own, 0)?,
            sub_path(&part, 1)?,
            own.clone(),
            claimed,
        ] {
            let id = shim.launch_in(&sandbox, &mounting(&path))?;
            assert_eq!(
                shim.exec(&id, "touch /data/new && cat /data/secret")?,
                SECRET,
                "{path:?}"
            );
        }
        assert_eq!(own.join("new").metadata()?.uid(), 0);

        for path in [
            nodes.clone(),
            link(own.join("link"))?,
            link(node.path(&format!("provisioner/link-{name}")))?,
            sub_path(&nodes, 2)?,
        ] {
            let refusal = failure(shim.create(&sandbox, &mounting(&path)));
            assert_mentions(
                &refusal,
                &["cri-shim: ", &path.to_string_lossy(), "host_paths"],
            );
            let id = shim.launch_in(&sandbox, &mounting(&path).mount_option("readonly", true))?;
            assert_eq!(
                shim.exec(&id, "stat -c %u /data/secret")?,
                "65534",
                "{path:?}"
            );
            assert_mentions(
                &failure(shim.exec(&id, "cat /data/secret")),
                &["Permission denied"],
            );
        }

        for path in [
            // By `subPathExpr`.
            sub_path(
                &volume_at(node, nodes.join(own.strip_prefix(node.path("root dir"))?))?,
                3,
            )?,
            dir.join("..").join(name).join("volumes/v"),
            others,
        ] {
            let app = mounting(&path).mount_option("readonly", true);
            let refusal = failure(shim.create(&sandbox, &app));
            assert_mentions(&refusal, &["cri-shim: ", "another pod's files"]);
        }
    }

    // The wrapper maps what the runtime itself puts at this path.
    let hosts = node.path("hosts");
    fs::write(&hosts, "")?;
    let app = Container::new("app")
        .mount(&hosts, "/etc/hosts")
        .mount_option("readonly", true);
    let id = shim.launch(&tenants("web"), &app)?;
    assert_eq!(shim.exec(&id, "stat -c %u /etc/hosts")?, "65534");
    Ok(())
}

fn a_final_slash_hides_no_link(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let nodes = fixtures::volume(node)?.join("secret");
    symlink(nodes, node.path("provisioner/link"))?;

    let shim = node.shim();
    let app = Container::new("app").mount(&node.path("provisioner/link/"), "/data");
    let started = shim.launch(&tenants("web"), &app);
    let read = started.and_then(|id| shim.exec(&id, "echo written >> /data && cat /data"));
    assert_mentions(&failure(read), &["cri-shim: ", "cannot tell where"]);
    Ok(())
}

fn pods_outside_the_policy_are_as_they_were(node: &mut Node) -> Result<()> {
    set_policy(node)?;
    let (shim, volume) = (node.shim(), fixtures::volume(node)?);
    for (pod, app) in [
        (
            isolated_pod(),
            Container::new("app").mount(&volume, "/data"),
        ),
        (
            isolated_pod().user_namespace(AGENTS),
            Container::new("app").user_namespace_with_volume(AGENTS, &volume),
        ),
    ] {
        assert_eq!(
            shim.exec(&shim.launch(&pod, &app)?, "cat /data/secret")?,
            SECRET
        );
    }
    Ok(())
}
