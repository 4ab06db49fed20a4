//! The sticky bit protects as much through a FUSE layer as below it. That takes sysctls.

use std::path::Path;

use anyhow::Result;
use cri_shim_integration::guest::{Guest, PATIENCE};
use cri_shim_integration::{layer, wait};

const FIRST_HOST_ID: u32 = 1 << 20;

/// User 1000 plants three files in the directory `$1`, and user 1001 uses them. `$2` is added to
/// their ids.
const STORY: &str = r#"
cd "$1"; shift=$2
as() { id=$(($1 + shift)); setpriv --reuid=$id --regid=$id --clear-groups sh -c "$2" 2>/dev/null; }
as 1000 'umask 0; echo text > file; ln -s file link; mkfifo pipe'
for step in 'cat file' 'readlink link' 'cat link' 'echo more >> file' ': <> pipe'; do
    as 1001 "$step" || echo refused
done
as 1000 'cat link; rm file link pipe'
"#;

pub(crate) fn the_sticky_bit_protects(guest: &Guest) -> Result<()> {
    let shell = |script: &str| guest.run(&["sh", "-c", script]);
    shell(
        "mkdir -m 1777 /srv/sticky; cd /proc/sys/fs; echo 1 | tee protected_symlinks protected_regular protected_fifos",
    )?;
    let spec = layer::spec(Path::new("/srv/sticky"), FIRST_HOST_ID);
    guest.write("/srv/sticky-layer/layer.json", &spec)?;
    shell("systemd-run cri-shim serve-volume /srv/sticky-layer")?;
    wait::until("the layer", PATIENCE, || {
        guest.read("/srv/sticky-layer/outcome")
    })?;
    for (dir, shift) in [
        ("/srv/sticky", 0),
        ("/srv/sticky-layer/mount", FIRST_HOST_ID),
    ] {
        let told = guest.run(&["sh", "-c", STORY, "sh", dir, &shift.to_string()])?;
        assert_eq!(
            told.trim(),
            "text\nfile\nrefused\nrefused\nrefused\ntext",
            "{dir}"
        );
    }
    shell("umount /srv/sticky-layer/mount").map(drop)
}
