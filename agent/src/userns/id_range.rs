//! Ranges of host ids, and the choice of a free one for a pod.

mod allocator;
mod host_ids;
mod request;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use self::allocator::{HeldIds, RangeAllocator, RangeRequest, Source};
pub use self::host_ids::{HostIds, subordinate_ids};
pub use self::request::HostIdsRequest;
use crate::userns::{IdMapping, IdSpan};

/// Enough for every id that images commonly use, `nobody` included.
pub const IDS_PER_POD: u32 = 65_536;

/// `FIRST:COUNT` host ids, used for users and groups alike. It holds none of the host's own low
/// ids, has room for a pod, and does not wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct IdRange {
    first: u32,
    count: u32,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum IdRangeError {
    #[error("{0:?} is not FIRST:COUNT, such as 1048576:7208960")]
    Syntax(String),
    #[error("the range starts at {0}, among the host's own ids; start at {IDS_PER_POD} or above")]
    Low(u64),
    #[error("the range holds {0} ids and one pod needs {IDS_PER_POD}")]
    Small(u64),
    #[error("the range runs past the highest id, {}", u32::MAX - 1)]
    High,
}

impl IdRange {
    pub fn new(first: u64, count: u64) -> Result<Self, IdRangeError> {
        if first < IDS_PER_POD.into() {
            return Err(IdRangeError::Low(first));
        }
        if count < IDS_PER_POD.into() {
            return Err(IdRangeError::Small(count));
        }
        match (u32::try_from(first), u32::try_from(count)) {
            (Ok(first), Ok(count)) if first.checked_add(count).is_some() => {
                Ok(Self { first, count })
            }
            _ => Err(IdRangeError::High),
        }
    }

    /// How many pods this range holds, as a pool.
    pub fn capacity(self, ids_per_pod: u32) -> u32 {
        self.count / ids_per_pod
    }

    /// The mapping that makes the first id the container's root.
    pub fn mapping(self) -> IdMapping {
        let span = IdSpan {
            container: 0,
            host: self.first,
            count: self.count,
        };
        IdMapping {
            uids: vec![span],
            gids: vec![span],
        }
    }
}

impl FromStr for IdRange {
    type Err = IdRangeError;

    fn from_str(text: &str) -> Result<Self, IdRangeError> {
        let (first, count) = first_and_count(text)?;
        Self::new(first, count)
    }
}

fn first_and_count(text: &str) -> Result<(u64, u64), IdRangeError> {
    let numbers = text
        .split_once(':')
        .and_then(|(first, count)| Some((first.trim().parse().ok()?, count.trim().parse().ok()?)));
    numbers.ok_or_else(|| IdRangeError::Syntax(text.chars().take(40).collect()))
}

impl fmt::Display for IdRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.first, self.count)
    }
}

impl TryFrom<String> for IdRange {
    type Error = IdRangeError;

    fn try_from(text: String) -> Result<Self, IdRangeError> {
        text.parse()
    }
}

impl From<IdRange> for String {
    fn from(range: IdRange) -> Self {
        range.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsafe_range_says_why() {
        for (text, error) in [
            ("65536", IdRangeError::Syntax("65536".into())),
            ("0:65536", IdRangeError::Low(0)),
            ("65536:100", IdRangeError::Small(100)),
            ("4294901760:65536", IdRangeError::High),
            ("99999999999:65536", IdRangeError::High),
        ] {
            assert_eq!(text.parse::<IdRange>(), Err(error));
        }
        assert!("4294901759:65536".parse::<IdRange>().is_ok());
    }
}
