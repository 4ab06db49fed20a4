//! A user has the same rights through a FUSE layer as below it, where those take sysctls or a server.

use std::path::Path;

use anyhow::Result;
use cri_shim_integration::guest::{Guest, PATIENCE, nfs};
use cri_shim_integration::{layer, wait};

pub(crate) const FIRST_HOST_ID: u32 = 1 << 20;

/// A story is told in the directory `$1`, and `$2` is added to its users' ids.
const PROLOGUE: &str = r#"
cd "$1"; shift=$2
as() { id=$(($1 + shift)); setpriv --reuid=$id --regid=$id --clear-groups sh -c "$2" 2>/dev/null; }
"#;

/// User 1000 plants three files, and user 1001 uses them.
const PLANTED: &str = r#"
as 1000 'umask 0; echo text > file; ln -s file link; mkfifo pipe'
for step in 'cat file' 'readlink link' 'cat link' 'echo more >> file' ': <> pipe'; do
    as 1001 "$step" || echo refused
done
printf 'openat2 %s\n' 'read file' 'write file' 'write pipe' | file-user -id $((1001 + shift))
as 1000 'cat link; rm file link pipe'
"#;

/// Root and user 1000 each make a file, and use the other's and the server's own.
const SQUASHED: &str = r#"
for user in 0 1000; do as $user "umask 77; echo $user > of-$user"; done
for step in 'cat of-1000' 'cat secret' 'chown 7 of-0'; do as 0 "$step" || echo refused; done
as 1000 'cat of-0' || echo refused
for owner in $(stat -c %u of-0 of-1000); do echo $((owner - shift)); done
as 0 'rm -f of-0 of-1000'
"#;

/// Starts the unit `layer-<name>` with a layer on `source`, and returns its mount point.
pub(crate) fn serve(guest: &Guest, name: &str, source: &str) -> Result<String> {
    let (unit, dir) = (format!("--unit=layer-{name}"), format!("/srv/layer-{name}"));
    let spec = layer::spec(Path::new(source), FIRST_HOST_ID);
    guest.write(&format!("{dir}/layer.json"), &spec)?;
    guest.run(&[
        "systemd-run",
        "--collect",
        &unit,
        "cri-shim",
        "serve-volume",
        &dir,
    ])?;
    wait::until("the layer", PATIENCE, || {
        guest.read(&format!("{dir}/outcome"))
    })?;
    Ok(format!("{dir}/mount"))
}

fn tell(guest: &Guest, name: &str, below: &str, story: &str, expected: &str) -> Result<()> {
    let (above, script) = (serve(guest, name, below)?, [PROLOGUE, story].concat());
    for (dir, shift) in [(below, 0), (&above, FIRST_HOST_ID)] {
        let told = guest.run(&["sh", "-c", &script, "sh", dir, &shift.to_string()])?;
        assert_eq!(told.trim().replace('\n', " "), expected, "{dir}");
    }
    guest.run(&["umount", &above]).map(drop)
}

pub(crate) fn the_sticky_bit_protects(guest: &Guest) -> Result<()> {
    let protect = "mkdir -m 1777 /srv/sticky; cd /proc/sys/fs
        echo 1 | tee protected_symlinks protected_regular protected_fifos";
    guest.run(&["sh", "-c", protect])?;
    let expected = "text file refused refused refused ok EACCES EACCES text";
    tell(guest, "sticky", "/srv/sticky", PLANTED, expected)
}

pub(crate) fn the_server_squashes(guest: &Guest) -> Result<()> {
    for (option, expected) in [
        ("root_squash", "refused refused refused refused 65534 1000"),
        ("all_squash", "1000 refused refused 0 65534 65534"),
    ] {
        let (export, below) = (nfs::export(guest, option, true)?, format!("/mnt/{option}"));
        let mount = format!(
            "install -m 600 /etc/passwd {export}/secret && mkdir {below} &&
            exportfs -o rw,no_subtree_check,{option} 127.0.0.1:{export} &&
            mount -t nfs -o vers=4.2 127.0.0.1:{export} {below}"
        );
        guest.run(&["sh", "-c", &mount])?;
        tell(guest, option, &below, SQUASHED, expected)?;
        guest.run(&["umount", &below])?;
    }
    Ok(())
}
