//! A pod, a container and a made-up node, for the tests of the rules.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_cdi::{NodeKind, Resolved, SpecVersion};
use cri_shim_proto::cri::{
    self, CdiDevice, ContainerConfig, ContainerMetadata, LinuxContainerResources,
    LinuxContainerSecurityContext, LinuxSandboxSecurityContext, Mount, NamespaceOption,
    PodSandboxConfig, PodSandboxMetadata, VersionResponse,
};
use serde_json::{Value, json};

use crate::Refusal;
use crate::cpu::CpuSet;
use crate::decide::{self, ContainerDecision, SandboxDecision, Update, UpdateRule, Warning};
use crate::facts::{Decided, DeviceNumber, Facts, FileStatus, Finding, Question, Undecided};
use crate::plan::{Plan, UserNamespace};
use crate::pod::Pod;
use crate::pods::{ContainerFacts, PodFacts};
use crate::policy::{Cpu, Mode, Policy, Swap, Userns};
use crate::qos::Qos;
use crate::runtime::{Handler, HandlerKind, OciRuntime, Profile, Wrapper};
use crate::sandbox::Sandbox;
use crate::swap::{Capacity, SwapControl};
use crate::userns::host_paths::Source;
use crate::userns::id_range::IdRange;

pub(crate) const POOL: &str = "1048576:1048576";
pub(crate) const RANGE: &str = "1048576:65536";
pub(crate) const KUBELETS_RANGE: &str = "4194304:65536";
const UID: &str = "5f0c8d2a-91b4-4e7c-a3d6-0b1c2d3e4f5a";
pub(crate) const OWN_VOLUME: &str =
    "/var/lib/kubelet/pods/5f0c8d2a-91b4-4e7c-a3d6-0b1c2d3e4f5a/volumes/kubernetes.io~csi/data";

pub(crate) struct Case {
    pub(crate) pod: Pod,
    pub(crate) container: ContainerConfig,
    pub(crate) node: Node,
    asked: RefCell<Vec<Question>>,
}

/// It has CPUs 0-3, and every path on it can be id-mapped, unless a test says otherwise.
#[derive(Default)]
pub(crate) struct Node {
    findings: BTreeMap<PathBuf, Finding>,
    devices: BTreeMap<PathBuf, FileStatus>,
    pub(crate) lacks_fuse: bool,
    pub(crate) has_cgroup_v1: bool,
    pub(crate) has_old_runc: bool,
    pub(crate) earlier_mounts: Vec<PathBuf>,
    pub(crate) earlier_range: Option<IdRange>,
    pub(crate) image_volumes: Vec<String>,
    pub(crate) cdi: Option<Resolved>,
    pub(crate) capacity: Capacity,
    pub(crate) exclusive_cpus: CpuSet,
}

pub(crate) fn range(text: &str) -> IdRange {
    text.parse().unwrap()
}

fn lines(text: &str) -> Vec<cri::IdMapping> {
    let span = range(text).mapping().uids[0];
    vec![cri::IdMapping {
        host_id: span.host,
        container_id: span.container,
        length: span.count,
    }]
}

pub(crate) fn with_ids(range: &str) -> NamespaceOption {
    NamespaceOption {
        userns_options: Some(cri::UserNamespace {
            mode: cri::NamespaceMode::Pod.into(),
            uids: lines(range),
            gids: lines(range),
        }),
        ..NamespaceOption::default()
    }
}

/// That of a Burstable pod with the case's one container.
pub(crate) fn manifest() -> PodFacts {
    PodFacts {
        qos: Qos::Burstable,
        critical: false,
        has_pod_resources: false,
        settled: true,
        containers: vec![ContainerFacts {
            name: "app".into(),
            ..ContainerFacts::default()
        }],
    }
}

/// Each handler calls the binary of its own name.
fn profile(name: &str, version: &str) -> Arc<Profile> {
    let handlers = ["runc", "crun", "wrapped", "nvidia", "kata"].map(|name| {
        let handler =
            json!({"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": name}});
        (name.to_owned(), handler)
    });
    let config = json!({"containerd": {"runtimes": BTreeMap::from(handlers)}});
    let handler_of = |binary: &str| match binary {
        "kata" => Handler::without_binary(HandlerKind::Unknown),
        "nvidia" => Handler::without_binary(HandlerKind::Nvidia),
        _ => Handler {
            oci_runtime: OciRuntime::named(binary.as_ref()).or(Some(OciRuntime::Runc)),
            wrapper: (binary == "wrapped").then(|| Wrapper {
                link: binary.into(),
                run_dir: "/run".into(),
                oci_runtime: "/bin/runc".into(),
            }),
            ..Handler::without_binary(HandlerKind::Plain)
        },
    };
    let version = VersionResponse {
        runtime_name: name.into(),
        runtime_version: version.into(),
    };
    let (features, overrides) = Default::default();
    Arc::new(Profile::new(
        &version, &config, features, overrides, handler_of,
    ))
}

