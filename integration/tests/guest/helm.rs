//! The chart's whole life, on a node whose files are written anew at each boot, as on EKS.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::control_plane::chart;
use cri_shim_integration::guest::{Cluster, Guest, Handler, PATIENCE, Via};
use cri_shim_integration::image::IDLE;
use cri_shim_integration::process::Run;
use cri_shim_integration::registry::Registry;
use cri_shim_integration::tools::old_releases::OldRelease;
use cri_shim_integration::{package, wait, workspace};
use serde_json::{Value, json};

use crate::kubelet::POOL;

/// The node as it is without the shim, whichever checks have run before.
const BARE_NODE: &str = "sed -i /^PartOf/d /etc/systemd/system/kubelet.service
    systemctl daemon-reload
    if [ -e /usr/bin/cri-shim ]; then cri-shim uninstall --force; fi
    rm -rf /usr/bin/cri-shim* /usr/lib/systemd/system/cri-shim.* /etc/cri-shim/config.toml /var/lib/cri-shim
    printf '[Unit]\\nRequires=containerd.service\\n' >>/etc/systemd/system/kubelet.service
    mkdir -p /etc/eks; cp --parents /etc/containerd/config.toml /etc/kubernetes/kubelet.yaml /etc/crictl.yaml /etc/eks
    systemctl daemon-reload";
const NODEADM: &str = "[Service]\nType=oneshot\nExecStart=/bin/cp -r /etc/eks/etc /\n[Install]\nWantedBy=multi-user.target\n";

struct Fleet<'a> {
    guest: &'a Guest,
    cluster: &'a Cluster,
}

/// Each tenant's volume has a line for each start of its container, with its ids.
const TENANTS: [&str; 2] = ["tenant-a", "shop"];
/// The guest's pod network has no route to the API server.
const FOR_THE_GUEST: &str = "--set=apiServer.host=10.0.2.2,apiServer.port=6443";
const OWN_IMAGE: &str = "--set=image.repository=registry.test/cri-shim,controller.hostNetwork=true,rollout.canarySeconds=1";
const PATTERNS: &str = "--set=config.userns.auto_namespaces={tenant-*,cri-*}";

pub(crate) fn whole_life(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let fleet = Fleet { guest, cluster };
    let own = workspace::product("cri-shim")?;
    Registry::publish_products([
        (
            "cri-shim",
            package::image(own.parent().context("no directory")?)?,
        ),
        (
            "old-cri-shim",
            package::image(&OldRelease::Format2.bin_dir()?)?,
        ),
    ]);
    fleet.sh(BARE_NODE)?;
    guest.write("/etc/systemd/system/nodeadm-config.service", NODEADM)?;
    fleet.sh("systemctl enable nodeadm-config")?;
    let _controllers = cluster.start_controllers()?;
    cluster.kubectl(&["create", "namespace", "tenant-a"])?;
    fleet.create("default", "resident", |_| {})?;
    let resident = fleet.container("default", "resident")?;

    fleet.install_in_audit_mode().context("helm install")?;
    fleet.helm(&["--set=uninstall.enabled=true"])?;
    fleet.await_removal().context("the first removal")?;

    fleet.install_old_chart().context("the old chart")?;
    let tenant = fleet.container("tenant-a", "tenant")?;
    fleet.upgrade(&[OWN_IMAGE])?;
    fleet
        .await_condition("tenant-a", "tenant", tenant.1)
        .context("the upgrade")?;
    fleet.label_a_namespace().context("the label")?;
    fleet.fail_to_upgrade().context("a bad upgrade")?;
    fleet.upgrade(&[
        "--set=config.userns.ids_per_pod=131072",
        "--set=config.runtime_endpoint=/run/containerd/containerd.sock",
    ])?;
    fleet.await_status("2 isolated, 0 host root, 0 unproven")?;
    fleet.sh("grep -q 'ids_per_pod = 131072$' /etc/cri-shim/config.toml")?;
    let now = [
        fleet.container("default", "resident")?,
        fleet.container("tenant-a", "tenant")?,
    ];
    ensure!(now == [resident, tenant], "a container was restarted");

    fleet.reboot().context("the reboot")?;
    let resident = fleet.container("default", "resident")?;
    fleet.remove().context("the removal")?;
    ensure!(
        fleet.container("default", "resident")? == resident,
        "the removal restarted a container"
    );
    Ok(())
}

