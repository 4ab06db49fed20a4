//! pjdfstest and fsx, through the layer and on the mount below.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use cri_shim_integration::guest::Guest;

use super::Route;

const PJDFSTEST: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
allow_remount = false
[dummy_auth]
entries = [["daemon", "daemon"], ["bin", "bin"]]
"#;
const FSX_OPERATIONS: u32 = 3000;

/// No user namespace can make a device node, on any filesystem.
fn makes_a_device(test: &str) -> bool {
    ["block", "char", "device"]
        .iter()
        .any(|word| test.split([':', '_']).any(|part| part == *word))
}

pub(super) fn compare(guest: &Guest, versions: &[String]) -> Result<()> {
    guest.write("/etc/pjdfstest.toml", PJDFSTEST)?;
    guest.run(&["chmod", "444", "/etc/pjdfstest.toml"])?;
    let mut differences = 0;
    for version in versions {
        let plain = Route::plain(guest, version)?.0;
        let layer = plain.layer(guest)?;
        let ((expected, _), (actual, report)) =
            (pjdfstest(guest, &plain)?, pjdfstest(guest, &layer)?);
        let passes = |results: &BTreeMap<_, String>| {
            results.values().filter(|result| *result == "ok").count()
        };
        ensure!(passes(&expected) > 100, "pjdfstest did not run: {report}");
        let differing = Vec::from_iter(
            expected
                .keys()
                .filter(|test| expected.get(*test) != actual.get(*test)),
        );
        let (devices, others): (Vec<_>, Vec<_>) =
            differing.into_iter().partition(|test| makes_a_device(test));
        println!(
            "NFS {version}: of {} pjdfstest cases, {} pass below and {} through the layer; {} that differ make a device node",
            expected.len(),
            passes(&expected),
            passes(&actual),
            devices.len()
        );
        for test in &others {
            let lines = report
                .lines()
                .skip_while(|line| line.split(' ').next() != Some(test));
            println!(
                "  below: {}; layer: {}",
                expected[*test],
                Vec::from_iter(lines.take(3)).join("\n")
            );
        }
        differences += others.len();
        for route in [&plain, &layer] {
            route.run(
                guest,
                &format!("fsx -S 1 -N {FSX_OPERATIONS} -P /tmp fsx-{}", route.name),
            )?;
        }
        println!("NFS {version}: fsx passes {FSX_OPERATIONS} operations on both");
    }
    ensure!(differences == 0, "{differences} results differ");
    Ok(())
}

/// Each case's result, and all that it printed.
fn pjdfstest(guest: &Guest, route: &Route) -> Result<(BTreeMap<String, String>, String)> {
    eprintln!("Running pjdfstest in {}", route.dir);
    let report = route.run(
        guest,
        &format!(
            "mkdir {0}; pjdfstest -c /etc/pjdfstest.toml -p $PWD/{0} 2>&1; true",
            route.name
        ),
    )?;
    let result = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [test, result @ ("ok" | "FAILED" | "skipped")] => Some((test.into(), result.into())),
        _ => None,
    };
    Ok((report.lines().filter_map(result).collect(), report))
}
