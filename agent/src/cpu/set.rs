//! Sets of CPUs, in the kernel's list format (`0-3,8`).

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The kernel's own ceiling (`NR_CPUS`); it also bounds the work that one range can cause.
const CPU_LIMIT: u16 = 8192;
const WORD_BITS: u16 = 64;

/// One bit for each CPU. The last word is never 0, so equal sets compare equal.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet(Vec<u64>);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error(
    "{part:?} is not a CPU or a rising range of CPUs below {CPU_LIMIT}; write a list such as 0-3,8"
)]
pub struct CpuListError {
    part: String,
}

impl CpuSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn contains(&self, cpu: u16) -> bool {
        self.word((cpu / WORD_BITS).into()) >> (cpu % WORD_BITS) & 1 == 1
    }

    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        let bits = self.0.len() * usize::from(WORD_BITS);
        (0..=u16::MAX).take(bits).filter(|&cpu| self.contains(cpu))
    }

    #[must_use]
    pub fn with(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a | b)
    }

    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a & !b)
    }

    #[must_use]
    pub fn shared_with(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a & b)
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or_default()
    }

    fn combine(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        let indexes = 0..self.0.len().max(other.0.len());
        let mut words: Vec<_> = (indexes.map(|i| operation(self.word(i), other.word(i)))).collect();
        while words.pop_if(|word| *word == 0).is_some() {}
        Self(words)
    }
}

impl Extend<u16> for CpuSet {
    fn extend<I: IntoIterator<Item = u16>>(&mut self, cpus: I) {
        for cpu in cpus {
            let index = usize::from(cpu / WORD_BITS);
            self.0.resize(self.0.len().max(index + 1), 0);
            self.0[index] |= 1 << (cpu % WORD_BITS);
        }
    }
}

impl FromIterator<u16> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u16>>(cpus: I) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let cpu = |text: &str| {
            text.trim()
                .parse::<u16>()
                .ok()
                .filter(|&cpu| cpu < CPU_LIMIT)
        };
        let mut ranges = Vec::new();
        for part in list.split(',').map(str::trim).filter(|p| !p.is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (cpu(first), cpu(last)) {
                (Some(first), Some(last)) if first <= last => ranges.push((first, last)),
                _ => {
                    let part = part.chars().take(40).collect();
                    return Err(CpuListError { part });
                }
            }
        }
        // In order, so that overlapping ranges are not walked again.
        ranges.sort_unstable();
        let mut cpus = Self::default();
        let mut unseen = 0;
        for (first, last) in ranges {
            cpus.extend(first.max(unseen)..=last);
            unseen = unseen.max(last + 1);
        }
        Ok(cpus)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u16> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

impl TryFrom<String> for CpuSet {
    type Error = CpuListError;

    fn try_from(list: String) -> Result<Self, Self::Error> {
        list.parse()
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn lists_are_normalised() {
        for (typed, normal) in [
            ("", ""),
            ("0-3,8\n", "0-3,8"),
            (" 5, 1 - 2 ,3,", "1-3,5"),
            ("0-7,2-3,7-9", "0-9"),
        ] {
            assert_eq!(typed.parse::<CpuSet>().unwrap().to_string(), normal);
        }
    }

    #[test]
    fn a_bad_list_names_its_bad_part() {
        for part in [
            "3-1",
            "x",
            "-1",
            "1-",
            "1-2-3",
            "1 2",
            "8192",
            "0-4294967295",
        ] {
            let error = format!("0,{part}").parse::<CpuSet>().unwrap_err();
            assert_eq!(error.part, part);
        }
    }

    #[test]
    fn any_set_survives_its_text_and_combines_like_a_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = || -> BTreeSet<u16> { (0..rng.u8(..60)).map(|_| rng.u16(..200)).collect() };
        let set = |cpus: &BTreeSet<u16>| cpus.iter().copied().collect::<CpuSet>();
        for _ in 0..500 {
            let a = draw();
            let b = draw();
            assert_eq!(set(&a).to_string().parse(), Ok(set(&a)));
            assert!(set(&a).len() == a.len() && set(&a).iter().eq(a.iter().copied()));
            assert_eq!(set(&a).with(&set(&b)), set(&(&a | &b)));
            assert_eq!(set(&a).without(&set(&b)), set(&(&a - &b)));
            assert_eq!(set(&a).shared_with(&set(&b)), set(&(&a & &b)));
        }
    }
}
