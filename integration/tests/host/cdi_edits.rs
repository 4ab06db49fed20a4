//! The less common CDI edits, changing specs, and devices in a user namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::{self, POOL_POLICY, POOL_START};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools;
use serde_json::{Value, json};

use crate::cdi::{assert_has_device, with_device};
use crate::userns::isolated_pod;
use crate::{Suite, V1_6, V1_7, V2, V2_1, assert_mentions, assert_omits, failure};

pub(crate) fn register(suite: &mut Suite) {
    let [v1_6, v1_7, v2] = [V1_6, V1_7, V2].map(|setup| setup.with_wrapper());
    suite.add(exec_has_the_groups_of_the_main_process, &[v1_6, v1_7, V2]);
    suite.add(a_network_device_moves_in, &[v1_7]);
    suite.add(a_spec_too_new_for_the_runtime_needs_the_wrapper, &[V2_1]);
    suite.add(the_newest_spec_version_is_read, &[v1_7, v2]);
    suite.add(specs_change_without_a_restart, &[V1_6]);
    suite.add(cri_fields_replace_the_containers_own, &[V1_6, V1_7]);
    suite.add(nvidias_handler_is_trusted_with_its_own_devices, &[V1_7]);
    suite.add(a_plain_node_works_in_a_user_namespace, &[V1_7, V2]);
    suite.add(a_renamed_node_works_in_a_user_namespace, &[v1_7, v2]);
    suite.add(a_renamed_node_is_named_without_the_wrapper, &[V2]);
}

/// Defines a device with these edits, and returns a container that asks for it.
pub(crate) fn asking_for(node: &Node, version: &str, edits: Value) -> Result<Container> {
    let device = json!({"name": "one", "containerEdits": edits});
    let spec = json!({"cdiVersion": version, "kind": "example.com/extra", "devices": [device]});
    fs::write(node.path("cdi/extra.json"), spec.to_string())?;
    Ok(Container::new("app").cdi_device("example.com/extra=one"))
}

fn exec_has_the_groups_of_the_main_process(node: &mut Node) -> Result<()> {
    let app = asking_for(node, "0.7.0", json!({"additionalGids": [4444]}))?;
    let shim = node.shim();
    let id = shim.launch(&Pod::new("web"), &app)?;
    let status = shim.proc_file(&id, "status")?;
    let groups = shim.exec(&id, "grep Groups: /proc/self/status")?;
    assert_mentions(&groups, &["4444"]);
    assert_mentions(&status, &[&groups]);
    Ok(())
}

fn a_network_device_moves_in(node: &mut Node) -> Result<()> {
    node.run(
        &tools::busybox()?,
        &["ip", "link", "add", "spare0", "type", "veth"],
    )?;
    let edits = json!({"netDevices": [{"hostInterfaceName": "spare0", "name": "fast0"}]});
    let app = asking_for(node, "1.1.0", edits)?;
    let (direct, shim) = (node.direct(), node.shim());
    let id = direct.launch(&Pod::new("web"), &app)?;
    assert_omits(&direct.proc_file(&id, "net/dev")?, "fast0");
    let id = shim.launch(&Pod::new("web"), &app)?;
    assert_mentions(&shim.proc_file(&id, "net/dev")?, &["fast0"]);
    Ok(())
}

fn a_spec_too_new_for_the_runtime_needs_the_wrapper(node: &mut Node) -> Result<()> {
    let app = asking_for(node, "1.1.0", json!({"env": ["NEW=1"]}))?;
    let bare = failure(node.direct().launch(&Pod::new("web"), &app));
    assert_mentions(&bare, &["unresolvable CDI devices"]);
    let refusal = failure(node.shim().launch(&Pod::new("web"), &app));
    assert_mentions(&refusal, &["cri-shim: the CDI spec has version 1.1.0"]);
    node.install_wrapper()?;
    let id = node.shim().launch(&Pod::new("web"), &app)?;
    assert_mentions(&node.shim().proc_file(&id, "environ")?, &["NEW=1"]);
    Ok(())
}

fn the_newest_spec_version_is_read(node: &mut Node) -> Result<()> {
    let app = asking_for(node, "1.1.1", json!({"env": ["NEW=1"]}))?;
    let id = node.shim().launch(&Pod::new("web"), &app)?;
    assert_mentions(&node.shim().proc_file(&id, "environ")?, &["NEW=1"]);
    Ok(())
}

fn specs_change_without_a_restart(node: &mut Node) -> Result<()> {
    let shim = node.shim();
    fs::remove_dir_all(node.path("cdi"))?;
    assert_mentions(
        &failure(shim.launch(&Pod::new("web"), &with_device())),
        &["unknown CDI"],
    );

    fs::create_dir(node.path("cdi"))?;
    fs::write(node.path("cdi/broken.yaml"), "cdiVersion: [")?;
    for edition in ["EDITION=1", "EDITION=2"] {
        let app = asking_for(node, "0.3.0", json!({"env": [edition]}))?;
        let id = shim.launch(&Pod::new("web"), &app)?;
        assert_mentions(&shim.proc_file(&id, "environ")?, &[edition]);
    }
    let refusal = failure(shim.launch(&Pod::new("web"), &with_device()));
    assert_mentions(&refusal, &["nearest: example.com/extra=one", "broken.yaml"]);
    Ok(())
}

