//! crun applies the seccomp rule that fails `syncfs`. The host tier may be unable to run crun.

use std::path::Path;

use anyhow::Result;
use cri_shim_integration::guest::{Guest, Handler, Qos, Via, Workload};
use cri_shim_integration::spec::{Container, Pod};
use serde_json::json;

const RUNTIME_DEFAULT: u32 = 0;
const UNCONFINED: u32 = 1;

pub(crate) fn fails_under_crun(guest: &Guest) -> Result<()> {
    let volume = "modprobe fuse; mkdir /mnt/syncfs; mount -t ramfs test /mnt/syncfs
        cp /usr/local/bin/file-user /mnt/syncfs";
    guest.run(&["sh", "-ec", volume])?;
    let plain = Pod::new("syncfs").handler(Handler::WrappedCrun.name());
    let isolated = plain.clone().annotation("cri-shim/userns", "auto");
    for (pod, profile, expected) in [
        (&plain, RUNTIME_DEFAULT, "ok\nok"),
        (&isolated, RUNTIME_DEFAULT, "ok\nENOSYS"),
        (&isolated, UNCONFINED, "ok\nENOSYS"),
    ] {
        let app = Container::new("app")
            .mount(Path::new("/mnt/syncfs"), "/data")
            .security("seccomp", json!({"profile_type": profile}));
        let app = Workload::start(guest, Via::Shim, Qos::BestEffort, pod, &app)?;
        let answers = app.exec("printf 'open read /data\\nsyncfs' | /data/file-user")?;
        assert_eq!(answers.trim(), expected, "profile {profile}");
    }
    guest.run(&["umount", "/mnt/syncfs"]).map(drop)
}
