//! What the kernel says of this machine: cgroups, memory, swap and CPUs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{CpuSet, Place, Topology, check_present};
use cri_shim_agent::swap::{Capacity, SwapControl};
use cri_shim_oci::Cgroups;

use crate::error::CallError;
use crate::sync::lock;

pub struct Machine {
    pub cgroups: Cgroups,
    pub swap_control: SwapControl,
    /// These two stand in for the kernel's figures.
    pub memory: Option<u64>,
    pub swap: Option<u64>,
    cpu_dir: PathBuf,
    topology: Mutex<Arc<Topology>>,
}

fn unreadable(error: io::Error) -> CallError {
    Refusal::internal(format!("cannot read the node's CPUs: {error}")).into()
}

fn read_list(path: &Path) -> io::Result<CpuSet> {
    let named = |error: &dyn std::fmt::Display| io::Error::other(format!("{path:?}: {error}"));
    let text = fs::read_to_string(path).map_err(|error| named(&error))?;
    text.parse().map_err(|error| named(&error))
}

impl Machine {
    pub fn detect() -> Self {
        let cgroups = Cgroups::detect();
        Self {
            swap_control: cgroups.swap_control(),
            cgroups,
            memory: None,
            swap: None,
            cpu_dir: "/sys/devices/system/cpu".into(),
            topology: Mutex::default(),
        }
    }

    /// `swap_control` comes first, since `explain` sets it for the node that it imagines.
    pub fn has_cgroup_v2(&self) -> bool {
        match self.swap_control {
            SwapControl::V1 => false,
            SwapControl::V2 => true,
            SwapControl::Absent => matches!(self.cgroups, Cgroups::V2 { .. }),
        }
    }

    /// Read each time, so that `swapon` and `swapoff` count without a restart.
    pub fn capacity(&self) -> Result<Capacity, CallError> {
        let kernel = nix::sys::sysinfo::sysinfo().map_err(|error| {
            Refusal::internal(format!("cannot read the node's memory size: {error}"))
        })?;
        Ok(Capacity {
            memory: self.memory.unwrap_or(kernel.ram_total()),
            swap: self.swap.unwrap_or(kernel.swap_total()),
        })
    }

    /// Refuses CPUs that the machine lacks.
    pub(crate) fn check_cpus(&self, cpus: &CpuSet) -> Result<(), CallError> {
        if !cpus.is_empty() {
            check_present(cpus, &self.present_cpus()?)?;
        }
        Ok(())
    }

    /// All that exist, offline ones too.
    pub(crate) fn present_cpus(&self) -> Result<CpuSet, CallError> {
        read_list(&self.cpu_dir.join("present")).map_err(unreadable)
    }

    /// The CPUs that a container can be given: online, and within the root cgroup's.
    pub fn cpus(&self) -> Result<CpuSet, CallError> {
        let online = || read_list(&self.cpu_dir.join("online"));
        (self.cgroups.node_cpus().or_else(|_| online())).map_err(unreadable)
    }

    /// Read again when a CPU has gone offline or come back.
    pub fn topology(&self) -> Result<Arc<Topology>, CallError> {
        let cpus = self.cpus()?;
        let mut known = lock(&self.topology);
        if *known.cpus() != cpus {
            let places: io::Result<Vec<_>> = cpus.iter().map(|cpu| self.place(cpu)).collect();
            *known = Arc::new(Topology::new(&places.map_err(unreadable)?));
        }
        Ok(Arc::clone(&known))
    }

    fn place(&self, cpu: u16) -> io::Result<Place> {
        let dir = self.cpu_dir.join(format!("cpu{cpu}"));
        let threads = read_list(&dir.join("topology/thread_siblings_list"))?;
        let socket = fs::read_to_string(dir.join("topology/physical_package_id"))?;
        let numa_node = fs::read_dir(&dir)?.flatten().find_map(|entry| {
            let name = entry.file_name();
            name.to_str()?.strip_prefix("node")?.parse().ok()
        });
        Ok(Place {
            cpu,
            core: threads.iter().next().unwrap_or(cpu),
            // Some machines report -1, and a kernel without NUMA has no nodes.
            socket: socket.trim().parse().unwrap_or_default(),
            numa_node: numa_node.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use cri_shim_agent::cpu::pack;

    use super::*;

    #[test]
    fn the_topology_follows_the_kernels_files() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        for cpu in 0..8 {
            let core = cpu % 4;
            let socket = cpu % 2;
            let threads = format!("{core},{}\n", core + 4);
            write(&format!("cpu{cpu}/topology/thread_siblings_list"), &threads);
            write(
                &format!("cpu{cpu}/topology/physical_package_id"),
                // An arm64 machine's firmware may number its sockets like this.
                &format!("{}\n", socket << 24),
            );
            write(&format!("cpu{cpu}/node{socket}"), "");
        }
        write("present", "0-7\n");
        let node = Machine {
            cgroups: Cgroups::V2 {
                root: dir.path().into(),
            },
            cpu_dir: dir.path().into(),
            ..Machine::detect()
        };
        for (online, count, chosen) in [
            ("0-7", 2, "0,4"),
            ("0-7", 4, "0,2,4,6"),
            ("1-7", 3, "2,4,6"),
        ] {
            write("online", online);
            let topology = node.topology().unwrap();
            let packed = pack(&topology, count, topology.cpus().clone());
            assert_eq!(packed.unwrap().to_string(), chosen);
        }
        assert_eq!(node.place(1).unwrap().socket, 1 << 24);
        assert_eq!(node.present_cpus().unwrap().to_string(), "0-7");
    }
}
