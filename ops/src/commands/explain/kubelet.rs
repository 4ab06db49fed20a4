//! Turns a Pod manifest into the requests that a kubelet would send for it.

use anyhow::{Result, ensure};
use cri_shim_agent::Labels;
use cri_shim_agent::pods::manifest::{
    Container, Pod, SecurityContext, Spec, Volume, VolumeDevice, VolumeMount,
};
use cri_shim_agent::userns::id_range::IDS_PER_POD;
use cri_shim_agent::userns::layers::S3_DRIVER;
use cri_shim_proto::cri::{self, MountPropagation, NamespaceMode};
use serde::Deserialize;
use serde_json::Value;

use super::Subject;
use crate::commands::imagined_node::IMAGINED_REMOTE;

/// RuntimeClass names that stand for a handler whose containers the node's kernel does not show.
const SANDBOXED: [&str; 3] = ["kata", "gvisor", "runsc"];
/// Kinds of volume on a file server.
const REMOTE: [&str; 3] = ["nfs", "azureFile", "glusterfs"];
/// Kinds of volume that the node itself holds.
const KNOWN: [&str; 7] = [
    "configMap",
    "downwardAPI",
    "emptyDir",
    "hostPath",
    "image",
    "projected",
    "secret",
];
/// A manifest that the API server has not seen gets this UID.
const SOME_UID: &str = "explained";

/// `pod` is a Pod or a pod template. `claims` are the volumes that its controller would add.
pub(in crate::commands) fn subject(
    pod: &Value,
    claims: Vec<Volume>,
    namespace: &str,
    name: &str,
) -> Result<Subject> {
    ensure!(
        pod["spec"]["containers"]
            .as_array()
            .is_some_and(|list| !list.is_empty()),
        "it has no list at spec.containers; check the indentation"
    );
    let mut manifest = Pod::deserialize(pod)?;
    manifest.spec.volumes.splice(..0, claims);
    let spec = &manifest.spec;
    let facts = manifest.facts();
    let uid = Some(&*manifest.metadata.uid)
        .filter(|uid| !uid.is_empty())
        .unwrap_or(SOME_UID)
        .to_owned();
    let pod_dir = format!("/var/lib/kubelet/pods/{uid}");
    let mut binds = Labels::new();
    let container = |container: &Container| {
        let own_limit = facts
            .container(&container.name)
            .and_then(|c| c.memory_limit);
        let mounts = container
            .volume_mounts
            .iter()
            .map(|mount| cri_mount(spec, mount, &pod_dir, &mut binds));
        container_config(
            spec,
            container,
            mounts.collect(),
            own_limit.or(manifest.memory_limit()),
        )
    };
    let class = spec.runtime_class_name.to_lowercase();
    let is_sandboxed = SANDBOXED.iter().any(|word| class.contains(word));
    let mut notes = Vec::new();
    for (applies, note) in [
        (
            is_sandboxed,
            "under its RuntimeClass it gets no resource edits, and is not verified",
        ),
        (
            !is_sandboxed && !class.is_empty(),
            "its RuntimeClass is taken to be runc or crun",
        ),
        (
            spec.host_users == Some(false),
            "the kubelet picks its host ids; these are an example",
        ),
        (
            !spec.resource_claims.is_empty(),
            "its claims' devices are known only on the node",
        ),
    ] {
        notes.extend(applies.then(|| note.to_owned()));
    }
    let context = &spec.security_context;
    let security_context = cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(spec)),
        run_as_user: number(context.run_as_user),
        run_as_group: number(context.run_as_group),
        supplemental_groups: groups(context),
        privileged: spec
            .all_containers()
            .any(|container| container.security_context.privileged),
    };
    let volume_note = |volume| {
        let note = unknown_about(volume)?;
        Some((volume_path(volume, &pod_dir), note))
    };
    Ok(Subject {
        containers: spec.all_containers().map(container).collect(),
        config: cri::PodSandboxConfig {
            metadata: Some(cri::PodSandboxMetadata {
                name: name.to_owned(),
                uid,
                namespace: namespace.to_owned(),
            }),
            annotations: manifest.metadata.annotations.clone(),
            linux: Some(cri::LinuxPodSandboxConfig {
                security_context: Some(security_context),
                ..cri::LinuxPodSandboxConfig::default()
            }),
            ..cri::PodSandboxConfig::default()
        },
        handler: if is_sandboxed { class } else { String::new() },
        facts: Some(facts),
        volume_notes: spec.volumes.iter().filter_map(volume_note).collect(),
        binds: Some(binds),
        notes,
    })
}

/// The kubelet's directory for a volume, whose name tells the kinds that take a FUSE layer.
fn volume_path(volume: &Volume, pod_dir: &str) -> String {
    let remote = REMOTE.into_iter().find(|kind| volume.is(kind));
    let is_s3 = volume.writable_csi_driver() == Some(S3_DRIVER);
    let remote = remote.or(is_s3.then_some(S3_DRIVER));
    let name = volume.name.replace(['/', '.'], "_");
    remote.map_or(format!("{pod_dir}/volumes/{name}"), |kind| {
        format!("{pod_dir}{IMAGINED_REMOTE}{kind}/{name}")
    })
}

