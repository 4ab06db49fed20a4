//! Does for all stand-in nodes what a kubelet does for the chart's pods: it runs their commands with
//! their own tokens, reports their readiness, and ends them. Other pods stay Pending.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Config, ResourceExt};
use serde_json::json;

use super::node::Entrance;
use crate::control_plane::ControlPlane;

const INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct PodRunner {
    shared: Arc<Mutex<Shared>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// Those that are alive.
    nodes: HashMap<String, Entrance>,
    is_ending: bool,
    last_fault: String,
}

struct Kubelets {
    client: Client,
    authority: String,
    /// By the pod's UID.
    running: HashMap<String, Running>,
}

struct Running {
    process: Child,
    /// It is `None` for a pod without a readiness probe.
    ready_file: Option<PathBuf>,
    reported_as_ready: Option<bool>,
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PodRunner {
    pub(super) fn start(plane: &ControlPlane) -> Result<Self> {
        let shared = Arc::<Mutex<Shared>>::default();
        let kubeconfig = Kubeconfig::read_from(plane.kubeconfig())?;
        let authority = plane.authority()?;
        let executor = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let client = executor.block_on(async {
            let options = KubeConfigOptions::default();
            let config = Config::from_custom_kubeconfig(kubeconfig, &options);
            anyhow::Ok(Client::try_from(config.await?)?)
        })?;
        let kubelets = Kubelets {
            client,
            authority,
            running: HashMap::new(),
        };
        let own = Arc::clone(&shared);
        let thread = thread::spawn(move || executor.block_on(Box::pin(kubelets.run(&own))));
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    pub(super) fn add_node(&self, name: &str, entrance: Entrance) {
        lock(&self.shared).nodes.insert(name.into(), entrance);
    }

    pub(super) fn remove_node(&self, name: &str) {
        lock(&self.shared).nodes.remove(name);
    }

    pub(super) fn faults(&self) -> String {
        format!(
            "=== the kubelets' last fault\n{}",
            lock(&self.shared).last_fault
        )
    }
}

impl Drop for PodRunner {
    fn drop(&mut self) {
        lock(&self.shared).is_ending = true;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Kubelets {
    async fn run(mut self, shared: &Mutex<Shared>) {
        let (pods, writer) = reflector::store::<Pod>();
        let ours = watcher::Config::default().labels("app.kubernetes.io/instance");
        let changes = watcher(Api::all(self.client.clone()), ours).default_backoff();
        tokio::spawn(changes.reflect(writer).for_each(async |_| ()));
        while !lock(shared).is_ending {
            let pods = pods.state();
            self.running.retain(|uid, _| {
                pods.iter()
                    .any(|pod| pod.metadata.uid.as_ref() == Some(uid))
            });
            for pod in pods {
                let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
                let entrance = node.and_then(|node| lock(shared).nodes.get(node).cloned());
                if let Some(entrance) = entrance
                    && let Err(error) = self.sync(&pod, &entrance).await
                {
                    lock(shared).last_fault = format!("{}: {error:#}", pod.name_any());
                }
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn sync(&mut self, pod: &Pod, node: &Entrance) -> Result<()> {
        let uid = pod.uid().context("it has no UID")?;
        let name = pod.name_any();
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        if pod.metadata.deletion_timestamp.is_some() {
            self.running.remove(&uid);
            let this_one = Preconditions {
                uid: Some(uid),
                resource_version: None,
            };
            let params = DeleteParams::default()
                .grace_period(0)
                .preconditions(this_one);
            return Ok(api.delete(&name, &params).await.map(drop)?);
        }
        let Some(running) = self.running.get_mut(&uid) else {
            let running = self.start(pod, node).await?;
            self.running.insert(uid, running);
            return Ok(());
        };
        let is_ready = running.process.try_wait()?.is_none()
            && running.ready_file.as_ref().is_none_or(|file| file.exists());
        if running.reported_as_ready != Some(is_ready) {
            let now = k8s_openapi::jiff::Timestamp::now()
                .strftime("%FT%TZ")
                .to_string();
            let status = if is_ready { "True" } else { "False" };
            let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": now});
            let patch =
                Patch::Merge(json!({"status": {"phase": "Running", "conditions": [ready]}}));
            api.patch_status(&name, &PatchParams::default(), &patch)
                .await?;
            running.reported_as_ready = Some(is_ready);
        }
        Ok(())
    }

    async fn start(&self, pod: &Pod, node: &Entrance) -> Result<Running> {
        let spec = pod.spec.as_ref().context("it has no spec")?;
        let container = spec.containers.first().context("it has no container")?;
        let image = container
            .image
            .as_ref()
            .and_then(|image| image.rsplit_once(':'));
        let tag = image.context("its image has no tag")?.1;
        let pulled = node.root.with_file_name("images").join(tag);
        pulled
            .metadata()
            .with_context(|| format!("cannot pull {tag}"))?;

        let namespace = pod.namespace().unwrap_or_default();
        let uid = pod.uid().unwrap_or_default();
        let dir = node.root.join("run/pods").join(&uid);
        fs::create_dir_all(dir.join("state"))?;
        fs::create_dir_all(dir.join("account"))?;
        fs::write(dir.join("account/token"), self.token(pod).await?)?;
        fs::write(dir.join("account/ca.crt"), &self.authority)?;
        fs::write(dir.join("account/namespace"), &namespace)?;

        let mut command = node.command();
        command.args(["unshare", "--mount", "run-pod", &format!("/run/pods/{uid}")]);
        command.arg(format!("/images/{tag}/cri-shim"));
        command.args(container.args.iter().flatten());
        command
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", "6443");
        for variable in container.env.iter().flatten() {
            let field = variable
                .value_from
                .as_ref()
                .and_then(|from| from.field_ref.as_ref());
            let value = match field.map(|field| field.field_path.as_str()) {
                Some("spec.nodeName") => spec.node_name.as_ref(),
                Some("metadata.uid") => Some(&uid),
                Some("metadata.namespace") => Some(&namespace),
                Some("metadata.labels['controller-revision-hash']") => {
                    pod.labels().get("controller-revision-hash")
                }
                _ => variable.value.as_ref(),
            };
            command.env(&variable.name, value.context("it has an unknown variable")?);
        }
        let log = node
            .root
            .join(format!("var/log/{namespace}-{}", container.name));
        let log = File::options().create(true).append(true).open(log)?;
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok(Running {
            process: command.spawn()?,
            ready_file: container
                .readiness_probe
                .as_ref()
                .map(|_| dir.join("state/ready")),
            reported_as_ready: None,
        })
    }

    /// It is bound to the pod, and so names the pod's node.
    async fn token(&self, pod: &Pod) -> Result<String> {
        let bound =
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
        let request: TokenRequest =
            serde_json::from_value(json!({"spec": {"audiences": [], "boundObjectRef": bound}}))?;
        let accounts = Api::<ServiceAccount>::namespaced(
            self.client.clone(),
            &pod.namespace().unwrap_or_default(),
        );
        let account = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.service_account_name.as_ref());
        let params = PostParams::default();
        let answer =
            accounts.create_token_request(account.context("it has no account")?, &params, &request);
        Ok(answer.await?.status.context("there is no token")?.token)
    }
}
