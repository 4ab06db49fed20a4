//! Runs of host ids that somebody holds, of any size and anywhere.

use std::fmt;
use std::str::FromStr;

use super::{IdRange, IdRangeError};
use crate::userns::IdSpan;

/// The user whose subordinate ids are the shim's to assign. Such a line keeps `useradd` off the pool.
const OWN_USER: &str = "cri-shim";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostIds {
    first: u32,
    count: u32,
}

impl HostIds {
    fn new(first: u64, count: u64) -> Option<Self> {
        Some(Self {
            first: first.try_into().ok()?,
            count: count.try_into().unwrap_or(u32::MAX),
        })
    }

    pub(super) fn first(self) -> u64 {
        self.first.into()
    }

    /// The id after the last one; wide, so that it cannot wrap.
    pub(super) fn end(self) -> u64 {
        self.first() + u64::from(self.count)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.first().max(other.first()) < self.end().min(other.end())
    }

    /// How many of a pool's ranges of `size` ids these take up. A part of one counts as a whole.
    pub fn share_of(self, pool: IdRange, size: u32) -> usize {
        let pool = Self::from(pool);
        let first = self.first().max(pool.first());
        let within = self.end().min(pool.end()).saturating_sub(first);
        usize::try_from(within.div_ceil(size.into())).unwrap_or(usize::MAX)
    }
}

/// Other users' ids in the text of `/etc/subuid` or `/etc/subgid`. It passes over a line that
/// does not start with `NAME:FIRST:COUNT`.
///
/// shadow's tools read numbers as C does and Go's read them as decimal, so both readings count.
pub fn subordinate_ids(text: &str) -> impl Iterator<Item = HostIds> {
    text.lines().flat_map(|line| {
        let read = |number: fn(&str) -> Option<u64>| {
            let mut fields = line.split('#').next()?.split(':').map(str::trim);
            fields.next().filter(|user| *user != OWN_USER)?;
            HostIds::new(number(fields.next()?)?, number(fields.next()?)?)
        };
        let by_c = read(c_number);
        let by_go = read(|text| text.parse().ok());
        by_c.into_iter().chain(by_go.filter(|_| by_go != by_c))
    })
}

fn c_number(text: &str) -> Option<u64> {
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (digits, 16),
        _ if text.starts_with('0') => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

impl From<IdRange> for HostIds {
    fn from(IdRange { first, count }: IdRange) -> Self {
        Self { first, count }
    }
}

impl From<IdSpan> for HostIds {
    fn from(span: IdSpan) -> Self {
        Self {
            first: span.host,
            count: span.count,
        }
    }
}

impl FromStr for HostIds {
    type Err = IdRangeError;

    fn from_str(text: &str) -> Result<Self, IdRangeError> {
        let (first, count) = super::first_and_count(text)?;
        Self::new(first, count).ok_or(IdRangeError::High)
    }
}

impl fmt::Display for HostIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.first, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<String> {
        subordinate_ids(text).map(|ids| ids.to_string()).collect()
    }

    #[test]
    fn only_other_users_lines_count() {
        let text =
            "# a:1:2\nalice:100000:65536\r\n\ncri-shim:1048576:65536\nbroken:7\n1001:5:99999999999";
        assert_eq!(found(text), ["100000:65536", "5:4294967295"]);
    }

    #[test]
    fn ids_count_however_another_tool_would_read_them() {
        assert_eq!(found("a:0x100000:0X10000"), ["1048576:65536"]);
        assert_eq!(found("a:04000000:9"), ["1048576:9", "4000000:9"]);
        assert_eq!(found("a:7:9:\nb:8:9 # a note"), ["7:9", "8:9"]);
    }
}
