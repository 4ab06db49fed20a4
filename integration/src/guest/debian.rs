//! The guest's root image and QEMU, both made from Debian packages once and then cached.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::confine::tethered;
use crate::process::Run;
use crate::tools::{apt, cached, on_path};
use crate::workspace;

const SUITE: &str = "trixie";

/// Without udev, and with an initramfs that loads one module, an emulated boot takes seconds.
const PACKAGES: &str = "systemd,systemd-sysv,dbus,kmod,linux-image-cloud-amd64,tiny-initramfs,\
    qemu-guest-agent,iproute2,iptables,libseccomp2,mount,procps,crun,passwd,uidmap,\
    nfs-kernel-server,bindfs,postgresql-17,fio,sqlite3,samba,cifs-utils,rclone,fuse3,btrfs-progs";

/// Debian 12's kernel, whose package has its version in its name.
const OLD_KERNEL_SUITE: &str = "bookworm";
const OLD_KERNEL: &str = "?reverse-depends(?exact-name(linux-image-cloud-amd64))";

const HOOKS: [&str; 7] = [
    r#"--setup-hook=cp -R "$IMAGE_FILES/." "$1""#,
    r#"--customize-hook=chroot "$1" systemctl enable guest-agent.service"#,
    // The checks start these servers themselves, and initdb would take minutes on an emulated CPU.
    r#"--customize-hook=chroot "$1" systemctl disable nfs-server nfs-client.target nfs-blkmap rpcbind.service rpcbind.socket fsidd postgresql fio smbd nmbd"#,
    r#"--customize-hook=chroot "$1" setpriv --reuid postgres --regid postgres --init-groups /usr/lib/postgresql/17/bin/initdb --auth trust --locale C /var/lib/postgresql/template"#,
    r#"--customize-hook=cp -R "$OLD_KERNEL/lib/modules" "$1/usr/lib" && cp "$OLD_KERNEL"/boot/vmlinuz-* "$1/vmlinuz-6.1""#,
    // In that kernel the agent's port needs a module too.
    r#"--customize-hook=release=$(ls "$OLD_KERNEL/lib/modules") && chroot "$1" depmod "$release" && chroot "$1" env -u TMPDIR mktirfs --include-modules=virtio_blk,virtio_console -o /initrd.img-6.1 "$release""#,
    // The first two are the building machine's. The generators only slow each daemon-reload.
    r#"--customize-hook=cd "$1" && rm -rf etc/resolv.conf etc/hostname usr/lib/systemd/system-generators"#,
];

/// The kernels that the root image has modules for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernel {
    /// Debian 13's.
    #[default]
    V6_12,
    /// Debian 12's, which has no FUSE passthrough.
    V6_1,
}

impl Kernel {
    /// The names of the kernel's file and of its initramfs, beside the root image.
    pub(super) fn files(self) -> [&'static str; 2] {
        match self {
            Self::V6_12 => ["vmlinuz", "initrd.img"],
            Self::V6_1 => ["vmlinuz-6.1", "initrd.img-6.1"],
        }
    }
}

/// The directory with `root.img` and each [`Kernel`]'s files. A change of recipe builds a new one.
pub(super) fn root_image(scratch: &Path) -> Result<PathBuf> {
    let files = workspace::root().join("integration/guest/image");
    let mut recipe = Sha256::new_with_prefix(PACKAGES).chain_update(HOOKS.concat());
    recipe.update([OLD_KERNEL_SUITE, OLD_KERNEL].concat());
    hash_tree(&files, &mut recipe)?;
    let name = format!("guest-{SUITE}-{:.12x}", recipe.finalize());
    let built = cached(&name, |dir| {
        let old_kernel = scratch.join("old-kernel");
        apt::unpack(OLD_KERNEL_SUITE, &[OLD_KERNEL], &old_kernel)?;
        let root = scratch.join("root");
        let mut mmdebstrap = mmdebstrap(scratch)?;
        mmdebstrap
            .args(["--variant=essential", "--include", PACKAGES])
            .args(HOOKS)
            .env("IMAGE_FILES", &files)
            .env("OLD_KERNEL", &old_kernel);
        bootstrap(mmdebstrap, &root)?;
        for name in [Kernel::V6_12, Kernel::V6_1].map(Kernel::files).concat() {
            fs::copy(root.join(name), dir.join(name))?;
        }
        pack(&root, &dir.join("root.img"))?;
        fs::remove_dir_all(old_kernel)?;
        fs::remove_dir_all(root)?;
        hand_over(dir)
    });
    built.context("cannot build the guest's root image")
}

/// A directory with QEMU and every library that it needs, laid out as a root file system.
pub(super) fn qemu_tree(scratch: &Path) -> Result<PathBuf> {
    let unpacked = cached(&format!("qemu-{SUITE}"), |dir| {
        let mut mmdebstrap = mmdebstrap(scratch)?;
        mmdebstrap.args(["--variant=extract", "--include", "qemu-system-x86"]);
        let root = scratch.join("qemu");
        bootstrap(mmdebstrap, &root)?;
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(root.join("usr")).arg(dir).read()?;
        fs::remove_dir_all(root)?;
        hand_over(dir)
    });
    unpacked.context("cannot get QEMU: put qemu-system-x86_64 on PATH")
}

/// Writes the files under `tree` into a new, sparse ext4 image.
pub(super) fn pack(tree: &Path, image: &Path) -> Result<()> {
    Command::new(on_path("mke2fs").context("mke2fs is not on PATH: install e2fsprogs")?)
        .args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"])
        .args([tree, image])
        .arg("4G")
        .read()?;
    Ok(())
}

/// The path of mmdebstrap, which is one Perl script.
pub(super) fn mmdebstrap_script() -> Result<PathBuf> {
    if let Some(installed) = on_path("mmdebstrap") {
        return Ok(installed);
    }
    let unpacked = cached("mmdebstrap", |dir| {
        apt::unpack(apt::BASE_SUITE, &["mmdebstrap"], dir)?;
        let mut script = Command::new(dir.join("usr/bin/mmdebstrap"));
        script.arg("--version").read().map(drop)
    });
    let hint = "cannot get mmdebstrap: install it, or at least perl";
    Ok(unpacked.context(hint)?.join("usr/bin/mmdebstrap"))
}

/// In a PID namespace, so that an interrupted build leaves no package script running.
fn mmdebstrap(scratch: &Path) -> Result<Command> {
    let mut command = tethered("unshare");
    command
        .args(["--pid", "--kill-child", "--mount-proc"])
        .arg(mmdebstrap_script()?)
        .args(["--mode=root", "--keyring", apt::KEYRING])
        .arg(r#"--aptopt=Acquire::Retries "3""#)
        .env("TMPDIR", scratch);
    Ok(command)
}

fn bootstrap(mut mmdebstrap: Command, root: &Path) -> Result<()> {
    mmdebstrap.arg(SUITE).arg(root).arg(apt::mirror()?).read()?;
    Ok(())
}

/// Gives a cache directory that root has filled to the owner of the cache, for `cargo clean`.
fn hand_over(dir: &Path) -> Result<()> {
    Command::new("chown")
        .args(["--recursive", "--no-dereference", "--reference"])
        .args([&workspace::target_dir(), dir])
        .run()
}

fn hash_tree(dir: &Path, hash: &mut Sha256) -> Result<()> {
    let mut entries = fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        hash.update(entry.file_name().as_encoded_bytes());
        if entry.file_type()?.is_dir() {
            hash_tree(&entry.path(), hash)?;
        } else {
            hash.update(fs::read(entry.path())?);
        }
    }
    Ok(())
}
