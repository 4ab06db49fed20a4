//! The package's whole life on a node that already runs pods. It comes last: it removes the shim.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, Guest, Handler, Limits, PATIENCE, SHIM_SOCKET, Via};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::{doctor, kubelet, units};

const INSTALL_PACKAGE: &str = "dpkg --install /usr/local/packages/cri-shim_*.deb";
const EDITED_FILES: &str = "cd /etc && set -- containerd/config.toml kubernetes/kubelet.yaml \
    crictl.yaml && stat -c '%n %a %U' \"$@\" && cat \"$@\" && find systemd -name 'cri-shim*'";
const CONFIG: &str = "metrics_address = '127.0.0.1:9746'\n[userns]\npool = '2097152:7208960'\n[cpu]\nreserved = '0-1'\n";

struct Scenario<'a> {
    guest: &'a Guest,
    cluster: &'a Cluster,
    /// When the node became Ready, and the container that nothing may touch.
    calm: Value,
    files: String,
}

pub(crate) fn whole_life(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let mut node = Scenario {
        guest,
        cluster,
        calm: Value::Null,
        files: String::new(),
    };
    node.force_out_a_broken_shim()?;
    let old = node.run_pod("old", json!({}))?;
    node.run_pod("bystander", json!({}))?;
    (node.calm, node.files) = (node.witnesses()?, node.sh(EDITED_FILES)?);
    ensure!(Limits::of(guest, old)?.cpus == "0-3", "the shim still acts");

    node.step("the package alone", Scenario::add_package)?;
    node.step("a failed install", Scenario::fail_to_install)?;
    node.step("install", Scenario::install)?;
    node.step("new pods", Scenario::edit_new_pods)?;
    node.step("20 kills", Scenario::kill_the_service)?;
    node.step("a reinstall", Scenario::reinstall_package)?;
    node.step("an old pod's restart", |node| node.restart_old_pod(old))?;
    let fields_with_shim = node.stats_fields()?;
    node.step("a refused uninstall", Scenario::fail_to_uninstall)?;
    node.step("uninstall", Scenario::uninstall)?;
    // A kubelet that has just started needs a few samples to have every field.
    wait::until("the same statistics without the shim", PATIENCE, || {
        let fields = node.stats_fields()?;
        let differing = Vec::from_iter(fields.symmetric_difference(&fields_with_shim));
        ensure!(differing.is_empty(), "only one side has {differing:?}");
        Ok(())
    })?;
    node.step("the shim's pod afterwards", Scenario::use_pod_left_behind)
}