/// What a manifest does not tell of a volume.
fn unknown_about(volume: &Volume) -> Option<String> {
    let is_known = KNOWN.iter().chain(&REMOTE).any(|kind| volume.is(kind));
    let whose = match volume.claim_name() {
        Some(claim) => format!("the claim {claim}"),
        None if is_known || !volume.has_source() => return None,
        None => format!("the volume {}", volume.name),
    };
    Some(format!(
        "is on the filesystem behind {whose}, which only the node knows: it is id-mapped if the kernel can, \
         and else comes through a FUSE layer, unless it is a writable mount of Mountpoint for Amazon S3 or \
         goofys, which is refused; a hostPath there must match [userns] host_paths, and needs \
         [pods] kubeconfig if its name fits several namespaces, as most of MicroK8s' do"
    ))
}

fn number(value: Option<i64>) -> Option<cri::Int64Value> {
    value.map(|value| cri::Int64Value { value })
}

fn groups(context: &SecurityContext) -> Vec<i64> {
    let supplemental = context.supplemental_groups.iter().copied();
    context.fs_group.into_iter().chain(supplemental).collect()
}

/// The list is empty unless the pod asks the kubelet for a user namespace.
fn ids(spec: &Spec) -> Vec<cri::IdMapping> {
    let example = cri::IdMapping {
        host_id: IDS_PER_POD,
        container_id: 0,
        length: IDS_PER_POD,
    };
    (spec.host_users == Some(false))
        .then_some(example)
        .into_iter()
        .collect()
}

fn namespaces(spec: &Spec) -> cri::NamespaceOption {
    let mode = |is_nodes| {
        if is_nodes {
            NamespaceMode::Node
        } else {
            NamespaceMode::Pod
        }
        .into()
    };
    cri::NamespaceOption {
        network: mode(spec.host_network),
        pid: mode(spec.host_pid),
        ipc: mode(spec.host_ipc),
        userns_options: Some(cri::UserNamespace {
            mode: mode(ids(spec).is_empty()),
            uids: ids(spec),
            gids: ids(spec),
        }),
    }
}

/// Adds to `binds` the bind mount that the kubelet would make for a subPath of a hostPath.
fn cri_mount(spec: &Spec, mount: &VolumeMount, pod_dir: &str, binds: &mut Labels) -> cri::Mount {
    let volume = spec.volume(&mount.name);
    let is_image = volume.is_some_and(|volume| volume.is("image"));
    let sub_path = [&*mount.sub_path, &mount.sub_path_expr].concat();
    let host_path = match volume.and_then(Volume::host_path) {
        None if is_image => String::new(),
        None => volume_path(volume.unwrap_or(&Volume::of_claim(&mount.name)), pod_dir),
        Some(path) if sub_path.is_empty() => path.to_owned(),
        Some(path) => {
            let bound = format!("{pod_dir}/volume-subpaths/{}", binds.len());
            binds.insert(bound.clone(), format!("{path}/{sub_path}"));
            bound
        }
    };
    cri::Mount {
        container_path: mount.mount_path.clone(),
        host_path,
        readonly: mount.read_only,
        propagation: match mount.mount_propagation.as_str() {
            "Bidirectional" => MountPropagation::PropagationBidirectional.into(),
            "HostToContainer" => MountPropagation::PropagationHostToContainer.into(),
            _ => MountPropagation::PropagationPrivate.into(),
        },
        uid_mappings: ids(spec),
        gid_mappings: ids(spec),
        image: is_image.then(cri::ImageSpec::default),
        recursive_read_only: false,
    }
}

fn container_config(
    spec: &Spec,
    container: &Container,
    mounts: Vec<cri::Mount>,
    memory_limit: Option<u64>,
) -> cri::ContainerConfig {
    let own = &container.security_context;
    let pods = &spec.security_context;
    let security_context = cri::LinuxContainerSecurityContext {
        privileged: own.privileged,
        namespace_options: Some(namespaces(spec)),
        run_as_username: String::new(),
        run_as_user: number(own.run_as_user.or(pods.run_as_user)),
        run_as_group: number(own.run_as_group.or(pods.run_as_group)),
        supplemental_groups: groups(pods),
        capabilities: own
            .capabilities
            .clone()
            .map(|capabilities| cri::Capability {
                add_capabilities: capabilities.add,
                drop_capabilities: capabilities.drop,
            }),
        ..Default::default()
    };
    let device = |device: &VolumeDevice| cri::Device {
        container_path: device.device_path.clone(),
        ..cri::Device::default()
    };
    let resources = cri::LinuxContainerResources {
        memory_limit_in_bytes: memory_limit
            .and_then(|limit| limit.try_into().ok())
            .unwrap_or(0),
        ..cri::LinuxContainerResources::default()
    };
    cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata {
            name: container.name.clone(),
            attempt: 0,
        }),
        mounts,
        devices: container.volume_devices.iter().map(device).collect(),
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(resources),
            security_context: Some(security_context),
        }),
        ..cri::ContainerConfig::default()
    }
}