fn volume_of(namespace: &str) -> String {
    format!("/opt/local-path-provisioner/pvc-1_{namespace}_data")
}

impl Fleet<'_> {
    fn sh(&self, script: &str) -> Result<String> {
        self.guest.run(&["sh", "-ec", script])
    }

    fn create(&self, namespace: &str, name: &str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let mut pod = Cluster::pod(name, Handler::Plain);
        pod["metadata"]["namespace"] = namespace.into();
        edit(&mut pod["spec"]);
        self.cluster.create(&pod)
    }

    /// The id and the host uid of a pod's running container.
    fn container(&self, namespace: &str, name: &str) -> Result<(String, u64)> {
        wait::until(name, PATIENCE, || {
            let path = "--output=jsonpath={.status.containerStatuses[0].containerID}";
            let id = self
                .cluster
                .kubectl(&["get", "pod", "--namespace", namespace, name, path])?;
            let pid = self
                .guest
                .pid_of(id.strip_prefix("containerd://").context("no container")?)?;
            Ok((id, self.sh(&format!("stat -c %u /proc/{pid}"))?.parse()?))
        })
    }

    fn helm(&self, args: &[&str]) -> Result<String> {
        self.helm_with(&chart(), args)
    }

    fn helm_with(&self, chart: &str, args: &[&str]) -> Result<String> {
        let upgrade = [
            "upgrade",
            "--install",
            "--create-namespace",
            "--reuse-values",
            "cri-shim",
            chart,
        ];
        self.cluster.helm(&[&upgrade, args].concat())
    }

    fn log(&self) -> Result<String> {
        self.cluster
            .kubectl(&["logs", "--namespace=cri-shim", "daemonset/cri-shim"])
    }

    fn await_log(&self, words: &str) -> Result<()> {
        wait::until(words, PATIENCE, || {
            self.log()
                .and_then(|log| log.contains(words).then_some(()).context(log))
        })
    }

    fn await_label(&self, mode: Option<&str>) -> Result<Value> {
        self.cluster
            .wait_for_node(|node| node["metadata"]["labels"]["cri-shim/mode"].as_str() == mode)
    }

    /// Waits until `cluster status` finds nothing amiss, and says these words.
    fn await_status(&self, words: &str) -> Result<()> {
        let settled = wait::until(words, PATIENCE, || {
            let mut status = Command::new(workspace::product("cri-shim")?);
            status
                .args(["cluster", "status", "--kubeconfig"])
                .arg(self.cluster.kubeconfig());
            let text = status.read()?;
            ensure!(text.contains(words) && text.contains(" ready "), text);
            Ok(())
        });
        settled.with_context(|| self.log().unwrap_or_else(|error| format!("{error:#}")))
    }

    fn upgrade(&self, args: &[&str]) -> Result<()> {
        self.helm(args)?;
        self.await_status(env!("CARGO_PKG_VERSION"))
    }

    /// It must name the ids that the kernel shows.
    fn await_condition(&self, namespace: &str, name: &str, host_uid: u64) -> Result<()> {
        ensure!(POOL.contains(&host_uid), "{name} is not isolated");
        let is_it = |condition: &Value| {
            let message = condition["message"].as_str().unwrap_or_default();
            condition["type"] == "cri-shim/Isolated"
                && condition["status"] == "True"
                && message.starts_with(&format!("host uids {host_uid}:"))
        };
        let has_it = |pod: &Value| {
            pod["status"]["conditions"]
                .as_array()
                .is_some_and(|all| all.iter().any(is_it))
        };
        self.cluster
            .wait_for(&format!("pod/{name} --namespace={namespace}"), has_it)
            .map(drop)
    }

    fn install_in_audit_mode(&self) -> Result<()> {
        self.cluster
            .kubectl(&["taint", "node", "guest", "cri-shim/not-ready:NoSchedule"])?;
        self.create("tenant-a", "early", |spec| {
            spec["nodeName"] = Value::Null;
            spec["hostPID"] = true.into();
        })?;
        self.helm(&[OWN_IMAGE, FOR_THE_GUEST, PATTERNS])?;
        self.await_label(Some("audit"))?;
        // Only the shim gives this Event, so the taint has kept the pod away until it was there.
        let events = self
            .cluster
            .await_events("tenant-a", "early", "WouldBeRefused")?;
        ensure!(events[0].contains("PID namespace"), "{events:?}");
        ensure!(
            self.container("tenant-a", "early")?.1 == 0,
            "audit mode has changed a pod"
        );
        let is_audited = |pod: &Value| pod["status"]["conditions"].to_string().contains("Audited");
        self.cluster
            .wait_for("pod/early --namespace=tenant-a", is_audited)?;
        let pull = ["pull", "registry.test/status/404:1"];
        let pulled = format!("{:?}", self.guest.crictl(Via::Shim, &pull));
        ensure!(pulled.contains("ImageNotFound: "), "a pull says {pulled}");
        let delete = [
            "delete",
            "pod",
            "--namespace=tenant-a",
            "--grace-period=1",
            "early",
        ];
        self.cluster.kubectl(&delete).map(drop)
    }

    fn install_old_chart(&self) -> Result<()> {
        let chart = OldRelease::Format2.chart()?.display().to_string();
        let own = "--set=image.repository=registry.test/old-cri-shim,mode=enforce";
        self.helm_with(&chart, &[own, FOR_THE_GUEST, PATTERNS])?;
        self.await_label(Some("enforce"))?;
        self.await_log("the kubelet calls through the shim")?;
        self.sh(&format!("mkdir -p {}", TENANTS.map(volume_of).join(" ")))?;
        self.create_tenant("tenant-a")
    }

    /// On containerd 1.7 its volume takes the wrapper.
    fn create_tenant(&self, namespace: &str) -> Result<()> {
        self.create(namespace, "tenant", |spec| {
            spec["nodeName"] = Value::Null;
            spec["volumes"] = json!([{"name": "data", "hostPath": {"path": volume_of(namespace)}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
            spec["containers"][0]["command"] = json!([
                "sh",
                "-c",
                format!("cat /proc/self/uid_map >>/data/starts; {IDLE}")
            ]);
        })
    }

    fn label_a_namespace(&self) -> Result<()> {
        let metadata = json!({"name": "shop", "labels": {"cri-shim/userns": "enforce"}});
        self.cluster
            .create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))?;
        self.create_tenant("shop")?;
        self.await_condition("shop", "tenant", self.container("shop", "tenant")?.1)?;
        let denied = self.create("shop", "denied", |spec| spec["hostPID"] = true.into());
        ensure!(
            format!("{denied:?}").contains("cannot have hostPID"),
            "{denied:?}"
        );
        // Only the node knows that this is another namespace's volume.
        self.create("shop", "refused", |spec| {
            spec["volumes"] =
                json!([{"name": "data", "hostPath": {"path": volume_of("tenant-a")}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
        })?;
        let events = self.cluster.await_events("shop", "refused", "Refused")?;
        ensure!(events.len() == 1, "{events:?}");
        self.cluster
            .kubectl(&["delete", "pod", "--namespace=shop", "refused"])
            .map(drop)
    }

    fn fail_to_upgrade(&self) -> Result<()> {
        let before = self.guest.read("/etc/cri-shim/config.toml")?;
        self.helm(&["--set=config.runtime_endpoint=/run/nowhere.sock"])?;
        let halt = self
            .cluster
            .await_events("cri-shim", "cri-shim", "RolloutHalted")?;
        ensure!(halt[0].contains("the node was rolled back"), "{halt:?}");
        ensure!(
            self.guest.read("/etc/cri-shim/config.toml")? == before,
            "the bad file has stayed"
        );
        self.await_label(Some("enforce")).map(drop)
    }

    fn reboot(&self) -> Result<()> {
        self.cluster.stop_api_server()?;
        self.guest.reboot()?;
        self.sh("systemctl start nodeadm-config; ! grep cri-shim /etc/kubernetes/kubelet.yaml /etc/containerd/config.toml")?;
        // What the kubelet's drop-in cannot repair must keep the kubelet down.
        self.sh(
            "systemctl start containerd; mount --bind -o ro /etc/kubernetes /etc/kubernetes; ! systemctl start kubelet",
        )?;
        self.sh("journalctl -u kubelet | grep -q 'the kubelet must not start'; systemctl stop kubelet; umount /etc/kubernetes")?;
        // So must the loss of the program.
        self.sh("mv /opt/cri-shim/bin/cri-shim /opt/cri-shim/gone; systemctl reset-failed; ! systemctl start kubelet")?;
        wait::until("the reason in the journal", PATIENCE, || {
            self.sh(
                "journalctl | grep -q 'must not start, since /opt/cri-shim/bin/cri-shim is gone'",
            )
        })?;
        self.sh("systemctl stop kubelet; mv /opt/cri-shim/gone /opt/cri-shim/bin/cri-shim")?;
        self.sh("systemctl reset-failed; systemctl start kubelet")?;

        // The kubelet has no pods until the API server is back, so crictl shows what they would get.
        for (namespace, words) in [
            ("shop", "shares the node's PID namespace"),
            ("new", "cannot be asked"),
        ] {
            let pod = json!({
                "metadata": {"name": "probe", "namespace": namespace, "uid": "probe"},
                "linux": {"security_context": {"namespace_options": {"pid": 2}}},
            });
            self.guest.write("/run/probe.json", &pod.to_string())?;
            let answer = format!(
                "{:?}",
                self.guest.crictl(Via::Shim, &["runp", "/run/probe.json"])
            );
            ensure!(answer.contains(words), "in {namespace}: {answer}");
        }
        self.cluster.start_api_server()?;
        for namespace in TENANTS {
            let starts = wait::until("the tenant's restart", PATIENCE, || {
                let starts = self
                    .guest
                    .read(&format!("{}/starts", volume_of(namespace)))?;
                (starts.lines().count() > 1)
                    .then_some(starts)
                    .context("it has started once")
            })?;
            ensure!(
                !starts.contains("4294967295"),
                "{namespace} has run as host root: {starts}"
            );
        }
        self.await_status("2 isolated, 0 host root, 0 unproven")
    }

    fn remove(&self) -> Result<()> {
        self.helm(&["--set=uninstall.enabled=true"])?;
        self.await_log("tenant-a/tenant")?;
        for namespace in TENANTS {
            self.cluster
                .kubectl(&["delete", "pod", "--namespace", namespace, "tenant"])?;
        }
        let manager = "--selector=app.kubernetes.io/name=cri-shim";
        self.cluster
            .kubectl(&["delete", "pods", "--namespace=cri-shim", manager])?;
        self.await_removal()
    }

    fn await_removal(&self) -> Result<()> {
        self.await_log("the shim is not on this node")?;
        self.cluster.wait_for_node(|node| {
            let marks = [
                &node["metadata"]["labels"],
                &node["metadata"]["annotations"],
                &node["spec"],
            ];
            !json!(marks).to_string().contains("cri-shim")
        })?;
        self.cluster.helm(&["uninstall", "cri-shim"])?;
        self.cluster.wait_for("pods --namespace=cri-shim", |pods| {
            pods["items"] == json!([])
        })?;
        self.sh(
            "cd /etc/eks; for file in $(find etc -type f); do cmp $file /$file; done
            test ! -e /opt/cri-shim/bin; test -z \"$(find /etc/systemd -name '*cri-shim*')\"",
        )
        .map(drop)
    }
}
