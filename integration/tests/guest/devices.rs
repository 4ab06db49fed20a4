//! CDI devices on cgroup v2, where systemd and each update may replace the device filter.

use std::path::Path;

use anyhow::{Result, ensure};
use cri_shim_integration::guest::{Guest, Handler, Qos, Via, Workload};
use cri_shim_integration::spec::Pod;
use serde_json::json;

use crate::limits::{self, MIB};

/// Major 60 has no driver, so this is what a device says when the filter lets the call through.
const ALLOWED: &str = "No such device or address";
const DENIED: &str = "Operation not permitted";
const ABSENT: &str = "No such file or directory";

pub(crate) fn outlast_updates(guest: &Guest, handler: Handler) -> Result<()> {
    guest.run(&[
        "sh",
        "-c",
        "test -e /dev/accel0 || mknod /dev/accel0 c 60 0",
    ])?;
    let pod = Pod::new("device").handler(handler.name());
    let app = limits::app().cdi_device("example.com/accel=0");
    let says = |workload: &Workload, when: &str, script: &str, wanted: &str| -> Result<()> {
        let said = workload.exec(&format!("({script}) 2>&1; true"))?;
        ensure!(said.contains(wanted), "{when}: {said:?}, not {wanted:?}");
        Ok(())
    };
    let open = "cat /dev/accel0";

    let direct = Workload::start(guest, Via::Direct, Qos::Burstable, &pod, &app)?;
    says(&direct, "without the shim", open, ABSENT)?;

    let workload = Workload::start(guest, Via::Shim, Qos::Burstable, &pod, &app)?;
    says(&workload, "after the start", open, ALLOWED)?;
    workload.update(&["--memory", &(768 * MIB).to_string()])?;
    says(&workload, "after an update", open, ALLOWED)?;
    guest.run(&["systemctl", "daemon-reload"])?;
    says(&workload, "after a reload", open, ALLOWED)?;
    let other = "mknod /dev/accel1 c 60 1 && cat /dev/accel1";
    says(&workload, "a device that it did not ask for", other, DENIED)
}

/// crun makes the node for the container, where runc could only bind the host's.
pub(crate) fn one_closed_to_others_opens_under_crun(guest: &Guest) -> Result<()> {
    guest.run(&[
        "sh",
        "-c",
        "rm -f /dev/accel0; mknod -m 660 /dev/accel0 c 60 0",
    ])?;
    let pod = Pod::new("device").annotation("cri-shim/userns", "auto");
    let pod = pod.handler(Handler::WrappedCrun.name());
    let app = limits::app().cdi_device("example.com/accel=0");
    let workload = Workload::start(guest, Via::Shim, Qos::Burstable, &pod, &app)?;
    let said = workload.exec("cat /dev/accel0 2>&1; true")?;
    ensure!(said.contains(ALLOWED), "{said:?}, not {ALLOWED:?}");
    Ok(())
}

/// A loop device stands for the raw block volume.
pub(crate) fn a_database_keeps_its_disk_and_its_limits(
    guest: &Guest,
    handler: Handler,
) -> Result<()> {
    let disk = guest.run(&[
        "sh",
        "-c",
        "truncate -s 1M /run/disk && losetup --find --show /run/disk",
    ])?;
    let pod = Pod::new("database")
        .annotation("cri-shim/userns", "auto")
        .handler(handler.name());
    let app = limits::app()
        .device(Path::new(disk.trim()), "/dev/xvda")
        .security(
            "capabilities",
            json!({"add_capabilities": ["IPC_LOCK", "SYS_NICE"]}),
        );
    let script = "echo rows | dd of=/dev/xvda conv=fsync 2>/dev/null; head -c 5 /dev/xvda; renice -n -5 -p $$ && cut -d' ' -f19 /proc/$$/stat";
    for via in [Via::Direct, Via::Shim] {
        let workload = Workload::start(guest, via, Qos::Burstable, &pod, &app)?;
        let said = workload.exec(script)?;
        ensure!(said == "rows\n-5", "{said:?}");
        let may_lock = workload
            .exec("awk '/locked memory/ {print $4}' /proc/1/limits /proc/self/limits | uniq")?;
        ensure!(
            (may_lock == "unlimited") == matches!(via, Via::Shim),
            "{may_lock}"
        );
    }
    guest.run(&["losetup", "--detach", disk.trim()]).map(drop)
}

/// A GPU operator keeps the driver in a container's root, an overlay that this kernel cannot id-map.
pub(crate) fn a_driver_on_an_overlay_can_be_read(guest: &Guest, handler: Handler) -> Result<()> {
    let lay_out = "mkdir -p /var/tmp/driver && cd /var/tmp/driver && \
        mkdir -p image/firmware upper work root config && chmod 755 . image upper && \
        echo library >image/libgpu.so && chmod 644 image/libgpu.so && \
        echo blob >image/firmware/blob && echo setting >config/file && \
        chmod 750 image/firmware config && { mountpoint -q root || \
        mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work overlay root; }";
    guest.run(&["sh", "-c", lay_out])?;
    let mut options = vec!["ro", "rbind"];
    if handler != Handler::Plain {
        options.extend(["nosuid", "nodev"]);
    }
    let mounts = ["root/libgpu.so", "root/firmware", "config"].map(|name| {
        let (source, path) = (format!("/var/tmp/driver/{name}"), format!("/opt/{name}"));
        json!({"hostPath": source, "containerPath": path, "options": options})
    });
    let device = json!({"name": "0", "containerEdits": {"mounts": mounts}});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "example.com/driver", "devices": [device]});
    guest.write("/etc/cdi/driver.json", &spec.to_string())?;

    let plain = Pod::new("driver").handler(handler.name());
    let app = limits::app().cdi_device("example.com/driver=0");
    let script = "cd /opt; cat root/libgpu.so root/firmware/blob config/file";
    for pod in [plain.clone(), plain.annotation("cri-shim/userns", "auto")] {
        let workload = Workload::start(guest, Via::Shim, Qos::Burstable, &pod, &app)?;
        let said = workload.exec(script)?;
        ensure!(said == "library\nblob\nsetting", "{said:?}");
    }
    guest.run(&["rm", "/etc/cdi/driver.json"]).map(drop)
}

/// The device filter of cgroup v2 must let it open, though the shim adds no rule for it.
pub(crate) fn an_entry_point_finds_a_tun_device(guest: &Guest, handler: Handler) -> Result<()> {
    let pod = Pod::new("vpn")
        .annotation("cri-shim/userns", "auto")
        .handler(handler.name());
    let app = limits::app().security("capabilities", json!({"add_capabilities": ["NET_ADMIN"]}));
    let script = "mkdir -p /dev/net; [ -c /dev/net/tun ] || mknod /dev/net/tun c 10 200; \
                  cat /dev/net/tun 2>&1; true";
    for via in [Via::Direct, Via::Shim] {
        let said = Workload::start(guest, via, Qos::Burstable, &pod, &app)?.exec(script)?;
        ensure!(said.contains("bad state"), "{said:?}");
    }
    Ok(())
}
