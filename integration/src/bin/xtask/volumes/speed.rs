//! The speed of the layer, of bindfs and of the NFS 4.2 mount below them, which take turns.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::guest::Guest;
use cri_shim_integration::guest::nfs::{self, POSTGRES_BIN};

use super::Route;

const FILES: u32 = 10_000;

/// Each prints a rate. They run in this order, each with cold caches, and a later one uses an
/// earlier one's files.
fn workloads() -> [(&'static str, String); 7] {
    let fio = |field: u8, job: &str| {
        format!("fio --name=job --filename=big --size=128m --minimal {job} | cut -d';' -f{field}")
    };
    let timed = |work: &str| {
        format!(
            "start=$(date +%s%N) && {work} && echo $(( {FILES}000000000 / ($(date +%s%N) - start) ))"
        )
    };
    let postgres = format!("setpriv --reuid=999 --regid=999 --clear-groups {POSTGRES_BIN}");
    let client = format!("{POSTGRES_BIN}/pgbench -h 127.0.0.1 -U postgres -d postgres");
    [
        (
            "Sequential write, KiB/s",
            fio(48, "--rw=write --bs=1m --end_fsync=1 --fallocate=none"),
        ),
        ("Sequential read, KiB/s", fio(7, "--rw=read --bs=1m")),
        (
            "4 KiB random reads a second",
            fio(8, "--rw=randread --bs=4k --runtime=4"),
        ),
        (
            "`fsync`ed 4 KiB writes a second",
            fio(49, "--rw=randwrite --bs=4k --fsync=1 --runtime=4"),
        ),
        (
            "Small files created a second",
            timed(&format!(
                "mkdir small && for n in $(seq {FILES}); do echo x >small/$n; done"
            )),
        ),
        (
            "Small files listed a second",
            timed("ls -ln small >/dev/null"),
        ),
        (
            "`pgbench` transactions a second",
            format!(
                "{postgres}/pg_ctl -s -w -t 200 -D $PWD/pg -l $PWD/pg/log -o '-k /tmp' start && {client} -n -c 2 -T 8 | sed -n 's/^tps = \\([0-9.]*\\).*/\\1/p'; \
                 {postgres}/pg_ctl -s -w -t 200 -D $PWD/pg stop"
            ),
        ),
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
        for ((name, script), rates) in workloads().iter().zip(&mut rates) {
            // These take minutes each, which evens out their noise.
            if round > 0 && name.starts_with("Small files") {
                continue;
            }
            for index in (0..routes.len()).map(|turn| (turn + round) % routes.len()) {
                guest.run(&["sh", "-c", "sync; echo 3 >/proc/sys/vm/drop_caches"])?;
                let printed = routes[index].run(
                    guest,
                    &format!("cd {round}-{} && {script}", routes[index].name),
                )?;
                eprintln!("{name}: {} {printed}", routes[index].name);
                rates[index].push(
                    printed
                        .parse::<f64>()
                        .with_context(|| format!("{name}: {printed:?}"))?,
                );
            }
        }
        guest.run(&["sh", "-c", &format!("rm -r {export}/{round}-*")])?;
    }

    println!(
        "| On NFS 4.2 | Plain | Layer, against plain | bindfs, against plain |\n|---|---|---|---|"
    );
    let mut losses = Vec::new();
    for ((name, _), rates) in workloads().into_iter().zip(rates) {
        let [layer, bindfs, plain] = rates.map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates.get(rates.len() / 2).copied().unwrap_or(f64::NAN)
        });
        println!(
            "| {name} | {plain:.0} | {:.2} | {:.2} |",
            layer / plain,
            bindfs / plain
        );
        losses.extend((layer <= bindfs).then_some(name));
    }
    ensure!(losses.is_empty(), "bindfs is faster at {losses:?}");
    Ok(())
}
