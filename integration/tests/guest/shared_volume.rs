//! Isolated pods that share a volume on a real server fare as pods outside the policy do.

use std::path::Path;

use anyhow::Result;
use cri_shim_integration::guest::{Guest, Handler, PATIENCE, Qos, Via, Workload, nfs};
use cri_shim_integration::shared_volume::{
    self, Comparison, OBJECT_STORE, POSIX, SQLITE, Stage, Volume,
};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

/// What a plain SMB mount can do. It cannot rename over an open file, or a directory that has one,
/// and it cannot use the name of a removed file while another client has that file open.
const SMB: &[&str] = &[
    "names",
    "directories",
    "appends",
    "flocks",
    "lock-files",
    "mappings",
    "xattrs",
    "copies",
];

/// NFS 3 has POSIX ACLs and no other extended attributes. NFS 4.2 has the reverse, and leases.
pub(crate) fn on_nfs(guest: &Guest) -> Result<()> {
    let mount = |name, version: &str, own_parts: &[&'static str]| -> Result<Volume> {
        let store = nfs::export(guest, name, false)?;
        let volume = new_volume(guest, name, &store, &[POSIX, SQLITE, own_parts].concat())?;
        Node(guest).shell(&format!(
            "mount -t nfs -o vers={version} 127.0.0.1:{store} /mnt/{name}"
        ))?;
        Ok(volume)
    };
    let volumes = [
        mount("nfs-3", "3", &["acls"])?,
        mount("nfs-4", "4.2", &["xattrs", "lease"])?,
    ];
    compare(guest, &volumes)
}

pub(crate) fn on_smb_and_rclone(guest: &Guest) -> Result<()> {
    let config = "[global]\ninterfaces = lo\nbind interfaces only = yes\nload printers = no\n\
        [share]\npath = /srv/smb\nread only = no\n";
    guest.write("/etc/samba/smb.conf", config)?;
    Node(guest).shell("printf 'test\\ntest\\n' | smbpasswd -s -a root && systemctl start smbd")?;
    let smb = |name, options: &str, parts: &[&'static str]| -> Result<Volume> {
        let volume = new_volume(guest, name, &format!("/srv/smb/{name}"), parts)?;
        Node(guest).shell(&format!(
            "mount -t cifs -o username=root,password=test,{options} //127.0.0.1/share/{name} /mnt/{name}"
        ))?;
        Ok(Volume {
            has_passthrough: false,
            ..volume
        })
    };
    let volumes = [
        rclone(guest)?,
        smb("smb", "rw", SMB)?,
        // Plain pods too need this option for sqlite, and to see one another's locks by F_OFD_GETLK.
        smb(
            "smb-nobrl",
            "nobrl",
            &[&["posix-locks", "ofd-locks"], SQLITE].concat(),
        )?,
    ];
    compare(guest, &volumes)
}

fn rclone(guest: &Guest) -> Result<Volume> {
    let volume = new_volume(guest, "rclone", "/srv/rclone", OBJECT_STORE)?;
    Node(guest).shell(
        "modprobe fuse && systemd-run --setenv=HOME=/root rclone mount /srv/rclone /mnt/rclone",
    )?;
    wait::until("rclone", PATIENCE, || {
        guest.run(&["mountpoint", "/mnt/rclone"])
    })?;
    Ok(Volume {
        has_passthrough: false,
        ..volume
    })
}

/// Makes the directories, and leaves the mounting on `/mnt/<name>` to the caller.
fn new_volume(
    guest: &Guest,
    name: &'static str,
    store: &str,
    parts: &[&'static str],
) -> Result<Volume> {
    let mount = format!("/mnt/{name}");
    guest.run(&["mkdir", "-p", &mount, store])?;
    Ok(Volume {
        name,
        mount: mount.into(),
        store: store.into(),
        parts: parts.into(),
        has_passthrough: shared_volume::offers_passthrough(&guest.run(&["uname", "-r"])?)?,
    })
}

/// One set of pods serves all volumes, since an emulated CPU takes long to start a pod.
fn compare(guest: &Guest, volumes: &[Volume]) -> Result<()> {
    let comparison = Comparison {
        program: Path::new("/usr/local/bin/shared-volume"),
        scratch: Path::new("/srv/boards"),
        volumes,
        pods: 2,
        rounds: 12,
        // A plain NFS client often misses that a lock is free, and then sleeps for 30 s.
        waits_for_locks: false,
        patience: PATIENCE / 3,
    };
    let outcome = comparison.run(&Node(guest));
    for volume in volumes {
        guest.run(&["umount", "--lazy", &volume.mount.to_string_lossy()])?;
    }
    outcome
}

struct Node<'a>(&'a Guest);

impl<'a> Stage for Node<'a> {
    type Pod = Workload<'a>;

    fn shell(&self, script: &str) -> Result<String> {
        self.0.run_long(&["sh", "-c", script])
    }

    /// No registry here has sqlite, so the pod runs the guest's own programs.
    fn launch(&self, pod: &Pod, mut container: Container) -> Result<(Workload<'a>, u64)> {
        for (host, inside) in [
            ("/usr", "/usr"),
            ("/usr/lib", "/lib"),
            ("/usr/lib64", "/lib64"),
        ] {
            container = container
                .mount(Path::new(host), inside)
                .mount_option("readonly", true);
        }
        // Only the wrapper can id-map the mount on /usr/local.
        let pod = pod.clone().handler(Handler::Wrapped.name());
        let workload = Workload::start(self.0, Via::Shim, Qos::BestEffort, &pod, &container)?;
        let pid = workload.pid;
        Ok((workload, pid))
    }
}