impl Case {
    /// A running pod that the policy does not cover, on containerd 2.4 with runc and no wrapper.
    pub(crate) fn plain() -> Self {
        let policy = Policy {
            labelled: Arc::default(),
            mode: Mode::Enforce,
            cdi_mode: None,
            userns: Userns {
                pool: Some(range(POOL)),
                ..Userns::default()
            },
            swap: Swap::default(),
            cpu: Cpu::default(),
            allows_host_network: false,
            reads_manifests: false,
        };
        let config = PodSandboxConfig {
            metadata: Some(PodSandboxMetadata {
                name: "db".into(),
                uid: UID.into(),
                namespace: "tenant".into(),
            }),
            ..PodSandboxConfig::default()
        };
        let sandbox = Sandbox {
            id: "sandbox".into(),
            ..Sandbox::requested(String::new(), &config)
        };
        let mut container = ContainerConfig::default();
        let metadata: &mut ContainerMetadata = container.metadata.get_or_insert_default();
        metadata.name = "app".into();
        Self {
            pod: Pod::new(policy, profile("containerd", "2.4.0"), sandbox, config),
            container,
            node: Node {
                capacity: Capacity {
                    memory: 8 << 30,
                    swap: 4 << 30,
                },
                ..Node::default()
            },
            asked: RefCell::default(),
        }
    }

    /// The same pod under the policy, with [`RANGE`].
    pub(crate) fn isolated() -> Self {
        let mut case = Self::plain();
        case.pod.policy.userns.auto_namespaces.push("tenant".into());
        case.pod.sandbox.assign(Some(range(RANGE)));
        case
    }

    pub(crate) fn on(mut self, runtime: &str, version: &str) -> Self {
        self.pod.runtime = profile(runtime, version);
        self
    }

    pub(crate) fn with_wrapper(mut self) -> Self {
        self.pod.has_wrapper = true;
        self.pod.sandbox.handler = "wrapped".into();
        self
    }

    pub(crate) fn with_crun(mut self) -> Self {
        self.pod.sandbox.handler = "crun".into();
        self
    }

    /// As a kubelet sends a pod with `hostUsers: false`.
    pub(crate) fn with_kubelets_ids(mut self) -> Self {
        self.sandbox_context().namespace_options = Some(with_ids(KUBELETS_RANGE));
        self.context().namespace_options = Some(with_ids(KUBELETS_RANGE));
        self.pod.sandbox.range = None;
        self.pod.sandbox.kubelets_mapping = Some(range(KUBELETS_RANGE).mapping());
        self
    }

    pub(crate) fn with_capability(mut self, name: &str) -> Self {
        let capabilities = self.context().capabilities.get_or_insert_default();
        capabilities.add_capabilities.push(name.into());
        self
    }

    /// The container asks for a CDI device that has these edits.
    pub(crate) fn with_cdi(mut self, edits: Value) -> Self {
        let name = "example.com/gpu=0".into();
        self.container.cdi_devices.push(CdiDevice { name });
        self.node.cdi = Some(Resolved {
            edits: serde_json::from_value(edits).unwrap(),
            version: SpecVersion::new(0, 5, 0),
        });
        self
    }

    pub(crate) fn runtime(&mut self) -> &mut Profile {
        Arc::make_mut(&mut self.pod.runtime)
    }

    pub(crate) fn sandbox_context(&mut self) -> &mut LinuxSandboxSecurityContext {
        let linux = self.pod.config.linux.get_or_insert_default();
        linux.security_context.get_or_insert_default()
    }

    pub(crate) fn context(&mut self) -> &mut LinuxContainerSecurityContext {
        let linux = self.container.linux.get_or_insert_default();
        linux.security_context.get_or_insert_default()
    }

    pub(crate) fn resources(&mut self) -> &mut LinuxContainerResources {
        let linux = self.container.linux.get_or_insert_default();
        linux.resources.get_or_insert_default()
    }

    pub(crate) fn mount(&mut self, host_path: &str, path: &str) -> &mut Mount {
        self.container.mounts.push_mut(Mount {
            host_path: host_path.into(),
            container_path: path.into(),
            ..Mount::default()
        })
    }

    /// One for which the kubelet asks for its mapping.
    pub(crate) fn mapped_mount(&mut self, host_path: &str, path: &str) {
        let mount = self.mount(host_path, path);
        mount.uid_mappings = lines(KUBELETS_RANGE);
        mount.gid_mappings = lines(KUBELETS_RANGE);
    }

