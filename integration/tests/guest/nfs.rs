//! An unchanged PostgreSQL pod on the kernel's NFS server: before the policy, under it and after it.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::nfs::{self, POSTGRES_BIN};
use cri_shim_integration::guest::{Cluster, Guest, Handler, PATIENCE};
use cri_shim_integration::wait;
use serde_json::{Value, json};

use crate::kubelet::POOL;
use crate::settings;

/// pgbench's own tables, of a size that an emulated CPU fills quickly.
const TABLES: &str = "create table pgbench_branches as select 1 bid, 0 bbalance; \
    create table pgbench_tellers as select generate_series(1, 10) tid, 0 tbalance; \
    create table pgbench_accounts as select generate_series(1, 100000, 20) aid, 0 abalance; \
    create index on pgbench_accounts (aid); \
    create table pgbench_history (tid int, bid int, aid int, delta int, mtime timestamp)";

struct Database<'a> {
    guest: &'a Guest,
    cluster: &'a Cluster,
    name: String,
    export: String,
    address: String,
    /// The transactions that a client was told are committed.
    committed: u64,
}

pub(crate) fn postgres_keeps_every_commit(guest: &Guest, cluster: &Cluster) -> Result<()> {
    let kinds = [("3", false), ("3", true), ("4.2", false), ("4.2", true)];
    let all = kinds
        .into_iter()
        .map(|(version, squashes_root)| Database::new(guest, cluster, version, squashes_root));
    let all = &mut all.collect::<Result<Vec<_>>>()?;

    live(all, false, |all| {
        all.iter_mut()
            .try_for_each(|database| database.query(TABLES).and_then(|_| database.transact()))
    })?;
    let policy =
        |config: &str| config.replace("[userns]", "[userns]\nauto_namespaces = ['default']");
    settings::SHIM.while_changed(guest, policy, || live(all, true, survive_kills))?;
    live(all, false, |all| {
        all.iter_mut().try_for_each(Database::transact)
    })?;

    for database in all {
        let strangers = guest.run(&[
            "find",
            &format!("{}/pg", database.export),
            "-not",
            "-uid",
            "999",
        ])?;
        ensure!(
            strangers.is_empty(),
            "on the server, these are not 999's: {strangers}"
        );
    }
    Ok(())
}

/// Runs the pods, does `work`, and deletes them.
fn live(
    all: &mut [Database],
    is_isolated: bool,
    work: impl FnOnce(&mut [Database]) -> Result<()>,
) -> Result<()> {
    let (guest, cluster) = (all[0].guest, all[0].cluster);
    all.iter()
        .try_for_each(|database| cluster.create(&database.manifest()))?;
    all.iter_mut()
        .try_for_each(|database| database.await_start(0, is_isolated))?;
    work(all)?;
    let names = Vec::from_iter(all.iter().map(|database| database.name.as_str()));
    cluster.kubectl(&[&["delete", "pod", "--timeout=300s"], &names[..]].concat())?;
    wait::until("the kubelet's unmounts", PATIENCE, || {
        let mounts = guest.read("/proc/1/mounts")?;
        ensure!(
            !mounts.contains(":/srv/nfs") && !mounts.contains("fuse.cri-shim"),
            "{mounts}"
        );
        Ok(())
    })
}

fn survive_kills(all: &mut [Database]) -> Result<()> {
    let guest = all[0].guest;
    let runs = all.iter().map(|database| {
        guest.start(&["sh", "-c", &format!("{} -T 280; true", database.pgbench())])
    });
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let all_progress = || {
        all.iter().try_for_each(|database| {
            let before = database.history()?;
            wait::until("pgbench", PATIENCE, || {
                database
                    .history()
                    .and_then(|now| (now > before).then_some(()).context("no progress"))
            })
        })
    };
    all_progress()?;
    guest.run(&["systemctl", "kill", "--signal=KILL", "cri-shim.service"])?;
    all_progress()?;
    guest.run(&[
        "systemctl",
        "kill",
        "--signal=KILL",
        "--kill-whom=main",
        "cri-shim-volume-*",
    ])?;
    for (database, run) in all.iter_mut().zip(runs) {
        database.committed += processed(&guest.finish(run)?)?;
        database.await_start(1, true)?;
        database.transact()?;
    }
    Ok(())
}

