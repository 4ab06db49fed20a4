//! Versions of the CDI specification.

use std::fmt;
use std::str::FromStr;

/// A `cdiVersion`. Newer versions compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SpecVersion {
    major: u32,
    minor: u32,
    patch: u32,
}

/// Text that is not a version.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a CDI version; write three numbers, as in 0.6.0")]
pub struct VersionError(String);

impl SpecVersion {
    pub(crate) const OLDEST: Self = Self::new(0, 3, 0);

    /// The published versions that this crate reads.
    pub(crate) const SUPPORTED: [Self; 9] = [
        Self::OLDEST,
        Self::new(0, 4, 0),
        Self::new(0, 5, 0),
        Self::new(0, 6, 0),
        Self::new(0, 7, 0),
        Self::new(0, 8, 0),
        Self::new(1, 0, 0),
        Self::new(1, 1, 0),
        Self::new(1, 1, 1),
    ];

    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }
}

impl FromStr for SpecVersion {
    type Err = VersionError;

    fn from_str(text: &str) -> Result<Self, VersionError> {
        let digits = text.strip_prefix('v').unwrap_or(text);
        let numbers: Result<Vec<u32>, _> = digits.split('.').map(str::parse).collect();
        let version = match numbers.as_deref() {
            Ok(&[major, minor, patch]) => Some(Self::new(major, minor, patch)),
            _ => None,
        };
        // Integer parsing alone would let `+1` and `01` through.
        version
            .filter(|version| version.to_string() == digits)
            .ok_or_else(|| VersionError(text.to_owned()))
    }
}

impl fmt::Display for SpecVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_order_by_number() {
        let parse = |text: &str| text.parse::<SpecVersion>().unwrap();
        assert_eq!(parse("v0.6.0"), SpecVersion::new(0, 6, 0));
        assert!(parse("0.8.0") < parse("0.10.0"));
        assert!(parse("0.10.0") < parse("1.0.0"));
    }

    #[test]
    fn only_three_plain_numbers_parse() {
        for text in [
            "",
            "1.0",
            "1.0.0.0",
            "01.0.0",
            "+1.0.0",
            "1.0.0-rc1",
            "vv1.0.0",
        ] {
            assert!(text.parse::<SpecVersion>().is_err(), "{text}");
        }
    }
}
