//! The address of a Unix socket, as people write it for the kubelet or crictl.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a Unix socket; write its path, or unix:// and its absolute path")]
pub struct EndpointError(String);

impl Endpoint {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let path = match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            Some(path) => path.starts_with('/').then_some(path),
            None => (!text.is_empty() && !text.contains("://")).then_some(text),
        };
        path.map(Self::at).ok_or_else(|| EndpointError(text.into()))
    }
}

impl TryFrom<String> for Endpoint {
    type Error = EndpointError;

    fn try_from(text: String) -> Result<Self, EndpointError> {
        text.parse()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
