//! The CPUs of one container. Their JSON form is stored.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::CpuSet;
use crate::Refusal;

/// What the kubelet sends for one CPU, and the most that it ever sends.
const SHARES_PER_CPU: i64 = 1024;
const MOST_SHARES: i64 = 262_144;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpus {
    pub allowed: CpuSet,
    pub reserved: CpuSet,
    pub role: CpuRole,
    /// The kubelet's set; empty if it sent none.
    pub asked: CpuSet,
    /// How many CPUs its request entitles it to have for itself.
    pub exclusive: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CpuRole {
    /// The kubelet chooses; the shim takes out the reserved ones.
    #[default]
    #[serde(rename = "agent")]
    Kubelet,
    /// All that are neither reserved nor another container's own.
    Shared,
    Exclusive,
}

impl Cpus {
    /// For a container that has no CPUs of its own, on a node that has `all`. `asked` may be empty.
    pub fn shared(
        asked: CpuSet,
        all: &CpuSet,
        reserved: &CpuSet,
        exclusive: &CpuSet,
    ) -> Result<Self, Refusal> {
        let pool = all.without(reserved).without(exclusive);
        if pool.is_empty() {
            return Err(Refusal::resource_exhausted(format!(
                "no CPU is left to share: [{reserved}] are reserved and [{exclusive}] \
                 exclusive"
            ))
            .way_out("stop a pod that has exclusive CPUs, or shrink [cpu] reserved"));
        }
        let wanted = Some(asked.shared_with(&pool)).filter(|wanted| !wanted.is_empty());
        Ok(Self {
            allowed: wanted.unwrap_or(pool),
            reserved: reserved.clone(),
            role: CpuRole::Shared,
            asked,
            exclusive: 0,
        })
    }

    /// The kubelet's set, or else `all`, less the reserved ones.
    pub fn kept(
        asked: CpuSet,
        all: &CpuSet,
        reserved: &CpuSet,
        exclusive: usize,
    ) -> Result<Self, Refusal> {
        let all = if asked.is_empty() { all } else { &asked };
        let allowed = all.without(reserved);
        let way_out = "give it others, or shrink [cpu] reserved";
        if allowed.is_empty() {
            return Err(Refusal::failed_precondition(format!(
                "all of its CPUs ({all}) are reserved ({reserved})"
            ))
            .way_out(way_out));
        }
        if allowed != *all && allowed.len() < exclusive {
            return Err(Refusal::failed_precondition(format!(
                "it asks for {exclusive} whole CPUs, and of its set {all} only {allowed} is \
                 not reserved ({reserved})"
            ))
            .way_out(way_out));
        }
        Ok(Self {
            allowed,
            reserved: reserved.clone(),
            role: CpuRole::Kubelet,
            asked,
            exclusive,
        })
    }

    /// A new container is refused if it would get none of the CPUs that it asks for.
    pub fn check_asked(&self) -> Result<(), Refusal> {
        if self.asked.is_empty() || !self.asked.shared_with(&self.allowed).is_empty() {
            return Ok(());
        }
        Err(Refusal::failed_precondition(format!(
            "all of its CPUs ({}) are reserved or exclusive",
            self.asked
        ))
        .way_out(format!("the shared ones are {}", self.allowed)))
    }

    /// Whether the shim chooses them, or keeps the container off some.
    pub fn is_imposed(&self) -> bool {
        self.role != CpuRole::Kubelet || !self.barred().is_empty()
    }

    /// The reserved CPUs, less those of an update that had to be forwarded as it was.
    pub fn barred(&self) -> CpuSet {
        self.reserved.without(&self.allowed)
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = match self.role {
            CpuRole::Kubelet => "",
            CpuRole::Shared => "shared ",
            CpuRole::Exclusive => "exclusive ",
        };
        write!(f, "{role}CPUs {}", self.allowed)?;
        if self.reserved.is_empty() {
            return Ok(());
        }
        write!(f, " ({} reserved)", self.reserved)
    }
}

/// The CPUs that a container of a Guaranteed pod requests, if they are a whole number; else 0.
pub fn whole_cpus(shares: i64, quota: i64, period: i64) -> usize {
    let (amount, unit) = match quota {
        1.. => (quota, period),
        _ => (shares, SHARES_PER_CPU),
    };
    let count = amount / unit;
    let is_requested = [0, count.saturating_mul(SHARES_PER_CPU).min(MOST_SHARES)].contains(&shares);
    if amount % unit == 0 && is_requested {
        usize::try_from(count).unwrap_or_default()
    } else {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    #[test]
    fn whole_cpus_are_read_from_the_quota_or_the_shares() {
        for (shares, quota, period, expected) in [
            (2048, 200_000, 100_000, 2),
            (2048, -1, 100_000, 2),
            (0, 100_000, 100_000, 1),
            (262_144, 3_000_000, 10_000, 300),
            (1536, 150_000, 100_000, 0),
            (1025, 0, 100_000, 0),
            (512, 100_000, 100_000, 0),
            (-1024, 0, 100_000, 0),
            (2, i64::MAX, 1, 0),
        ] {
            assert_eq!(
                whole_cpus(shares, quota, period),
                expected,
                "{shares} {quota}"
            );
        }
    }

    #[test]
    fn a_shared_container_gets_what_is_neither_reserved_nor_exclusive() {
        let shared =
            |asked, exclusive| Cpus::shared(set(asked), &set("0-3"), &set("0"), &set(exclusive));
        assert_eq!(shared("", "1").unwrap().allowed, set("2-3"));
        assert_eq!(shared("0-2", "1").unwrap().allowed, set("2"));
        shared("1", "1").unwrap().check_asked().unwrap_err();
        assert!(matches!(
            shared("", "1-3"),
            Err(Refusal {
                kind: crate::refusal::Kind::ResourceExhausted,
                ..
            })
        ));
    }

    #[test]
    fn the_kubelets_set_loses_the_reserved_cpus_and_no_exclusive_one() {
        let kept = |asked, exclusive| Cpus::kept(set(asked), &set("0-3"), &set("0"), exclusive);
        assert_eq!(kept("", 0).unwrap().allowed, set("1-3"));
        assert_eq!(kept("0-1", 1).unwrap().allowed, set("1"));
        kept("0-1", 2).unwrap_err();
        kept("0", 0).unwrap_err();
    }
}
