//! The chart's whole life, on a node whose files are written anew at each boot, as on EKS.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, Guest, Handler, PATIENCE, Via};
use cri_shim_integration::registry::Registry;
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

pub(crate) fn whole_life(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let fleet = Fleet { guest, cluster };
    Registry::publish_product(package::image(
        workspace::product("cri-shim")?
            .parent()
            .context("no directory")?,
    )?);
    fleet.sh(BARE_NODE)?;
    guest.write("/etc/systemd/system/nodeadm-config.service", NODEADM)?;
    fleet.sh("systemctl enable nodeadm-config")?;
    let _controllers = cluster.start_controllers()?;
    cluster.kubectl(&["create", "namespace", "tenant-a"])?;
    fleet.create("default", "resident", |_| {})?;
    let resident = fleet.container("default", "resident")?;

    fleet.install_in_audit_mode().context("helm install")?;
    fleet.enforce().context("enforce")?;
    let tenant = fleet.container("tenant-a", "tenant")?;
    fleet.fail_to_upgrade().context("a bad upgrade")?;
    fleet.upgrade(
        &[
            "--set=config.userns.ids_per_pod=131072",
            "--set=config.runtime_endpoint=/run/containerd/containerd.sock",
        ],
        Some("enforce"),
    )?;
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
        let chart = workspace::root()
            .join("packaging/helm/cri-shim")
            .display()
            .to_string();
        self.cluster.helm(
            &[
                &[
                    "upgrade",
                    "--install",
                    "--create-namespace",
                    "--reuse-values",
                    "cri-shim",
                    &chart,
                ],
                args,
            ]
            .concat(),
        )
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

    fn upgrade(&self, args: &[&str], mode: Option<&str>) -> Result<()> {
        self.helm(args)?;
        let rolled_out = self.cluster.kubectl(&[
            "rollout",
            "status",
            "--namespace=cri-shim",
            "--timeout=300s",
            "daemonset/cri-shim",
        ]);
        rolled_out.with_context(|| self.log().unwrap_or_else(|error| format!("{error:#}")))?;
        self.await_label(mode).map(drop)
    }

    fn install_in_audit_mode(&self) -> Result<()> {
        // No controller runs that would lift the second.
        self.cluster.kubectl(&[
            "taint",
            "node",
            "guest",
            "cri-shim/not-ready:NoSchedule",
            "node.kubernetes.io/not-ready-",
        ])?;
        self.create("tenant-a", "early", |spec| {
            spec["nodeName"] = Value::Null;
            spec["hostPID"] = true.into();
        })?;
        let values = "--set=image.repository=registry.test/cri-shim,apiServer.host=10.0.2.2,apiServer.port=6443,config.userns.auto_namespaces={tenant-*,cri-*}";
        self.upgrade(&[values], Some("audit"))?;
        // Only the shim gives this Event, so the taint has kept the pod away until it was there.
        let events = self
            .cluster
            .await_events("tenant-a", "early", "WouldBeRefused")?;
        ensure!(events[0].contains("PID namespace"), "{events:?}");
        ensure!(
            self.container("tenant-a", "early")?.1 == 0,
            "audit mode has changed a pod"
        );
        let pull = ["pull", "registry.test/status/404:1"];
        let pulled = format!("{:?}", self.guest.crictl(Via::Shim, &pull));
        ensure!(pulled.contains("ImageNotFound: "), "a pull says {pulled}");
        self.cluster
            .kubectl(&[
                "delete",
                "pod",
                "--namespace=tenant-a",
                "--grace-period=1",
                "early",
            ])
            .map(drop)
    }

    fn enforce(&self) -> Result<()> {
        self.upgrade(&["--set=mode=enforce"], Some("enforce"))?;
        self.create("tenant-a", "refused", |spec| spec["hostPID"] = true.into())?;
        // Each start records its ids. On containerd 1.7 the volume takes the wrapper.
        self.sh("mkdir -p /opt/local-path-provisioner/pvc-1_tenant-a_data")?;
        self.create("tenant-a", "tenant", |spec| {
            spec["volumes"] = json!([{"name": "data", "hostPath": {"path": "/opt/local-path-provisioner/pvc-1_tenant-a_data"}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
            spec["containers"][0]["command"] = json!(["sh", "-c", format!("cat /proc/self/uid_map >>/data/starts; {}", cri_shim_integration::image::IDLE)]);
        })?;
        ensure!(
            POOL.contains(&self.container("tenant-a", "tenant")?.1),
            "the tenant is not isolated"
        );
        let events = self
            .cluster
            .await_events("tenant-a", "refused", "Refused")?;
        ensure!(events.len() == 1, "{events:?}");
        self.cluster
            .kubectl(&["delete", "pod", "--namespace=tenant-a", "refused"])
            .map(drop)
    }

    fn fail_to_upgrade(&self) -> Result<()> {
        let before = self.guest.read("/etc/cri-shim/config.toml")?;
        self.helm(&["--set=config.runtime_endpoint=/run/nowhere.sock"])?;
        self.await_log("the node was rolled back")?;
        ensure!(
            self.guest.read("/etc/cri-shim/config.toml")? == before,
            "the bad file has stayed"
        );
        let lease = self.cluster.kubectl(&[
            "get",
            "lease",
            "--namespace=cri-shim",
            "cri-shim",
            "--output=json",
        ])?;
        ensure!(
            lease.contains("failed-revision") && lease.contains(r#""holderIdentity": "guest""#),
            "other nodes would go on: {lease}"
        );
        self.await_label(Some("enforce")).map(drop)
    }

    fn reboot(&self) -> Result<()> {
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
        let starts = wait::until("the tenant's restart", PATIENCE, || {
            let starts = self
                .guest
                .read("/opt/local-path-provisioner/pvc-1_tenant-a_data/starts")?;
            (starts.lines().count() > 1)
                .then_some(starts)
                .context("it has started once")
        })?;
        ensure!(
            !starts.contains("4294967295"),
            "the tenant has run as host root: {starts}"
        );
        self.await_label(Some("enforce")).map(drop)
    }

    fn remove(&self) -> Result<()> {
        self.helm(&["--set=uninstall.enabled=true"])?;
        self.await_log("tenant-a/tenant")?;
        self.cluster
            .kubectl(&["delete", "pod", "--namespace=tenant-a", "tenant"])?;
        self.cluster
            .kubectl(&["delete", "pods", "--namespace=cri-shim", "--all"])?;
        // On a slow node the label goes before the removal has ended.
        self.await_log("the shim is not on this node")?;
        self.await_label(None)?;
        self.cluster.helm(&["uninstall", "cri-shim"])?;
        self.sh(
            "cd /etc/eks; for file in $(find etc -type f); do cmp $file /$file; done
            test ! -e /opt/cri-shim/bin; test -z \"$(find /etc/systemd -name '*cri-shim*')\"",
        )
        .map(drop)
    }
}
