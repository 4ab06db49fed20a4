//! Compares what the kernel gave a container with its plan.
//!
//! What cannot be read is unverified, never mismatched: a job may exit at any moment.

mod process;

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use cri_shim_cdi::{ContainerEdits, NodeKind};
use nix::sys::stat::{major, minor};
use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use self::process::Process;
use crate::plan::{CpuRole, Cpus, IdSpan, Swap, UserNamespace, joined};
use crate::state_file::if_present;
use crate::{Cgroups, CpuSet, Plan, RuntimeId};

/// What a read-back found. Empty means that the container has all that was planned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// How it is outside its user namespace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unisolated: Vec<String>,
    /// Planned devices, mounts and exclusive CPUs that the container lacks.
    pub lacking: Vec<String>,
    /// Limits that the shim set and the kernel does not hold.
    pub unheld: Vec<String>,
    /// Values that somebody else owns and that differ from the request.
    pub changed: Vec<String>,
    pub unverified: Vec<String>,
}

/// Where to look for a container.
pub struct Whereabouts<'a> {
    pub id: &'a RuntimeId,
    pub pid: Option<u32>,
    /// The OCI spec's `linux.cgroupsPath`.
    pub cgroups_path: &'a str,
}

impl Report {
    /// Ends the reason for which a container that has exited is unverified.
    pub const EXITED: &str = "it is not running";

    /// A report on a container that could not be read at all.
    pub fn unverified(reason: impl Into<String>) -> Self {
        Self {
            unverified: vec![reason.into()],
            ..Self::default()
        }
    }

    /// Reads back the whole plan.
    pub fn read(plan: &Plan, container: &Whereabouts<'_>, cgroups: &Cgroups) -> Self {
        if !plan.verifiable {
            return Self::unverified("the runtime handler is not one that cri-shim knows");
        }
        let mut report = Self::read_limits(plan, container.cgroups_path, cgroups);
        if plan.user_namespace.is_some() || plan.devices.is_some() {
            report.check("the process", |report| report.read_process(plan, container));
        }
        if let (Some(cpus), Some(pid)) = (plan.imposed_cpus(), container.pid) {
            report.check("the CPU affinity", |report| {
                report.read_affinity(cpus, pid, container, cgroups)
            });
        }
        report
    }

    /// Reads back swap and CPUs alone, as after an update: by then the container's files are its own.
    pub fn read_limits(plan: &Plan, cgroups_path: &str, cgroups: &Cgroups) -> Self {
        let mut report = Self::default();
        if let Some(swap) = plan.held_swap() {
            report.check("swap", |report| {
                let held = cgroups.swap_limit(cgroups_path)?;
                report.compare_swap(swap, plan.imposed_swap().is_some(), held)
            });
        }
        if let Some(cpus) = &plan.cpus {
            report.check("CPUs", |report| {
                report.compare_cpus(cpus, &cgroups.cpus(cgroups_path)?);
                Ok(())
            });
        }
        report
    }

    fn check(&mut self, what: &str, check: impl FnOnce(&mut Self) -> io::Result<()>) {
        if let Err(error) = check(self) {
            self.unverified.push(format!("cannot read {what}: {error}"));
        }
    }

    fn read_process(&mut self, plan: &Plan, container: &Whereabouts<'_>) -> io::Result<()> {
        let exited = || io::Error::other(Self::EXITED);
        let pid = container
            .pid
            .ok_or_else(|| io::Error::other("its id is unknown"))?;
        let process = if_present(Process::open(pid, container.id.as_str()))?.ok_or_else(exited)?;
        if let Some(planned) = &plan.user_namespace {
            self.check("the user namespace", |report| {
                report.read_ids(planned, &process)
            });
        }
        if let Some(planned) = &plan.user_namespace {
            self.check("the volumes", |report| {
                report.read_volumes(planned, &process)
            });
        }
        if let Some(devices) = &plan.devices {
            self.check("the devices", |report| {
                report.read_devices(&devices.edits, &process)
            });
        }
        // After the reads, so that it vouches for them. The plan's paths mean nothing under chroot.
        if process.has_changed_root() {
            self.lacking.clear();
            self.unverified
                .push("cannot read its files: it has changed its root".into());
        }
        if !process.is_alive() {
            self.unisolated.clear();
            self.lacking.clear();
            return Err(exited());
        }
        Ok(())
    }

