//! The speed of the layer, of bindfs and of the NFS 4.2 mount below them, which take turns.
//!
//! No figure is held to a limit. Only work that fails, or gives a wrong result, fails the command.

use anyhow::{Context, Result};
use cri_shim_integration::guest::Guest;
use cri_shim_integration::guest::nfs::{self, POSTGRES_BIN};

use super::Route;

const FILES: u32 = 1_000;

struct Workload {
    title: &'static str,
    /// Prints a rate, and fails if the work does.
    script: String,
    /// For one that takes long, which evens out its noise.
    runs_once: bool,
}

/// They run in this order, each with cold caches, and a later one uses an earlier one's files.
fn workloads() -> [Workload; 7] {
    let fio = |title, field: u8, job: &str| Workload {
        title,
        script: format!(
            "report=$(fio --name=job --filename=big --size=128m --minimal {job}) && echo \"$report\" | cut -d';' -f{field}"
        ),
        runs_once: false,
    };
    let small_files = |title, work: &str| Workload {
        title,
        script: format!(
            "start=$(date +%s%N) && {work} && echo $(( {FILES}000000000 / ($(date +%s%N) - start) ))"
        ),
        runs_once: true,
    };
    let postgres = format!("setpriv --reuid=999 --regid=999 --clear-groups {POSTGRES_BIN}");
    let client = format!("{POSTGRES_BIN}/pgbench -h 127.0.0.1 -U postgres -d postgres");
    [
        fio(
            "Sequential write, KiB/s",
            48,
            "--rw=write --bs=1m --end_fsync=1 --fallocate=none",
        ),
        fio("Sequential read, KiB/s", 7, "--rw=read --bs=1m"),
        fio(
            "4 KiB random reads a second",
            8,
            "--rw=randread --bs=4k --runtime=4",
        ),
        fio(
            "`fsync`ed 4 KiB writes a second",
            49,
            "--rw=randwrite --bs=4k --fsync=1 --runtime=4",
        ),
        small_files(
            "Small files created a second",
            &format!("mkdir small && for n in $(seq {FILES}); do echo x >small/$n || exit; done"),
        ),
        small_files(
            "Small files listed a second",
            &format!("test $(ls -ln small | awk '$5 == 2' | wc -l) = {FILES}"),
        ),
        Workload {
            title: "`pgbench` transactions a second",
            script: format!(
                "{postgres}/pg_ctl -s -w -t 200 -D $PWD/pg -l $PWD/pg/log -o '-k /tmp' start && report=$({client} -n -c 2 -T 8) && \
                 {postgres}/pg_ctl -s -w -t 200 -D $PWD/pg stop && echo \"$report\" | sed -n 's/^tps = \\([0-9.]*\\).*/\\1/p'"
            ),
            runs_once: false,
        },
    ]
}

pub(super) fn compare(guest: &Guest, rounds: usize) -> Result<()> {
    let (plain, export) = Route::plain(guest, "4.2")?;
    let routes = [plain.layer(guest)?, plain.bindfs(guest)?, plain];
    nfs::new_database(guest, "/srv/pg")?;
    let control = format!(
        "setpriv --reuid=999 --regid=999 --clear-groups {POSTGRES_BIN}/pg_ctl -s -w -t 200 -D /srv/pg"
    );
    guest.run(&["sh", "-c", &format!("{control} -l /srv/pg/log -o '-k /tmp' start && {POSTGRES_BIN}/pgbench -h 127.0.0.1 -U postgres -d postgres -i && {control} stop")])?;

    let mut rates = workloads().map(|_| [(); 3].map(|()| Vec::new()));
    for round in 0..rounds {
        for route in &routes {
            guest.run(&[
                "sh",
                "-c",
                r#"mkdir "$0" && cp -a /srv/pg "$0""#,
                &format!("{export}/{round}-{}", route.name),
            ])?;
        }
        for (workload, rates) in workloads().iter().zip(&mut rates) {
            let Workload { title, script, .. } = workload;
            if round > 0 && workload.runs_once {
                continue;
            }
            for index in (0..routes.len()).map(|turn| (turn + round) % routes.len()) {
                guest.run(&["sh", "-c", "sync; echo 3 >/proc/sys/vm/drop_caches"])?;
                let printed = routes[index].run(
                    guest,
                    &format!("cd {round}-{} && {script}", routes[index].name),
                )?;
                eprintln!("{title}: {} {printed}", routes[index].name);
                rates[index].push(
                    printed
                        .parse::<f64>()
                        .with_context(|| format!("{title}: {printed:?}"))?,
                );
            }
        }
        guest.run(&["sh", "-c", &format!("rm -r {export}/{round}-*")])?;
    }

    println!(
        "| On NFS 4.2 | Plain | Layer, against plain | bindfs, against plain |\n|---|---|---|---|"
    );
    for (Workload { title, .. }, rates) in workloads().into_iter().zip(rates) {
        let [layer, bindfs, plain] = rates.map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates.get(rates.len() / 2).copied().unwrap_or(f64::NAN)
        });
        println!(
            "| {title} | {plain:.0} | {:.2} | {:.2} |",
            layer / plain,
            bindfs / plain
        );
    }
    Ok(())
}
