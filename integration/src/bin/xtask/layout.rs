//! `cargo xtask layout`: rewrites `packaging/code-layout.ld`.
//!
//! Linux maps a program 64 KiB at a time, or a megabyte where the file is cached in large folios.
//! A serving shim runs a quarter of its code, but in the compiler's order that quarter is spread so
//! evenly that nearly all of it becomes resident.

mod patterns;

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::process::Run;
use cri_shim_integration::{tools, workspace};

use self::patterns::Function;
use crate::bench::{self, Part};
use crate::package;

const HEADER: &str =
    "/* Written by `cargo xtask layout`. Keeps together the functions that a serving shim runs.
   One that is missing here still works, and costs 64 KiB or more of resident memory. */";

/// Parts of the names of functions that do not run under valgrind: it has no pidfd, cannot start
/// the probe, and is too slow to fill a socket.
const UNTRACED: [&str; 9] = [
    "pidfd",
    "mount_probe",
    "3std2fs5write",
    "3std6thread",
    "5Stdin",
    "8StdinRaw",
    "8hash_one",
    "6socket6stream",
    "10poll_write",
];
/// The same for sections of C. valgrind has no AVX-512 and no vDSO, and begins after the start.
const UNTRACED_C: &str = "*(.text.main) *crt1.o(.text) *libm*.a:s_trunc*.o(.text .text.*)
*libc.a:*-evex*.o(.text.*) *libc.a:*-avx512*.o(.text .text.*)
*libc.a:dl-object.o(.text) *libc.a:dl-setup_hash.o(.text) *libc.a:*sig*mask.o(.text)
*libc.a:gete?id.o(.text) *libc.a:madvise.o(.text) *libc.a:strcmp-avx2.o(.text.*)
*libc.a:dup2.o(.text) *libc.a:execvpe.o(.text) *libc.a:unshare.o(.text)";

/// Stands in for `cri-shim`, in the folder that takes the traces. Two nodes may use the same pid.
const TRACER: &str = r#"#!/bin/sh
exec "${0%/*}/bin/valgrind" --quiet --tool=callgrind --demangle=no --compress-strings=no \
    --callgrind-out-file="${0%/*}/trace.$(date +%s%N).%p" "${0%/*}/real/cri-shim" "$@"
"#;

pub(crate) fn run() -> Result<()> {
    let valgrind = tools::on_path("valgrind").context("install valgrind")?;
    let real = package::build_unstripped()?;
    let traced = tempfile::tempdir_in("/var/tmp")?;
    let dir = traced.path();
    // Its folder, since Debian's valgrind is a script that looks beside itself.
    symlink(valgrind.with_file_name(""), dir.join("bin"))?;
    symlink(&real, dir.join("real"))?;
    symlink("real/cri-shim-oci", dir.join("cri-shim-oci"))?;
    fs::write(dir.join("cri-shim"), TRACER)?;
    fs::set_permissions(dir.join("cri-shim"), Permissions::from_mode(0o755))?;
    bench::measure_as_root(dir, &[Part::Tour])?;

    // Under valgrind a shim cannot start its probe, so that is run apart, as far as it gets.
    let mut probe = Command::new("sh");
    probe
        .args(["-c", r#"echo '["/"]' | "$0" probe-mounts"#])
        .arg(dir.join("cri-shim"))
        .read()?;

    let names = names_in_traces(dir)?;
    let functions = functions(&real.join("cri-shim"), &names)?;
    let ran = functions.iter().filter(|function| function.ran);
    let bytes: u64 = ran.map(|function| function.size).sum();
    ensure!(bytes > 0, "the traces name no function of cri-shim");
    let of_rust = patterns::cover(&functions)
        .into_iter()
        .map(|pattern| format!("*(.text.{pattern})\n"));
    let of_c = c_objects(&names)?
        .into_iter()
        .map(|object| format!("*libc.a:{object}(.text .text.*)\n"));
    let lines: String = of_rust.chain(of_c).collect();
    let script = format!(
        "{HEADER}\nSECTIONS {{ .text.serving : {{\n{lines}{UNTRACED_C}\n}} }} INSERT AFTER .text;\n"
    );
    fs::write(workspace::root().join("packaging/code-layout.ld"), script)?;
    // Or cargo would see no reason to link again.
    File::open(workspace::root().join("shim/src/main.rs"))?.set_modified(SystemTime::now())?;
    println!("The functions that ran take {} KiB.", bytes >> 10);
    Ok(())
}

fn names_in_traces(dir: &Path) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"trace.") {
            let mut cat = Command::new("env");
            // They belong to root.
            let trace = cat
                .args(crate::root::prefix()?)
                .arg("cat")
                .arg(entry.path())
                .read()?;
            // A quote and a number follow the name in a recursive call.
            let named = trace
                .lines()
                .filter_map(|line| line.strip_prefix("fn=")?.split('\'').next());
            names.extend(named.map(str::to_owned));
        }
    }
    Ok(names)
}

/// Those of Rust.
fn functions(program: &Path, ran: &HashSet<String>) -> Result<Vec<Function>> {
    let symbols = Command::new("nm").arg("--print-size").arg(program).read()?;
    let function = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, size, "t" | "T", name] if name.starts_with("_R") => Some(Function {
            name: name.to_owned(),
            size: u64::from_str_radix(size, 16).ok()?,
            ran: ran.contains(name) || UNTRACED.iter().any(|part| name.contains(part)),
        }),
        _ => None,
    };
    Ok(symbols.lines().filter_map(function).collect())
}

/// The C library's functions can only be moved with their whole object file.
fn c_objects(ran: &HashSet<String>) -> Result<BTreeSet<String>> {
    let library = Command::new("cc").arg("-print-file-name=libc.a").read()?;
    let symbols = Command::new("nm")
        .args(["--print-file-name", "--defined-only", &library])
        .read()?;
    let object = |line: &str| {
        let (_, name) = line.rsplit_once(' ')?;
        Some(
            line.rsplit(':')
                .nth(1)
                .filter(|_| ran.contains(name))?
                .to_owned(),
        )
    };
    Ok(symbols.lines().filter_map(object).collect())
}