    /// A process keeps its parent's affinity within its cpuset, unless the OCI runtime resets it.
    /// Any other narrowing is the container's own choice.
    fn read_affinity(
        &mut self,
        cpus: &Cpus,
        pid: u32,
        container: &Whereabouts<'_>,
        cgroups: &Cgroups,
    ) -> io::Result<()> {
        let Some(process) = if_present(Process::open(pid, container.id.as_str()))? else {
            return Err(io::Error::other(Self::EXITED));
        };
        let (cpuset, own) = (cgroups.cpus(container.cgroups_path)?, process.affinity()?);
        if own != cpuset && own == process.parents_affinity()?.shared_with(&cpuset) {
            let findings = match cpus.role {
                CpuRole::Exclusive => &mut self.lacking,
                _ => &mut self.changed,
            };
            findings.push(format!(
                "of its CPUs {cpuset} it may use only {own}, as it has inherited the runtime's \
                 affinity; upgrade the OCI runtime, or install cri-shim-oci"
            ));
        }
        Ok(())
    }

    fn read_ids(&mut self, planned: &UserNamespace, process: &Process) -> io::Result<()> {
        let mapping = &planned.mapping;
        for (name, own, allowed) in [
            ("uid_map", "Uid", &mapping.uids),
            ("gid_map", "Gid", &mapping.gids),
        ] {
            // Within, not equal: the container may since have entered a namespace of its own.
            let within = |span: &IdSpan| {
                allowed
                    .iter()
                    .any(|a| a.host <= span.host && span.host_end() <= a.host_end())
            };
            let mut held = process.id_map(name)?;
            if held.is_empty() {
                // A namespace that is not mapped yet shows nothing, so the process's own ids decide.
                held = process.ids(own)?;
            }
            if !held.iter().all(within) {
                self.unisolated.push(format!(
                    "its {name} has host ids {} in place of {}",
                    joined(held, ", "),
                    joined(allowed, ", "),
                ));
            }
        }
        Ok(())
    }

    fn read_volumes(&mut self, planned: &UserNamespace, process: &Process) -> io::Result<()> {
        let mounts = process.mounts()?;
        for path in planned.mounts.iter().map(|mount| &mount.path) {
            let mapped = process.find(path)?.map(|file| mounts.is_id_mapped(&file));
            if mapped.transpose()? != Some(true) {
                self.lacking.push(format!(
                    "its volume {path} is not id-mapped, which takes runc 1.2 or crun 1.9"
                ));
            }
        }
        Ok(())
    }

    fn read_devices(&mut self, edits: &ContainerEdits, process: &Process) -> io::Result<()> {
        // Of several nodes at one path, the last is the one that is made.
        let nodes: std::collections::BTreeMap<_, _> = edits
            .device_nodes
            .iter()
            .map(|node| (&node.path, node))
            .collect();
        for (path, node) in nodes {
            let Some(file) = process.find(path)? else {
                self.lacking.push(format!("it has no device {path}"));
                continue;
            };
            let found = file.metadata()?;
            let numbers = [major(found.rdev()), minor(found.rdev())].map(i128::from);
            let planned = [node.major, node.minor].map(|n| i128::from(n.unwrap_or_default()));
            let same = match node.kind {
                Some(NodeKind::Fifo) => found.file_type().is_fifo(),
                Some(NodeKind::Block) => found.file_type().is_block_device() && numbers == planned,
                _ => found.file_type().is_char_device() && numbers == planned,
            };
            if !same {
                let [major, minor] = planned;
                self.lacking
                    .push(format!("its {path} is not device {major}:{minor}"));
            }
        }
        for path in edits.mounts.iter().map(|mount| &mount.container_path) {
            if process.find(path)?.is_none() {
                self.lacking.push(format!("it has no mount {path}"));
            }
        }
        Ok(())
    }

