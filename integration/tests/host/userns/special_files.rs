//! A device or a socket as a hostPath works under the policy, or is refused with advice that helps.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::POOL_POLICY;
use cri_shim_integration::spec::{Container, Pod};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::isolated_pod;
use super::refusals::tenants;
use super::volumes::mount_new;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, assert_omits, failure};

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(an_allowed_device_works, &all);
    suite.add(
        an_allowed_device_works,
        &[V2.with_wrapper(), CRIO.with_wrapper()],
    );
    suite.add(a_socket_of_roots_is_refused_until_it_is_allowed, &all);
}

fn allow(node: &mut Node, paths: &[&Path]) -> Result<()> {
    node.set_policy(&format!(
        "{POOL_POLICY}\nauto_namespaces = ['tenant-*']\nhost_paths = {paths:?}"
    ))
}

fn an_allowed_device_works(node: &mut Node) -> Result<()> {
    // ramfs cannot be id-mapped, just as devtmpfs cannot. Every container may open 1:5, which reads
    // as zeros. Major 60 has no driver, and no container may open it.
    let dir = mount_new(node, node.path("devices"), "ramfs", "mode=755")?;
    let (open, closed, denied) = (Path::new("/dev/zero"), dir.join("zero"), dir.join("other"));
    node.enter(|| {
        let mode = Mode::from_bits_truncate(0o600);
        mknod(&closed, SFlag::S_IFCHR, mode, makedev(1, 5))?;
        Ok(mknod(&denied, SFlag::S_IFCHR, mode, makedev(60, 0))?)
    })?;
    let app = |path: &Path| Container::new("app").mount(path, "/dev/thing");
    let read = "head -c 3 /dev/thing | wc -c";

    allow(node, &[])?;
    for app in [app(open), app(&closed).mount_option("readonly", true)] {
        let refusal = failure(node.shim().launch(&tenants("web"), &app));
        assert_mentions(&refusal, &["cri-shim: ", "host_paths"]);
    }
    // No setting could make this one work, so none is advised.
    let refusal = failure(
        node.shim()
            .launch(&tenants("web"), &app("/sys/kernel".as_ref())),
    );
    assert_mentions(&refusal, &["cri-shim: ", "sysfs", "read-only"]);
    assert_omits(&refusal, "host_paths");

    allow(node, &[open, &closed, &denied])?;
    let shim = node.shim();
    for pod in [Pod::new("plain"), tenants("web"), isolated_pod()] {
        assert_eq!(shim.exec(&shim.launch(&pod, &app(open))?, read)?, "3");
    }
    if !node.setup().wrapper {
        let refusal = failure(shim.launch(&tenants("web"), &app(&closed)));
        assert_mentions(&refusal, &["cri-shim: ", "cri-shim-oci"]);
        return Ok(());
    }
    let both = app(&closed).mount(&denied, "/dev/other");
    for pod in [Pod::new("plain"), tenants("web")] {
        let id = shim.launch(&pod, &both)?;
        assert_eq!(shim.exec(&id, read)?, "3");
        assert_eq!(shim.exec(&id, "stat -c '%u %a' /dev/thing")?, "0 600");
        let denial = failure(shim.exec(&id, "cat /dev/other"));
        assert_mentions(&denial, &["Operation not permitted"]);
    }
    assert_eq!(node.enter(|| Ok(closed.metadata()?.uid()))?, 0);
    Ok(())
}

fn a_socket_of_roots_is_refused_until_it_is_allowed(node: &mut Node) -> Result<()> {
    let dir = node.path("agent");
    fs::create_dir(&dir)?;
    let path = dir.join("log.sock");
    let socket = UnixDatagram::bind(&path)?;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let set_mode = |mode| fs::set_permissions(&path, Permissions::from_mode(mode));
    let app = |path: &Path| {
        Container::new("app")
            .mount(path, "/dev/log")
            .mount_option("readonly", true)
    };
    let assert_connects = |node: &Node, pod: &Pod| -> Result<()> {
        let shim = node.shim();
        shim.exec(&shim.launch(pod, &app(&path))?, "logger hello")?;
        let mut line = [0; 256];
        let length = socket.recv(&mut line)?;
        assert_mentions(&String::from_utf8_lossy(&line[..length]), &["hello"]);
        Ok(())
    };

    allow(node, &[])?;
    set_mode(0o666)?;
    assert_connects(node, &tenants("web"))?;
    set_mode(0o660)?;
    assert_connects(node, &Pod::new("plain"))?;
    for app in [
        app(&path),
        app(&dir),
        Container::new("app").mount(&path, "/dev/log"),
    ] {
        let refusal = failure(node.shim().launch(&tenants("web"), &app));
        assert_mentions(&refusal, &["cri-shim: ", "socket", "0660", "host_paths"]);
        assert_omits(&refusal, "mount it read-only");
    }
    allow(node, &[&path])?;
    assert_connects(node, &tenants("web"))
}
