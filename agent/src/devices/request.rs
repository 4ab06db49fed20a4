//! The annotations with which a container asks for hosted devices.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::excerpt;

/// Holds `RESOURCE=COUNT`, comma-separated.
pub const DEVICES_ANNOTATION: &str = "cri-shim/devices";
/// Holds `DRIVER/CLAIM/UID[/REQUEST]`, comma-separated.
pub const CLAIMS_ANNOTATION: &str = "cri-shim/claims";
pub const ANNOTATIONS: [&str; 2] = [DEVICES_ANNOTATION, CLAIMS_ANNOTATION];

/// The texts of a container's two annotations, of which one may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostedRequest<'a> {
    pub devices: &'a str,
    pub claims: &'a str,
}

impl<'a> HostedRequest<'a> {
    /// Returns `None` for a container that asks for nothing.
    pub fn of(annotations: &'a BTreeMap<String, String>) -> Option<Self> {
        let text = |key| annotations.get(key).map_or("", |text| text.trim());
        let devices = text(DEVICES_ANNOTATION);
        let claims = text(CLAIMS_ANNOTATION);
        let asks = !devices.is_empty() || !claims.is_empty();
        asks.then_some(Self { devices, claims })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(
        "{DEVICES_ANNOTATION} holds {0:?}, which is not RESOURCE=COUNT, as in example.com/gpu=2"
    )]
    Count(String),
    #[error("{DEVICES_ANNOTATION} names {0} twice")]
    Repeated(String),
    #[error(
        "{CLAIMS_ANNOTATION} holds {0:?}, which is not DRIVER/CLAIM/UID or DRIVER/CLAIM/UID/REQUEST"
    )]
    Claim(String),
    #[error("{CLAIMS_ANNOTATION} needs the pod's namespace, and {0:?} is not one")]
    Namespace(String),
}

/// One driver's share of a ResourceClaim: all that it takes to prepare or unprepare it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub driver: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A container's use of a claim.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimUse {
    pub claim: Claim,
    /// Without one, the container gets the devices of every request.
    pub request: Option<String>,
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "claim {}/{}", self.namespace, self.name)
    }
}

/// How many devices of each resource a [`DEVICES_ANNOTATION`] asks for. Zeros are left out.
pub fn device_counts(text: &str) -> Result<BTreeMap<String, u16>, RequestError> {
    let mut counts = BTreeMap::new();
    for item in items(text) {
        let parsed = item.split_once('=').and_then(|(resource, count)| {
            let resource = Some(resource.trim()).filter(|name| is_resource_name(name))?;
            Some((resource, count.trim().parse().ok()?))
        });
        let (resource, count) = parsed.ok_or_else(|| RequestError::Count(excerpt(item)))?;
        if counts.insert(resource.to_owned(), count).is_some() {
            return Err(RequestError::Repeated(resource.to_owned()));
        }
    }
    counts.retain(|_, count| *count > 0);
    Ok(counts)
}

/// The claims in a [`CLAIMS_ANNOTATION`]. As in Kubernetes, they are in the pod's `namespace`.
pub fn claim_uses(text: &str, namespace: &str) -> Result<Vec<ClaimUse>, RequestError> {
    let parse = |item: &str| {
        let parts: Vec<&str> = item.split('/').collect();
        let (&[driver, name, uid], rest) = parts.split_first_chunk()?;
        // The driver and the UID together name a file.
        let is_valid = rest.len() <= 1
            && is_name(driver, 63)
            && is_name(name, 253)
            && is_name(uid, 64)
            && rest.iter().all(|request| is_name(request, 63));
        is_valid.then(|| ClaimUse {
            claim: Claim {
                driver: driver.to_owned(),
                namespace: namespace.to_owned(),
                name: name.to_owned(),
                uid: uid.to_owned(),
            },
            request: rest.first().map(|request| (*request).to_owned()),
        })
    };
    if !is_name(namespace, 63) && items(text).next().is_some() {
        return Err(RequestError::Namespace(excerpt(namespace)));
    }
    items(text)
        .map(|item| parse(item).ok_or_else(|| RequestError::Claim(excerpt(item))))
        .collect()
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    let items = text.split(',').map(str::trim);
    items.filter(|item| !item.is_empty())
}

/// `domain/name`, outside the domain that Kubernetes keeps for itself.
pub fn is_resource_name(text: &str) -> bool {
    text.split_once('/').is_some_and(|(domain, name)| {
        is_name(domain, 253)
            && !domain.ends_with("kubernetes.io")
            && is_name(&name.replace('_', "-"), 63)
    })
}

/// Letters, digits, dots and dashes, with a letter or digit at each end.
fn is_name(text: &str, longest: usize) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_annotation_asks_unless_it_is_blank() {
        let asks = |key: &str, text: &str| {
            HostedRequest::of(&[(key.to_owned(), text.to_owned())].into()).is_some()
        };
        assert!(asks(DEVICES_ANNOTATION, "a.io/gpu=1"));
        assert!(asks(CLAIMS_ANNOTATION, "d.io/c/1"));
        assert!(!asks(DEVICES_ANNOTATION, " \n"));
        assert!(!asks("example.com/devices", "a.io/gpu=1"));
    }

    #[test]
    fn counts_may_be_typed_loosely() {
        let counts = device_counts(" a.io/gpu = 2,\n b.io/mig-1g.5gb=1, c.io/x_y=0,").unwrap();
        let wanted = [("a.io/gpu".into(), 2), ("b.io/mig-1g.5gb".into(), 1)];
        assert_eq!(counts, wanted.into());
    }

    #[test]
    fn a_bad_count_is_quoted() {
        for text in [
            "a.io/gpu",
            "gpu=1",
            "a.io/gpu=-1",
            "a.io/gpu=0.5",
            "a.io/gpu=99999",
            "kubernetes.io/x=1",
        ] {
            let error = device_counts(text).unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
        let error = device_counts("a.io/gpu=1,a.io/gpu=1").unwrap_err();
        assert!(error.to_string().ends_with("a.io/gpu twice"));
    }

    #[test]
    fn a_claim_has_three_parts_and_perhaps_a_request() {
        let uses = claim_uses("d.io/c/1-2, d.io/c/1-2/big", "team").unwrap();
        assert_eq!(uses[0].claim.to_string(), "claim team/c");
        assert_eq!(uses[0].claim, uses[1].claim);
        let requests = uses.iter().map(|used| used.request.as_deref());
        assert_eq!(requests.collect::<Vec<_>>(), [None, Some("big")]);

        for text in [
            "c",
            "d.io/c",
            "d.io/c/",
            "d.io/c/..",
            "../c/1",
            "d.io/c/1/r/s",
            "d_x/c/1",
        ] {
            assert!(claim_uses(text, "team").is_err(), "{text}");
        }
        assert!(claim_uses("d.io/c/1", "").is_err());
    }
}