    fn compare_swap(&mut self, swap: &Swap, imposed: bool, held: Option<u64>) -> io::Result<()> {
        let page = sysconf(SysconfVar::PAGE_SIZE)?.and_then(|size| u64::try_from(size).ok());
        let page = page.ok_or_else(|| io::Error::other("the page size is unknown"))?;
        // The kernel counts whole pages, and shows a limit past its largest count as `max`.
        let capped = |bytes: u64| bytes.min(i64::MAX.unsigned_abs());
        if capped(held.unwrap_or(u64::MAX)).abs_diff(capped(swap.bytes)) >= page {
            let is_forbidden =
                (swap.facts.ceiling).is_some_and(|most| held.unwrap_or(u64::MAX) > most);
            let held = held.map_or("unlimited".to_owned(), |bytes| format!("{bytes} bytes"));
            let findings = if imposed || is_forbidden {
                &mut self.unheld
            } else {
                &mut self.changed
            };
            findings.push(format!("its swap is {held} in place of {}", swap.text()));
        }
        Ok(())
    }

    fn compare_cpus(&mut self, cpus: &Cpus, held: &CpuSet) {
        let trespass = held.shared_with(&cpus.barred());
        let is_fault = match cpus.role {
            CpuRole::Agent => false,
            // A parent cgroup may well narrow it.
            CpuRole::Shared => !held.without(&cpus.allowed).is_empty(),
            CpuRole::Exclusive => true,
        };
        if !trespass.is_empty() {
            self.unheld
                .push(format!("it may run on reserved CPUs {trespass}"));
        } else if *held != cpus.allowed {
            let findings = if is_fault {
                &mut self.unheld
            } else {
                &mut self.changed
            };
            findings.push(format!("its CPUs are {held} in place of {}", cpus.allowed));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use serde_json::{Value, json};

    use super::*;

    fn plan(part: &str, value: Value) -> Plan {
        let plan = json!({"pod": "shop/web", "container": "app", "verifiable": true, part: value});
        serde_json::from_value(plan).unwrap()
    }

    /// Reads `pid` as if it were a container; every `/proc/*/cgroup` holds a `0`.
    fn read_process(plan: &Plan, pid: u32) -> Report {
        let container = Whereabouts {
            id: &"0".parse().unwrap(),
            pid: Some(pid),
            cgroups_path: "",
        };
        Report::read(plan, &container, &Cgroups::V2 { root: "".into() })
    }

    fn read_cgroup(plan: &Plan, file: &str, text: &str) -> Report {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(file), text).unwrap();
        let container = Whereabouts {
            id: &"c1".parse().unwrap(),
            pid: None,
            cgroups_path: "/",
        };
        Report::read(
            plan,
            &container,
            &Cgroups::V2 {
                root: dir.path().into(),
            },
        )
    }

    fn isolated() -> Plan {
        let ids = json!([{"container": 0, "host": 4_000_000_000_u32, "count": 1}]);
        plan(
            "user_namespace",
            json!({
                "uids": ids, "gids": ids, "assigned": true, "mounts_by_wrapper": false,
                "mounts": [{"path": "/proc", "uids": ids, "gids": ids}],
            }),
        )
    }

    #[test]
    fn a_process_outside_its_range_lacks_its_isolation() {
        let report = read_process(&isolated(), std::process::id());
        assert_eq!((report.unisolated.len(), report.lacking.len()), (2, 1));
        assert!(report.unisolated[0].ends_with("in place of 4000000000:1"));
        assert!(report.lacking[0].starts_with("its volume /proc is not id-mapped"));
    }

    #[test]
    fn an_exited_process_is_unverified() {
        let mut child = Command::new("true").spawn().unwrap();
        let stat = format!("/proc/{}/stat", child.id());
        while !fs::read_to_string(&stat).unwrap().contains(") Z") {
            std::thread::yield_now();
        }
        let zombie = read_process(&isolated(), child.id());
        child.wait().unwrap();
        for report in [zombie, read_process(&isolated(), child.id())] {
            assert!(
                report.unisolated.is_empty()
                    && report.lacking.is_empty()
                    && !report.unverified.is_empty(),
                "{report:?}"
            );
        }
    }

    #[test]
    fn devices_are_compared_by_number() {
        let node = |path, minor| json!({"path": path, "type": "c", "major": 1, "minor": minor});
        let edits = json!({
            "deviceNodes": [node("/dev/null", 3), node("/dev/zero", 3), node("/dev/absent", 3)],
            "mounts": [{"hostPath": "/", "containerPath": "/absent"}],
        });
        let plan = plan(
            "devices",
            json!({"names": [], "injected_by": "runtime", "edits": edits}),
        );
        assert_eq!(
            read_process(&plan, std::process::id()).lacking,
            [
                "it has no device /dev/absent",
                "its /dev/zero is not device 1:3",
                "it has no mount /absent",
            ]
        );
    }

    #[test]
    fn swap_is_compared_in_pages_and_by_owner() {
        let read = |source, held| {
            let plan = plan("swap", json!({"bytes": 65536 + 100, "source": source}));
            read_cgroup(&plan, "memory.swap.max", held)
        };
        assert_eq!(read("qos_class", "65536"), Report::default());
        let finding = ["its swap is unlimited in place of 65636"];
        assert_eq!(read("qos_class", "max").unheld, finding);
        assert_eq!(read("agent", "max").changed, finding);
    }

    #[test]
    fn swap_above_the_ceiling_is_a_fault_whoever_chose_the_value() {
        let plan = plan(
            "swap",
            json!({"bytes": 0, "source": "agent", "facts": {"ceiling": 0}}),
        );
        assert_eq!(read_cgroup(&plan, "memory.swap.max", "max").unheld.len(), 1);
    }

    #[test]
    fn an_inherited_affinity_is_a_fault_and_a_chosen_one_is_not() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("cpuset.cpus.effective"), "0-1").unwrap();
        let plan = plan("cpus", json!({"allowed": "0-1", "role": "exclusive"}));
        for (parents, faults) in [("1", 1), ("0-1", 0)] {
            let script = "taskset -c 1 sh -c 'echo $$; read _'; true";
            let mut parent = Command::new("taskset");
            parent.args(["-c", parents, "sh", "-c", script]);
            let mut parent = parent
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let pid = BufReader::new(parent.stdout.take().unwrap()).lines().next();
            let container = Whereabouts {
                id: &"0".parse().unwrap(),
                pid: pid.unwrap().unwrap().parse().ok(),
                cgroups_path: "/",
            };
            let report = Report::read(
                &plan,
                &container,
                &Cgroups::V2 {
                    root: dir.path().into(),
                },
            );
            parent.wait().unwrap();
            assert_eq!(
                (report.lacking.len(), report.unverified.len()),
                (faults, 0),
                "{report:?}"
            );
        }
    }

    #[test]
    fn under_the_static_policy_anothers_cpu_is_a_fault() {
        for (role, held, faults) in [
            ("shared", "1-3", 1),
            ("shared", "2", 0),
            ("exclusive", "2", 1),
        ] {
            let plan = plan("cpus", json!({"allowed": "2-3", "role": role}));
            let report = read_cgroup(&plan, "cpuset.cpus.effective", held);
            assert_eq!(
                (report.unheld.len(), report.changed.len()),
                (faults, 1 - faults)
            );
        }
    }

    #[test]
    fn only_a_reserved_cpu_is_a_fault() {
        let plan = plan("cpus", json!({"allowed": "2-3", "reserved": "0-1"}));
        let read = |held| read_cgroup(&plan, "cpuset.cpus.effective", held);
        assert_eq!(read("2-3"), Report::default());
        assert_eq!(read("1-3").unheld, ["it may run on reserved CPUs 1"]);
        assert_eq!(read("3").changed, ["its CPUs are 3 in place of 2-3"]);
    }
}
