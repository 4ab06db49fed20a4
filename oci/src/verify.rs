//! Compares what the kernel gave a container with its plan.
//!
//! What cannot be read is unverified, never mismatched: a job may exit at any moment.

mod process;

use std::io;

use cri_shim_agent::cpu::CpuSet;
use cri_shim_agent::drift::{Cause, Faults, Unverified};
use cri_shim_agent::plan::Plan;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub(crate) use self::process::{MountTable, Process, own_capabilities};
use crate::cgroups::FileError;
use crate::plan::applied;
use crate::{Cgroups, RuntimeId};

/// What verification found. Empty means that the container has all that was planned.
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
    pub unverified: Vec<Unverified>,
}

/// Where to look for a container.
pub struct ContainerLocation<'a> {
    pub id: &'a RuntimeId,
    pub pid: Option<u32>,
    /// The OCI spec's `linux.cgroupsPath`.
    pub cgroups_path: &'a str,
}

/// One container's cgroup.
pub(crate) struct Cgroup<'a> {
    cgroups: &'a Cgroups,
    path: &'a str,
}

impl Cgroup<'_> {
    pub(crate) fn cpus(&self) -> io::Result<CpuSet> {
        self.cgroups.cpus(self.path)
    }

    pub(crate) fn swap_limit(&self) -> io::Result<Option<u64>> {
        self.cgroups.swap_limit(self.path)
    }
}

impl Report {
    /// A report on a container that could not be read at all.
    pub fn unverified(reason: Unverified) -> Self {
        Self {
            unverified: vec![reason],
            ..Self::default()
        }
    }

    pub fn faults(&self) -> Faults<'_> {
        Faults {
            unisolated: &self.unisolated,
            lacking: &self.lacking,
            unheld: &self.unheld,
        }
    }

    /// Verifies the whole plan.
    pub fn read(plan: &Plan, container: &ContainerLocation<'_>, cgroups: &Cgroups) -> Self {
        if !plan.verifiable {
            return Self::unverified(Unverified::unknown_handler());
        }
        let mut report = Self::read_limits(plan, container.cgroups_path, cgroups);
        if applied(plan).any(|part| part.shows_in_process())
            && let Err(unverified) = report.read_process(plan, container, cgroups)
        {
            report.unverified.push(unverified.about("the process"));
        }
        report
    }

    /// Verifies what a cgroup holds, as after an update: by then the container's files are its own.
    pub fn read_limits(plan: &Plan, path: &str, cgroups: &Cgroups) -> Self {
        Self::read_limits_named(plan, |_| true, path, cgroups)
    }

    /// The same for the parts whose names are `wanted`.
    pub fn read_limits_named(
        plan: &Plan,
        wanted: impl Fn(&str) -> bool,
        path: &str,
        cgroups: &Cgroups,
    ) -> Self {
        let cgroup = Cgroup { cgroups, path };
        let mut report = Self::default();
        for part in applied(plan).filter(|part| wanted(part.name())) {
            let what = format!("its cgroup for {}", part.name());
            report.check(&what, |report| part.verify_cgroup(&cgroup, report));
        }
        report
    }

    fn check(&mut self, what: &str, check: impl FnOnce(&mut Self) -> io::Result<()>) {
        if let Err(error) = check(self) {
            self.unverified.push(unreadable(&error).about(what));
        }
    }

    fn read_process(
        &mut self,
        plan: &Plan,
        container: &ContainerLocation<'_>,
        cgroups: &Cgroups,
    ) -> Result<(), Unverified> {
        let Some(pid) = container.pid else {
            return Err(Unverified::new(Cause::Unreadable, "its id is unknown"));
        };
        let process = match Process::open(pid, container.id.as_str()) {
            Ok(process) => process,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Unverified::exited());
            }
            Err(error) => return Err(unreadable(&error)),
        };
        let cgroup = Cgroup {
            cgroups,
            path: container.cgroups_path,
        };
        for part in applied(plan).filter(|part| part.shows_in_process()) {
            let what = format!("its process for {}", part.name());
            self.check(&what, |report| {
                part.verify_process(&process, &cgroup, report)
            });
        }
        // These checks follow the reads, so that they vouch for them. The plan's paths mean nothing
        // under chroot.
        if process.has_changed_root() {
            self.lacking.clear();
            let chrooted = Unverified::new(Cause::Unreadable, "it has changed its root");
            self.unverified.push(chrooted.about("its files"));
        }
        if !process.is_alive() {
            self.unisolated.clear();
            self.lacking.clear();
            return Err(Unverified::exited());
        }
        Ok(())
    }
}

fn unreadable(error: &io::Error) -> Unverified {
    let of_file = error.get_ref().and_then(|inner| inner.downcast_ref());
    let from_kernel = of_file.map_or(error, |file: &FileError| &file.cause);
    let cause = match from_kernel.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => Cause::Transient,
        _ => Cause::Unreadable,
    };
    Unverified::new(cause, error)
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
        let container = ContainerLocation {
            id: &"0".parse().unwrap(),
            pid: Some(pid),
            cgroups_path: "",
        };
        Report::read(plan, &container, &Cgroups::V2 { root: "".into() })
    }

    fn read_cgroup(plan: &Plan, file: &str, text: &str) -> Report {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(file), text).unwrap();
        Report::read_limits(
            plan,
            "/",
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
                    && Cause::chief_of(&report.unverified) == Some(Cause::Exited),
                "{report:?}"
            );
        }
    }

    #[test]
    fn a_shortage_is_transient_whichever_file_met_it() {
        let in_cgroup = |errno: Errno| {
            io::Error::other(FileError {
                path: "memory.swap.max".into(),
                cause: errno.into(),
            })
        };
        assert!(unreadable(&Errno::EMFILE.into()).is_transient());
        assert!(unreadable(&in_cgroup(Errno::ENOMEM)).is_transient());
        assert!(!unreadable(&in_cgroup(Errno::EACCES)).is_transient());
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
            let container = ContainerLocation {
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
