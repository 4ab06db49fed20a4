//! Turns a Pod manifest into the requests that a kubelet would send for it.

use anyhow::{Result, ensure};
use cri_shim_agent::pods::manifest;
use cri_shim_agent::userns::id_range::IDS_PER_POD;
use cri_shim_agent::userns::layers::S3_DRIVER;
use cri_shim_proto::cri::{self, MountPropagation, NamespaceMode};
use serde::Deserialize;
use serde_json::Value;

use super::Subject;
use cri_shim_daemon::edits::IMAGINED_REMOTE;
use cri_shim_daemon::node::runtime::Labels;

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
/// For a manifest that the API server has not seen.
const SOME_UID: &str = "explained";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    runtime_class_name: String,
    host_network: bool,
    #[serde(rename = "hostPID")]
    host_pid: bool,
    #[serde(rename = "hostIPC")]
    host_ipc: bool,
    host_users: Option<bool>,
    security_context: Security,
    resource_claims: Vec<Value>,
    volumes: Vec<Value>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    security_context: Security,
    volume_mounts: Vec<VolumeMount>,
    volume_devices: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Security {
    privileged: bool,
    run_as_user: Option<i64>,
    run_as_group: Option<i64>,
    fs_group: Option<i64>,
    supplemental_groups: Vec<i64>,
    capabilities: Option<Capabilities>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    add: Option<Vec<String>>,
    drop: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    mount_path: String,
    mount_propagation: String,
    read_only: bool,
    sub_path: String,
    sub_path_expr: String,
}