impl Scenario<'_> {
    fn sh(&self, script: &str) -> Result<String> {
        self.guest.run(&["sh", "-ec", script])
    }

    /// The output of a script that must exit with `code`.
    fn sh_failing(&self, code: u8, script: &str) -> Result<String> {
        self.sh(&format!(
            "code=0; {script} 2>&1 || code=$?; [ $code = {code} ]"
        ))
    }

    fn run_pod(&self, name: &str, annotations: Value) -> Result<u64> {
        let mut pod = Cluster::pod(name, Handler::Plain);
        pod["metadata"]["annotations"] = annotations;
        kubelet::run(self.guest, self.cluster, name, &pod)
    }

    /// The time of the Ready condition changes however briefly the node leaves it.
    fn witnesses(&self) -> Result<Value> {
        let node = self.cluster.wait_for_node(|_| true)?;
        let mut conditions = node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready");
        let ready = ready.context("the node has no Ready condition")?;
        let pod = self.cluster.wait_for("pod/bystander", |_| true)?;
        let container = &pod["status"]["containerStatuses"][0];
        Ok(json!({
            "ready": [ready["status"], ready["lastTransitionTime"]],
            "bystander": [container["containerID"], container["state"], container["restartCount"]],
        }))
    }

    fn step(&self, name: &str, step: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        step(self).with_context(|| name.to_owned())?;
        let (now, before) = (self.witnesses()?, &self.calm);
        ensure!(now == *before, "{name} turned {before} into {now}");
        Ok(())
    }

    fn expect_files_as_they_were(&self) -> Result<()> {
        let files = self.sh(EDITED_FILES)?;
        ensure!(files == self.files, "the files are now:\n{files}");
        Ok(())
    }

    fn expect_restarts(&self, name: &str, wanted: u8) -> Result<()> {
        let pod = (self.cluster).wait_for(&format!("pod/{name}"), Cluster::is_ready)?;
        let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
        ensure!(*restarts == wanted, "{name} restarted {restarts} times");
        Ok(())
    }

    /// The boot installs the shim by hand, so there is no record. The service cannot start, and a
    /// pod depends on it.
    fn force_out_a_broken_shim(&self) -> Result<()> {
        let mut pod = Cluster::pod("forced", Handler::Wrapped);
        pod["metadata"]["annotations"] = json!({"cri-shim/userns": "auto"});
        kubelet::run(self.guest, self.cluster, "forced", &pod)?;
        // As on a real node, the kubelet does not restart with containerd.
        let report = self.sh("sed -i /^PartOf/d /etc/systemd/system/kubelet.service
             systemctl daemon-reload
             echo typo > /etc/cri-shim/config.toml; rm -r /var/lib/cri-shim
             systemctl kill --signal=KILL cri-shim
             cri-shim uninstall --force")?;
        ensure!(report.contains("default/forced"), "it says {report}");
        self.cluster.delete_pod("forced")?;
        self.sh(
            "rm -r /usr/bin/cri-shim* /usr/lib/systemd/system/cri-shim.* /etc/cri-shim
             ! grep -r cri-shim /etc/containerd /etc/kubernetes",
        )?;
        Ok(())
    }

    fn add_package(&self) -> Result<()> {
        self.sh(INSTALL_PACKAGE)?;
        self.sh(&format!("test ! -e {SHIM_SOCKET}"))?;
        self.guest.write("/etc/cri-shim/config.toml", CONFIG)?;
        let preview = self.sh("cri-shim install --dry-run")?;
        ensure!(preview.contains("restart kubelet.service (dry run)"));
        self.expect_files_as_they_were()
    }

    fn fail_to_install(&self) -> Result<()> {
        let drop_in = "/etc/systemd/system/containerd.service.d/refuse.conf";
        let refuse = "ExecStartPre=/bin/sh -c '! grep cri-shim /etc/containerd/config.toml'";
        self.guest
            .write(drop_in, &format!("[Service]\n{refuse}\n"))?;
        let output = self.sh_failing(1, "cri-shim install")?;
        ensure!(output.ends_with("Everything was rolled back."), "{output}");
        self.guest.crictl(Via::Direct, &["version"])?;
        self.sh(&format!("rm {drop_in}; test ! -e {SHIM_SOCKET}"))?;
        self.expect_files_as_they_were()
    }

    fn install(&self) -> Result<()> {
        self.sh("cri-shim install")?;
        let again = self.sh("cri-shim install")?;
        ensure!(again == "Nothing to change.", "a second run: {again}");
        let diagnosis = doctor::diagnose(self.guest, "true")?;
        let is_clean = diagnosis.checks().all(|check| check["status"] == "ok");
        ensure!(is_clean, "doctor says {:#}", diagnosis.0);
        diagnosis.expect("wrapper", "ok", "runc, wrapped, wrapped-crun")
    }

    fn edit_new_pods(&self) -> Result<()> {
        let cpus = Limits::of(self.guest, self.run_pod("edited", json!({}))?)?.cpus;
        ensure!(cpus == "2-3", "the new pod runs on CPUs {cpus}");
        // On containerd 1.7 its volumes take the wrapper.
        let pid = self.run_pod("isolated", json!({"cri-shim/userns": "auto"}))?;
        let owner = self.sh(&format!("stat -c %u /proc/{pid}"))?;
        ensure!(owner == "2097152", "the isolated pod runs as {owner}");
        Ok(())
    }

    /// Each new process lives until the kubelet has asked it for the runtime's health.
    fn kill_the_service(&self) -> Result<()> {
        let mut processes = BTreeSet::new();
        for _ in 0..20 {
            processes.insert(self.sh(
                "pid=$(systemctl show --value --property MainPID cri-shim)
                 [ $pid != 0 ]; kill -KILL $pid; echo $pid
                 while [ -e /proc/$pid ]; do sleep 0.1; done",
            )?);
            wait::until("the kubelet's Status call", PATIENCE, || {
                let metrics = units::metrics(self.guest)?;
                ensure!(metrics.contains(r#"calls_total{method="Status",code="OK"}"#));
                Ok(())
            })?;
        }
        ensure!(processes.len() == 20, "only {processes:?} were killed");
        Ok(())
    }

    fn reinstall_package(&self) -> Result<()> {
        let identity = format!("systemctl show -p MainPID cri-shim; stat -c '%i %y' {SHIM_SOCKET}");
        let before = self.sh(&identity)?;
        self.sh(INSTALL_PACKAGE)?;
        let after = self.sh(&identity)?;
        let same = before.lines().zip(after.lines()).map(|(a, b)| a == b);
        ensure!(
            same.eq([false, true]),
            "the process must change and the socket stay: {before}, then {after}"
        );
        Ok(())
    }

    /// Its sandbox predates the wrapper.
    fn restart_old_pod(&self, pid: u64) -> Result<()> {
        self.sh(&format!("kill -KILL {pid}"))?;
        self.cluster.wait_for("pod/old", |pod| {
            pod["status"]["containerStatuses"][0]["restartCount"] == 1 && Cluster::is_ready(pod)
        })?;
        let look = [
            "exec",
            "old",
            "--",
            "grep",
            "Cpus_allowed_list",
            "/proc/1/status",
        ];
        let cpus = self.cluster.kubectl(&look)?;
        ensure!(cpus.ends_with("2-3"), "the new container has {cpus}");
        Ok(())
    }

    fn fail_to_uninstall(&self) -> Result<()> {
        let installed = self.sh(EDITED_FILES)?;
        for (code, command) in [(3, "cri-shim uninstall"), (1, "dpkg --remove cri-shim")] {
            let output = self.sh_failing(code, command)?;
            let pods = Vec::from_iter(output.lines().filter(|line| line.starts_with("default/")));
            ensure!(
                matches!(pods[..], [pod] if pod.contains("isolated") && pod.contains("host root")),
                "{command}: {output}"
            );
        }
        ensure!(self.sh(EDITED_FILES)? == installed, "a refusal edits files");
        self.guest.crictl(Via::Shim, &["version"]).map(drop)
    }

    fn uninstall(&self) -> Result<()> {
        self.expect_restarts("isolated", 0)?;
        self.cluster.delete_pod("isolated")?;
        self.sh("cri-shim uninstall")?;
        self.expect_files_as_they_were()?;
        self.sh(&format!(
            "dpkg --purge cri-shim; test ! -e /usr/bin/cri-shim-oci; test ! -e {SHIM_SOCKET}"
        ))?;
        Ok(())
    }

    /// Its containers still call the wrapper's link.
    fn use_pod_left_behind(&self) -> Result<()> {
        self.expect_restarts("edited", 0)?;
        self.expect_restarts("old", 1)?;
        let hostname = self
            .cluster
            .kubectl(&["exec", "edited", "--", "hostname"])?;
        ensure!(hostname == "edited", "exec printed {hostname:?}");
        self.cluster.delete_pod("edited")
    }

    /// The path of every field that the kubelet reports for the node and for the bystander.
    fn stats_fields(&self) -> Result<BTreeSet<String>> {
        fn collect(path: String, value: &Value, fields: &mut BTreeSet<String>) {
            for (key, value) in value.as_object().into_iter().flatten() {
                collect(format!("{path}.{key}"), value, fields);
            }
            for item in value.as_array().into_iter().flatten() {
                collect(path.clone(), item, fields);
            }
            fields.insert(path);
        }
        wait::until("the bystander's statistics", PATIENCE, || {
            let path = "/api/v1/nodes/guest/proxy/stats/summary";
            let mut summary: Value = self.cluster.kubectl(&["get", "--raw", path])?.parse()?;
            let pods = summary["pods"]
                .as_array_mut()
                .context("there are no pods")?;
            pods.retain(|pod| pod["podRef"]["name"] == "bystander");
            let mut fields = BTreeSet::new();
            collect(String::new(), &summary, &mut fields);
            for field in ["cpu.usageNanoCores", "rootfs.usedBytes"] {
                let path = format!(".pods.containers.{field}");
                ensure!(fields.contains(&path), "{path} is missing");
            }
            Ok(fields)
        })
    }
}
