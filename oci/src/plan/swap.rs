//! The part of a plan that limits a container's swap.

use std::io;

use cri_shim_agent::swap::{SWAP_MAX, Swap, SwapControl};
use nix::unistd::{SysconfVar, sysconf};
use serde_json::Value;

use super::{Applied, Target};
use crate::Report;
use crate::json::{Malformed, object_at};
use crate::verify::Cgroup;

impl Applied for Swap {
    fn edit_config(&self, config: &mut Value, _: &Target<'_>) -> Result<(), Malformed> {
        limit_swap(config, &["linux", "resources"], self)
    }

    fn edit_update(&self, resources: &mut Value) -> Result<(), Malformed> {
        limit_swap(resources, &[], self)
    }

    fn verify_cgroup(&self, cgroup: &Cgroup<'_>, report: &mut Report) -> io::Result<()> {
        if !self.is_held() {
            return Ok(());
        }
        let held = cgroup.swap_limit()?;
        let page = sysconf(SysconfVar::PAGE_SIZE)?.and_then(|size| u64::try_from(size).ok());
        let page = page.ok_or_else(|| io::Error::other("the page size is unknown"))?;
        // The kernel counts whole pages, and shows a limit past its largest count as `max`.
        let capped = |bytes: u64| bytes.min(i64::MAX.unsigned_abs());
        if capped(held.unwrap_or(u64::MAX)).abs_diff(capped(self.bytes)) >= page {
            let is_forbidden =
                (self.facts.ceiling).is_some_and(|most| held.unwrap_or(u64::MAX) > most);
            let held = held.map_or("unlimited".to_owned(), |bytes| format!("{bytes} bytes"));
            let findings = if self.is_imposed() || is_forbidden {
                &mut report.unheld
            } else {
                &mut report.changed
            };
            findings.push(format!("its swap is {held} in place of {}", self.text()));
        }
        Ok(())
    }
}

fn limit_swap(document: &mut Value, resources: &[&str], swap: &Swap) -> Result<(), Malformed> {
    if !swap.is_held() {
        return Ok(());
    }
    let is_ours = swap.is_imposed() || swap.is_at_ceiling();
    let memory = object_at(document, resources)?.get_mut("memory");
    let memory = memory.and_then(Value::as_object_mut);
    if swap.control != SwapControl::V2 {
        if let Some(memory) = memory.filter(|_| is_ours)
            && let Some(limit) = memory.get("limit").and_then(Value::as_u64)
            && limit > 0
        {
            memory.insert("swap".into(), limit.into());
        }
        return Ok(());
    }
    // `unified` alone: given `memory.swap` too, systemd would restore that one at a reload.
    if let Some(memory) = memory {
        memory.remove("swap");
    }
    let unified = object_at(document, &[resources, &["unified"]].concat())?;
    if is_ours || !unified.contains_key(SWAP_MAX) {
        unified.insert(SWAP_MAX.into(), swap.text().into());
    }
    Ok(())
}