/// `pod` is a Pod or a pod template.
pub(super) fn subject(pod: &Value, namespace: &str, name: &str) -> Result<Subject> {
    ensure!(
        pod["spec"]["containers"]
            .as_array()
            .is_some_and(|list| !list.is_empty()),
        "it has no list at spec.containers; check the indentation"
    );
    let (manifest, spec) = (
        manifest::Pod::deserialize(pod)?,
        Spec::deserialize(&pod["spec"])?,
    );
    let facts = manifest.facts();
    let all = || {
        spec.init_containers
            .iter()
            .chain(&spec.containers)
            .chain(&spec.ephemeral_containers)
    };
    let uid = Some(&*manifest.metadata.uid)
        .filter(|uid| !uid.is_empty())
        .unwrap_or(SOME_UID)
        .to_owned();
    let (pod_dir, mut binds) = (format!("/var/lib/kubelet/pods/{uid}"), Labels::new());
    let container = |container: &Container| {
        let own_limit = facts
            .container(&container.name)
            .and_then(|c| c.memory_limit);
        let mounts = container
            .volume_mounts
            .iter()
            .map(|mount| spec.mount(mount, &pod_dir, &mut binds));
        spec.container(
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
        namespace_options: Some(spec.namespaces()),
        run_as_user: number(context.run_as_user),
        run_as_group: number(context.run_as_group),
        supplemental_groups: context.groups(),
        privileged: all().any(|container| container.security_context.privileged),
    };
    Ok(Subject {
        containers: all().map(container).collect(),
        config: cri::PodSandboxConfig {
            metadata: Some(cri::PodSandboxMetadata {
                name: name.to_owned(),
                uid,
                namespace: namespace.to_owned(),
            }),
            annotations: manifest.metadata.annotations,
            linux: Some(cri::LinuxPodSandboxConfig {
                security_context: Some(security_context),
                ..cri::LinuxPodSandboxConfig::default()
            }),
            ..cri::PodSandboxConfig::default()
        },
        handler: if is_sandboxed { class } else { String::new() },
        facts: Some(facts),
        volume_notes: spec
            .volumes
            .iter()
            .filter_map(|volume| {
                Some((
                    volume_path(volume, volume["name"].as_str()?, &pod_dir),
                    unknown_about(volume)?,
                ))
            })
            .collect(),
        binds: Some(binds),
        notes,
    })
}

/// The kubelet's directory for a volume, whose name tells the kinds that take a FUSE layer.
fn volume_path(volume: &Value, name: &str, pod_dir: &str) -> String {
    let remote = REMOTE.into_iter().find(|kind| volume[kind].is_object());
    let is_s3 = volume["csi"]["driver"] == S3_DRIVER && volume["csi"]["readOnly"] != true;
    let remote = remote.or(is_s3.then_some(S3_DRIVER));
    let name = name.replace(['/', '.'], "_");
    remote.map_or(format!("{pod_dir}/volumes/{name}"), |kind| {
        format!("{pod_dir}{IMAGINED_REMOTE}{kind}/{name}")
    })
}

/// What a manifest does not tell of a volume.
fn unknown_about(volume: &Value) -> Option<String> {
    let whose = match volume["persistentVolumeClaim"]["claimName"].as_str() {
        Some(claim) => format!("the claim {claim}"),
        None if KNOWN
            .iter()
            .chain(&REMOTE)
            .any(|kind| volume[kind].is_object())
            || volume.as_object()?.len() == 1 =>
        {
            return None;
        }
        None => format!("the volume {}", volume["name"].as_str()?),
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

impl Security {
    fn groups(&self) -> Vec<i64> {
        self.fs_group
            .iter()
            .chain(&self.supplemental_groups)
            .copied()
            .collect()
    }
}

impl Spec {
    /// Empty unless the pod asks the kubelet for a user namespace.
    fn ids(&self) -> Vec<cri::IdMapping> {
        let example = cri::IdMapping {
            host_id: IDS_PER_POD,
            container_id: 0,
            length: IDS_PER_POD,
        };
        (self.host_users == Some(false))
            .then_some(example)
            .into_iter()
            .collect()
    }

    fn namespaces(&self) -> cri::NamespaceOption {
        let mode = |is_nodes| {
            if is_nodes {
                NamespaceMode::Node
            } else {
                NamespaceMode::Pod
            }
            .into()
        };
        cri::NamespaceOption {
            network: mode(self.host_network),
            pid: mode(self.host_pid),
            ipc: mode(self.host_ipc),
            userns_options: Some(cri::UserNamespace {
                mode: mode(self.ids().is_empty()),
                uids: self.ids(),
                gids: self.ids(),
            }),
        }
    }

    /// Adds to `binds` the bind mount that the kubelet would make for a subPath of a hostPath.
    fn mount(&self, mount: &VolumeMount, pod_dir: &str, binds: &mut Labels) -> cri::Mount {
        let volume = self
            .volumes
            .iter()
            .find(|volume| volume["name"] == mount.name);
        let image = volume
            .filter(|volume| volume["image"].is_object())
            .map(|_| cri::ImageSpec::default());
        let sub_path = [&*mount.sub_path, &mount.sub_path_expr].concat();
        let host_path = match volume.and_then(|volume| volume["hostPath"]["path"].as_str()) {
            None if image.is_some() => String::new(),
            None => volume_path(volume.unwrap_or(&Value::Null), &mount.name, pod_dir),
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
            uid_mappings: self.ids(),
            gid_mappings: self.ids(),
            image,
            recursive_read_only: false,
        }
    }

    fn container(
        &self,
        container: &Container,
        mounts: Vec<cri::Mount>,
        memory_limit: Option<u64>,
    ) -> cri::ContainerConfig {
        let (own, pods) = (&container.security_context, &self.security_context);
        let security_context = cri::LinuxContainerSecurityContext {
            privileged: own.privileged,
            namespace_options: Some(self.namespaces()),
            run_as_username: String::new(),
            run_as_user: number(own.run_as_user.or(pods.run_as_user)),
            run_as_group: number(own.run_as_group.or(pods.run_as_group)),
            supplemental_groups: pods.groups(),
            capabilities: own.capabilities.clone().map(|Capabilities { add, drop }| {
                cri::Capability {
                    add_capabilities: add.unwrap_or_default(),
                    drop_capabilities: drop.unwrap_or_default(),
                }
            }),
        };
        let device = |device: &Value| cri::Device {
            container_path: device["devicePath"].as_str().unwrap_or_default().into(),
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
}
