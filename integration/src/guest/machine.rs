//! The virtual machine: QEMU's command line, and the choice between KVM and emulation.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};

use super::agent::Agent;
use super::debian::{self, Kernel};
use crate::confine::{self, Daemon, tethered};
use crate::tools::on_path;
use crate::wait;

/// The guest's address under QEMU's user networking.
pub(super) const GUEST_ADDRESS: &str = "10.0.2.15";
/// Where the guest reaches the loopback interface of QEMU's network namespace.
pub(super) const OUTSIDE_ADDRESS: &str = "10.0.2.2";

/// CPUs 0-1 and 2-3 are siblings.
const TOPOLOGY: &str = "4,sockets=1,cores=2,threads=2";
const MEMORY: &str = "3G";
const SWAP_BYTES: u64 = 1 << 30;
/// Go programs start in half the time when their idle threads do not spin on emulated CPUs.
const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 mitigations=off \
    no_timer_check systemd.getty_auto=no systemd.hostname=guest systemd.setenv=GOMAXPROCS=1";

const KVM: [&str; 4] = ["-accel", "kvm", "-cpu", "host"];
/// An Intel model, since QEMU gives only those SMT; an old one, since AVX is slow to emulate.
const EMULATION: [&str; 4] = ["-accel", "tcg,thread=multi", "-cpu", "Nehalem"];

/// What a boot needs from the network, fetched before the network is gone.
pub(super) struct Hardware {
    image: PathBuf,
    kernel: Kernel,
    qemu: Qemu,
}

enum Qemu {
    Installed(PathBuf),
    Unpacked(PathBuf),
}

impl Hardware {
    pub(super) fn fetch(kernel: Kernel, scratch: &Path) -> Result<Self> {
        let qemu = match on_path("qemu-system-x86_64") {
            Some(program) => Qemu::Installed(program),
            None => Qemu::Unpacked(debian::qemu_tree(scratch)?),
        };
        let image = debian::root_image(scratch)?;
        Ok(Self {
            image,
            kernel,
            qemu,
        })
    }

    fn qemu(&self) -> Command {
        let mut command = match &self.qemu {
            Qemu::Installed(program) => tethered(program),
            // Through its own loader, since its C library may be newer than the machine's.
            Qemu::Unpacked(root) => {
                let lib = root.join("usr/lib/x86_64-linux-gnu");
                let mut command = tethered(lib.join("ld-linux-x86-64.so.2"));
                command.arg("--library-path").arg(lib);
                command.arg(root.join("usr/bin/qemu-system-x86_64"));
                for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                    command.arg("-L").arg(root.join(firmware));
                }
                command
            }
        };
        command.args(["-nodefaults", "-no-user-config"]);
        command.args(["-display", "none", "-m", MEMORY, "-smp", TOPOLOGY]);
        let [kernel, _] = self.kernel.files();
        command.arg("-kernel").arg(self.image.join(kernel));
        command
    }

    /// In a nested machine `/dev/kvm` may open and still not run a kernel. So boot one without
    /// a disk: where KVM works, it soon panics, and QEMU ends with success.
    fn kvm_works(&self, scratch: &Path) -> Result<bool> {
        let cpu = fs::read_to_string("/proc/cpuinfo")?;
        if !cpu.split_whitespace().any(|f| f == "vmx" || f == "svm") {
            return Ok(false);
        }
        let mut qemu = self.qemu();
        qemu.args(KVM).args(["-no-reboot", "-append", "panic=-1"]);
        let mut probe = Daemon::spawn_quiet(&mut qemu, scratch.join("kvm.log"))?;
        let outcome = wait::until("KVM", Duration::from_secs(15), || {
            probe.outcome()?.context("the kernel still runs")
        });
        Ok(outcome.unwrap_or(false))
    }
}

/// A running guest. Dropping it cuts the power; the root image keeps no change.
pub(super) struct Machine {
    agent: Mutex<Agent>,
    qemu: Daemon,
    console: PathBuf,
}

impl Machine {
    /// Boots with `payload` as `/dev/vdb` and an empty `/dev/vdc` for swap.
    pub(super) fn boot(hardware: &Hardware, payload: &Path, scratch: &Path) -> Result<Self> {
        match Self::boot_once(hardware, payload, scratch) {
            // An emulated CPU can miss its timer, before anything of ours has run.
            Err(error) if error.to_string().contains("rcu_preempt") => {
                eprintln!("     The guest's kernel stalled");
                Self::boot_once(hardware, payload, scratch)
            }
            booted => booted,
        }
    }

    fn boot_once(hardware: &Hardware, payload: &Path, scratch: &Path) -> Result<Self> {
        let kvm = hardware.kvm_works(scratch)?;
        let how = if kvm { "with KVM" } else { "emulated" };
        eprintln!("     Booting the guest, {how}");
        let swap = scratch.join("swap.img");
        File::create(&swap)?.set_len(SWAP_BYTES)?;
        let (port, qemu_end) = UnixStream::pair()?;

        let [_, initramfs] = hardware.kernel.files();
        let mut command = hardware.qemu();
        command
            .args(if kvm { KVM } else { EMULATION })
            .args(["-append", KERNEL_ARGUMENTS, "-initrd"])
            .arg(hardware.image.join(initramfs))
            .args(["-serial", "file:console.log"])
            // The first virtio device, as guest-agent.service expects.
            .args(["-device", "virtio-serial"])
            .args(["-chardev", "stdio,id=agent,signal=off"])
            .args(["-device", "virtserialport,chardev=agent"])
            .args(["-netdev", "user,id=net,hostfwd=tcp::10250-:10250"])
            .args(["-device", "virtio-net-pci,netdev=net,romfile="])
            .args(drive(&hardware.image.join("root.img"), "snapshot=on"))
            .args(drive(payload, "readonly=on"))
            .args(drive(&swap, "cache=unsafe"))
            .current_dir(scratch)
            .env("TMPDIR", scratch)
            .stdin(OwnedFd::from(qemu_end.try_clone()?))
            .stdout(OwnedFd::from(qemu_end));
        let qemu = Daemon::spawn(&mut command, scratch.join("qemu.log"))?;
        // It holds QEMU's end of the port, which must close when QEMU exits.
        drop(command);

        let console = scratch.join("console.log");
        let agent = Agent::connect(port)
            .with_context(|| format!("the guest did not boot\n{}", logs(&qemu, &console)))?;
        Ok(Self {
            agent: Mutex::new(agent),
            qemu,
            console,
        })
    }

    pub(super) fn agent(&self) -> MutexGuard<'_, Agent> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is left to read when the guest no longer answers.
    pub(super) fn logs(&self) -> String {
        logs(&self.qemu, &self.console)
    }
}

fn logs(qemu: &Daemon, console: &Path) -> String {
    qemu.log_tail() + &confine::tail(console)
}

fn drive(image: &Path, option: &str) -> [String; 2] {
    let file = image.to_string_lossy().replace(',', ",,");
    let drive = format!("file={file},format=raw,if=virtio,{option}");
    ["-drive".to_owned(), drive]
}