fn cri_fields_replace_the_containers_own(node: &mut Node) -> Result<()> {
    let shim = node.shim();
    let app = with_device().mount(&fixtures::volume(node)?, "/opt/accel");
    assert_has_device(&shim, &shim.launch(&Pod::new("web"), &app)?)?;

    let read_only =
        json!({"path": "/dev/ro", "hostPath": node.path("accel/accelctl"), "permissions": "r"});
    let edits = json!({"env": ["PATH=/bin:/a=b"], "deviceNodes": [read_only]});
    let id = shim.launch(&Pod::new("web"), &asking_for(node, "0.5.0", edits)?)?;
    assert_eq!(shim.proc_file(&id, "environ")?.matches("PATH=").count(), 1);
    assert_eq!(shim.exec(&id, "echo $PATH")?, "/bin:/a=b");
    assert_mentions(&failure(shim.exec(&id, "cat /dev/ro")), &["No such device"]);
    assert_mentions(
        &failure(shim.exec(&id, "echo >/dev/ro")),
        &["not permitted"],
    );
    Ok(())
}

/// The handler is runc under NVIDIA's name, so whatever is left to it is missing.
fn nvidias_handler_is_trusted_with_its_own_devices(node: &mut Node) -> Result<()> {
    let program = node.path("bin/nvidia-container-runtime");
    symlink(node.oci_runtime(), &program)?;
    let handler = format!(
        "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.nvidia]\n\
         runtime_type = 'io.containerd.runc.v2'\noptions = {{ BinaryName = {program:?} }}"
    );
    fs::write(node.path("runtime/cri.toml"), handler)?;
    node.start_runtime()?;
    node.set_policy("")?;
    let spec = fs::read_to_string(node.path("cdi/accel.json"))?;
    let spec = spec.replace("example.com/", "nvidia.com/");
    fs::write(node.path("cdi/nvidia.json"), spec)?;

    let (shim, pod) = (node.shim(), Pod::new("web").handler("nvidia"));
    let app = |name| Container::new("app").annotation("cdi.k8s.io/gpu", name);
    assert_has_device(&shim, &shim.launch(&pod, &with_device())?)?;
    let refusal = failure(shim.launch(&pod, &app("nvidia.com/accel=0")));
    assert_mentions(&refusal, &["cri-shim: ", "/dev/accel0"]);
    // The real one makes up the specs of these by itself, so only the result can tell.
    let refusal = failure(shim.launch(&pod, &app("runtime.nvidia.com/gpu=0")));
    assert_mentions(&refusal, &["cri-shim: ", "/dev/nvidiactl"]);
    let refusal = failure(shim.launch(&pod, &app("nvidia.com/gpu=7")));
    assert_mentions(&refusal, &["unknown CDI device nvidia.com/gpu=7"]);
    let refusal = failure(shim.launch(&pod, &app("example.com/gpu=0")));
    assert_mentions(&refusal, &["unknown CDI device example.com/gpu=0"]);
    Ok(())
}

/// Its path is the same on the host, so it needs no wrapper.
fn a_plain_node_works_in_a_user_namespace(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let path = node.path("accel/accel0").display().to_string();
    let app = asking_for(node, "0.5.0", json!({"deviceNodes": [{"path": path}]}))?;
    let (shim, read) = (node.shim(), format!("head -c 4 {path} | wc -c"));
    let pod = isolated_pod();
    let id = shim.launch(&pod, &app)?;
    assert_eq!(shim.uid_range(&id)?.0, POOL_START);
    assert_eq!(shim.exec(&id, &read)?, "4");
    Ok(())
}

fn a_renamed_node_works_in_a_user_namespace(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let shim = node.shim();
    let pod = isolated_pod();
    let id = shim.launch(&pod, &with_device())?;
    assert_eq!(shim.uid_range(&id)?.0, POOL_START);
    assert_has_device(&shim, &id)?;

    fs::set_permissions(node.path("accel/accel0"), Permissions::from_mode(0o660))?;
    assert_has_device(&shim, &shim.launch(&pod, &with_device())?)
}

fn a_renamed_node_is_named_without_the_wrapper(node: &mut Node) -> Result<()> {
    let pod = Pod::new("web").user_namespace(POOL_START);
    let app = with_device().user_namespace(POOL_START);
    assert_omits(&failure(node.direct().launch(&pod, &app)), "accel/accel0");
    let refusal = failure(node.shim().launch(&pod, &app));
    assert_mentions(&refusal, &["cri-shim: ", "accel/accel0 as /dev/accel0"]);
    Ok(())
}
