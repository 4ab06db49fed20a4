//! The part of a plan that sets a container's CPUs.

use std::io;

use cri_shim_agent::cpu::{CpuRole, CpuSet, Cpus};
use nix::sched::{self, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Applied, Target};
use crate::Report;
use crate::json::{Malformed, object_at};
use crate::verify::{Cgroup, Process};

impl Applied for Cpus {
    fn edit_config(&self, config: &mut Value, _: &Target<'_>) -> Result<(), Malformed> {
        if self.is_imposed() {
            let cpu = object_at(config, &["linux", "resources", "cpu"])?;
            let kept = unreserved(cpu.get("cpus"), self)?;
            let kept = kept.as_ref().unwrap_or(&self.allowed);
            cpu.insert("cpus".into(), kept.to_string().into());
        }
        Ok(())
    }

    fn edit_update(&self, resources: &mut Value) -> Result<(), Malformed> {
        if self.is_imposed()
            && let Some(sent) = resources.pointer_mut("/cpu/cpus")
            && let Some(kept) = unreserved(Some(sent), self)?
        {
            *sent = kept.to_string().into();
        }
        Ok(())
    }

    /// Or the container would inherit the daemon's affinity, and use only those of its CPUs that
    /// are in it. Verification tells if this has failed.
    fn prepare_to_exec(&self) -> io::Result<()> {
        let own = Pid::from_raw(0);
        // The first call fails on a machine with more CPUs than the mask holds.
        if let Ok(mut mask) = sched_getaffinity(own) {
            let filled = (0..sched::CpuSet::count()).try_for_each(|cpu| mask.set(cpu));
            let _ = filled.and_then(|()| sched_setaffinity(own, &mask));
        }
        Ok(())
    }

    fn verify_cgroup(&self, cgroup: &Cgroup<'_>, report: &mut Report) -> io::Result<()> {
        let held = cgroup.cpus()?;
        let reserved = held.shared_with(&self.barred());
        let is_fault = match self.role {
            CpuRole::Kubelet => false,
            // A parent cgroup may well narrow it.
            CpuRole::Shared => !held.without(&self.allowed).is_empty(),
            CpuRole::Exclusive => true,
        };
        if !reserved.is_empty() {
            report
                .unheld
                .push(format!("it may run on reserved CPUs {reserved}"));
        } else if held != self.allowed {
            let findings = if is_fault {
                &mut report.unheld
            } else {
                &mut report.changed
            };
            findings.push(format!("its CPUs are {held} in place of {}", self.allowed));
        }
        Ok(())
    }

    fn shows_in_process(&self) -> bool {
        self.is_imposed()
    }

    /// A process keeps its parent's affinity within its cpuset, unless the OCI runtime resets it.
    /// Any other narrowing is the container's own choice.
    fn verify_process(
        &self,
        process: &Process,
        cgroup: &Cgroup<'_>,
        report: &mut Report,
    ) -> io::Result<()> {
        let cpuset = cgroup.cpus()?;
        let own = process.affinity()?;
        if own != cpuset && own == process.parents_affinity()?.shared_with(&cpuset) {
            let findings = match self.role {
                CpuRole::Exclusive => &mut report.lacking,
                _ => &mut report.changed,
            };
            findings.push(format!(
                "of its CPUs {cpuset} it may use only {own}, as it has inherited the runtime's \
                 affinity; upgrade the OCI runtime, or install cri-shim-oci"
            ));
        }
        Ok(())
    }
}

/// What is left of the document's own set, which an NRI plugin may have chosen after the kubelet.
fn unreserved(sent: Option<&Value>, cpus: &Cpus) -> Result<Option<CpuSet>, Malformed> {
    if cpus.role != CpuRole::Kubelet {
        return Ok(Some(cpus.allowed.clone()));
    }
    let Some(sent) = sent.filter(|sent| !sent.is_null()) else {
        return Ok(None);
    };
    let sent: Option<CpuSet> = sent.as_str().and_then(|list| list.parse().ok());
    let sent = sent.ok_or_else(|| Malformed::new(&["cpu", "cpus"], "a list of CPUs"))?;
    Ok(Some(sent.without(&cpus.barred())).filter(|kept| !kept.is_empty()))
}
