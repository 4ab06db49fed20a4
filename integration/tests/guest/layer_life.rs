//! The real kubelet's subPaths on NFS, and the systemd unit of the FUSE layer that serves them.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::{Cluster, Guest, Handler, PATIENCE, nfs};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::settings;

const NAME: &str = "sub-paths";

pub(crate) fn sub_paths_share_one_confined_unit(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let export = nfs::export(guest, NAME, false)?;
    let files = r#"cd "$0"; mkdir -p 'v a r/run'; mkfifo 'v a r/run/pipe'; echo old >settings"#;
    guest.run(&["sh", "-c", files, &export])?;
    let policy =
        |config: &str| config.replace("[userns]", "[userns]\nauto_namespaces = ['default']");
    settings::SHIM.while_changed(guest, policy, || {
        cluster.create(&manifest(&export))?;
        cluster.wait_for(&format!("pod/{NAME}"), Cluster::is_ready)?;
        wait::until("the message through the FIFO", PATIENCE, || {
            let settings = guest.read(&format!("{export}/settings"))?;
            ensure!(settings.trim() == "old\nhello", "{settings}");
            Ok(())
        })?;
        check_unit(guest)?;
        cluster.kubectl(&["delete", "pod", "--timeout=300s", NAME])
    })?;
    wait::until("the kubelet's unmounts", PATIENCE, || {
        let mounts = guest.read("/proc/1/mounts")?;
        let is_left = mounts.contains(&export) || mounts.contains("fuse.cri-shim");
        ensure!(!is_left, "{mounts}");
        ensure!(units(guest)?.is_empty(), "the unit is left");
        Ok(())
    })?;
    let journal = guest.run(&["journalctl", "--unit=kubelet", "--output=cat"])?;
    let is_busy = |line: &&str| line.contains("volume-subpaths") && line.contains("busy");
    let busy = journal.lines().find(is_busy);
    ensure!(busy.is_none(), "{busy:?}");
    Ok(())
}

/// The writer has the whole volume. The reader has a directory of it, and a single file.
fn manifest(export: &str) -> Value {
    let mut pod = Cluster::pod(NAME, Handler::Plain);
    let container = |name: &str, script: &str, mounts: Value| {
        let mut container = pod["spec"]["containers"][0].clone();
        container["name"] = name.into();
        container["command"] = json!(["sh", "-c", format!("{script}; exec sleep 3600")]);
        container["volumeMounts"] = mounts;
        container
    };
    let part = |path: &str, sub: &str| json!({"name": "data", "mountPath": path, "subPath": sub});
    let parts = json!([part("/pipes", "v a r/run"), part("/settings", "settings")]);
    let whole = json!([part("/data", "")]);
    let containers = json!([
        container("reader", "cat /pipes/pipe >>/settings", parts),
        container("writer", "echo hello >'/data/v a r/run/pipe'", whole),
    ]);
    pod["spec"]["containers"] = containers;
    pod["spec"]["volumes"] =
        json!([{"name": "data", "nfs": {"server": "127.0.0.1", "path": export}}]);
    pod
}

fn units(guest: &Guest) -> Result<Vec<String>> {
    let list = guest.run(&[
        "systemctl",
        "list-units",
        "--plain",
        "--no-legend",
        "cri-shim-volume-*",
    ])?;
    let name = |line: &str| line.split(' ').next().map(str::to_owned);
    Ok(list.lines().filter_map(name).collect())
}

fn check_unit(guest: &Guest) -> Result<()> {
    let units = units(guest)?;
    ensure!(units.len() == 1, "the pod's layers are {units:?}");
    let unit = units.first().context("no unit")?;
    let main_pid = || guest.run(&["systemctl", "show", "--value", "--property=MainPID", unit]);
    let pid = main_pid()?;
    let script = r#"cd "/sys/fs/cgroup/system.slice/$0"
        echo $(cat memory.high memory.max pids.max) $(grep 'open files' "/proc/$1/limits")"#;
    let limits = guest.run(&["sh", "-c", script, unit, &pid])?;
    let expected = format!(
        "{} {} 1280 Max open files 524288 524288 files",
        768 << 20,
        1 << 30
    );
    ensure!(limits == expected, "{limits}");

    // What needrestart would do after an upgrade, if the package did not tell it to leave these.
    ensure!(guest.run(&["systemctl", "restart", unit]).is_err());
    ensure!(main_pid()? == pid, "the layer was restarted");
    let rule = "dpkg-deb --fsys-tarfile /usr/local/packages/cri-shim_*.deb \
                | tar -xO ./etc/needrestart/conf.d/cri-shim.conf";
    let rule = guest.run(&["sh", "-c", rule])?;
    let verdict = "; print map { $nrconf{override_rc}{$_} } grep { $ARGV[0] =~ $_ } keys %{$nrconf{override_rc}}";
    let restarts = guest.run(&["perl", "-e", &(rule + verdict), unit])?;
    ensure!(restarts == "0", "needrestart's rule gives {restarts:?}");
    Ok(())
}