fn processed(report: &str) -> Result<u64> {
    let rest = report
        .split_once("actually processed: ")
        .with_context(|| format!("pgbench printed {report:?}"))?
        .1;
    Ok(rest
        .split(|c: char| !c.is_ascii_digit())
        .next()
        .unwrap_or_default()
        .parse()?)
}

impl<'a> Database<'a> {
    fn new(
        guest: &'a Guest,
        cluster: &'a Cluster,
        version: &str,
        squashes_root: bool,
    ) -> Result<Self> {
        let name = format!(
            "nfs{}-{}",
            &version[..1],
            if squashes_root { "squashed" } else { "trusted" }
        );
        let export = nfs::export(guest, &name, squashes_root)?;
        nfs::new_database(guest, &format!("{export}/pg"))?;
        cluster.bind_claim(&name, json!({"nfs": {"server": "127.0.0.1", "path": export}, "mountOptions": [format!("vers={version}")]}))?;
        Ok(Self {
            guest,
            cluster,
            name,
            export,
            address: String::new(),
            committed: 0,
        })
    }

    /// No registry here has PostgreSQL, so the pod runs the guest's own programs.
    fn manifest(&self) -> Value {
        let mut pod = Cluster::pod(&self.name, Handler::Plain);
        let spec = &mut pod["spec"];
        spec["securityContext"] = json!({"runAsUser": 999, "runAsGroup": 999});
        spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": self.name}}, {"name": "usr", "hostPath": {"path": "/usr"}}]);
        let app = &mut spec["containers"][0];
        let server = format!("{POSTGRES_BIN}/postgres");
        app["command"] = json!([
            server,
            "-D",
            "/data/pg",
            "-k",
            "/tmp",
            "-h",
            "*",
            "--shared-buffers=8MB",
            "--jit=off",
            "--recovery-init-sync-method=syncfs"
        ]);
        // Not all of /usr, since the mount on /usr/local would need the wrapper.
        let own = |path: &str, sub_path: &str| json!({"name": "usr", "mountPath": path, "subPath": sub_path, "readOnly": true});
        app["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}, own("/usr/lib", "lib"), own("/usr/share", "share"), own("/lib", "lib"), own("/lib64", "lib64")]);
        pod
    }

    /// Waits until it answers, and sees that nothing is lost.
    fn await_start(&mut self, restarts: u64, is_isolated: bool) -> Result<()> {
        let pod = self
            .cluster
            .wait_for(&format!("pod/{}", self.name), |pod| {
                Cluster::is_ready(pod)
                    && pod["status"]["containerStatuses"][0]["restartCount"] == restarts
            })?;
        self.address = pod["status"]["podIP"]
            .as_str()
            .context("no address")?
            .into();
        let id = pod["status"]["containerStatuses"][0]["containerID"]
            .as_str()
            .context("no id")?;
        let pid = self.guest.pid_of(id.trim_start_matches("containerd://"))?;
        let uid: u64 = self
            .guest
            .run(&["stat", "--format=%u", &format!("/proc/{pid}")])?
            .parse()?;
        ensure!(
            POOL.contains(&uid) == is_isolated && uid % 65536 == 999,
            "{} runs as {uid}",
            self.name
        );
        wait::until("PostgreSQL", PATIENCE, || self.query("select 1"))?;
        if self.committed > 0 {
            let (kept, committed) = (self.history()?, self.committed);
            ensure!(
                kept >= committed,
                "{} has {kept} of {committed} transactions",
                self.name
            );
            let balances = self.query("select (select sum(delta) from pgbench_history) = (select sum(tbalance) from pgbench_tellers)")?;
            ensure!(balances == "t", "{} holds half a transaction", self.name);
            self.committed = kept;
        }
        Ok(())
    }

    fn query(&self, sql: &str) -> Result<String> {
        self.guest.run(&[
            &format!("{POSTGRES_BIN}/psql"),
            "-h",
            &self.address,
            "-U",
            "postgres",
            "-Atc",
            sql,
        ])
    }

    fn history(&self) -> Result<u64> {
        Ok(self
            .query("select count(*) from pgbench_history")?
            .parse()?)
    }

    fn pgbench(&self) -> String {
        format!(
            "{POSTGRES_BIN}/pgbench -h {} -U postgres -d postgres --no-vacuum --rate 10",
            self.address
        )
    }

    fn transact(&mut self) -> Result<()> {
        self.committed +=
            processed(
                &self
                    .guest
                    .run(&["sh", "-c", &format!("{} -t 10", self.pgbench())])?,
            )?;
        Ok(())
    }
}