    fn run<T>(&self, rule: impl Fn(&Facts) -> Decided<T>) -> Result<T, Refusal> {
        let mut facts = Facts::default();
        self.asked.take();
        loop {
            match rule(&facts) {
                Ok(decided) => return Ok(decided),
                Err(Undecided::Refused(refusal)) => return Err(refusal),
                Err(Undecided::Needs(question)) => {
                    self.asked.borrow_mut().push(question.clone());
                    self.node.answer(question, &mut facts);
                }
            }
        }
    }

    /// Those of the last decision.
    pub(crate) fn questions(&self) -> Vec<Question> {
        self.asked.borrow().clone()
    }

    pub(crate) fn decide_sandbox(&self) -> Result<SandboxDecision, Refusal> {
        self.run(|facts| decide::sandbox(&self.pod, facts))
    }

    pub(crate) fn decide(&self) -> Result<ContainerDecision, Refusal> {
        self.run(|facts| decide::container(&self.pod, &self.container, facts))
    }

    /// The update has the resources of the case's container.
    pub(crate) fn update(
        &self,
        rule: UpdateRule,
        plan: &Plan,
    ) -> Result<(Plan, Vec<Warning>), Refusal> {
        let update = Update {
            resources: &self.container.resources().cloned().unwrap_or_default(),
            annotations: &self.container.annotations,
            labels: &self.container.labels,
            manifest: self.pod.manifest.as_deref(),
        };
        self.run(|facts| rule(plan, update, facts))
    }

    #[track_caller]
    pub(crate) fn plan(&self) -> Plan {
        self.decide().unwrap().plan
    }

    #[track_caller]
    pub(crate) fn namespace(&self) -> UserNamespace {
        self.plan().user_namespace.unwrap()
    }

    #[track_caller]
    pub(crate) fn refused_for(&self, words: &str) {
        let refusal = self.decide().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}

impl Node {
    pub(crate) fn finding(&mut self, path: &str) -> &mut Finding {
        let entry = self.findings.entry(path.into());
        entry.or_insert_with(|| Finding::as_written(Path::new(path)))
    }

    pub(crate) fn source(&mut self, path: &str) -> &mut Source {
        self.finding(path).source.as_mut().unwrap()
    }

    /// A character device of root's, with the major number 10.
    pub(crate) fn device(&mut self, path: &str, minor: i64, mode: u32) {
        let device = Some(DeviceNumber {
            kind: NodeKind::Char,
            major: 10,
            minor,
        });
        let status = FileStatus {
            device,
            uid: 0,
            gid: 0,
            mode,
        };
        self.devices.insert(path.into(), status);
    }

    fn answer(&self, question: Question, facts: &mut Facts) {
        match question {
            Question::Mounts(paths) => {
                for path in paths {
                    let found = self.findings.get(&path).cloned();
                    let found = found.unwrap_or_else(|| Finding::as_written(&path));
                    facts.mounts.insert(path, found);
                }
            }
            Question::Files(paths) => {
                for path in paths {
                    let status = self.devices.get(&path).copied();
                    facts
                        .files
                        .insert(path, status.ok_or("it is missing".into()));
                }
            }
            Question::DevicesBelow(paths) => {
                for path in paths {
                    let below = self
                        .devices
                        .keys()
                        .filter_map(|d| d.strip_prefix(&path).ok());
                    let below = Vec::from_iter(below.filter(|name| *name != "").map(Into::into));
                    let below = Some(below).filter(|below| !below.is_empty());
                    facts.devices_below.insert(path, below);
                }
            }
            Question::HasFuse => facts.has_fuse = Some(!self.lacks_fuse),
            Question::HasCgroupV2 => facts.has_cgroup_v2 = Some(!self.has_cgroup_v1),
            Question::EarlierMounts { .. } => {
                facts.earlier_mounts = Some(self.earlier_mounts.clone());
            }
            Question::EarlierRange { .. } => facts.earlier_range = Some(self.earlier_range),
            Question::OciRuntimeMaps { .. } => {
                facts.oci_runtime_maps = Some(Some(!self.has_old_runc));
            }
            Question::ImageVolumes(_) => facts.image_volumes = Some(self.image_volumes.clone()),
            Question::CdiDevices(_) => {
                facts.cdi_devices = Some(self.cdi.clone().ok_or("no such device".into()));
            }
            Question::Memory => facts.memory = Some((self.capacity, SwapControl::V2)),
            Question::PresentCpus => facts.present_cpus = "0-3".parse().ok(),
            Question::UsableCpus => facts.usable_cpus = "0-3".parse().ok(),
            Question::ExclusiveCpus => facts.exclusive_cpus = Some(self.exclusive_cpus.clone()),
        }
    }
}
