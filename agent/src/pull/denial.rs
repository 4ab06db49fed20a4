//! Tells a missing pull secret from a bad one, which takes both the request and the error.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde_json::Value;

use super::{Credentials, subject};

const NOTHING_SENT: &str = "no credentials were sent";
const REJECTED: &str = "credentials were rejected";

/// What a request has offered the registry. It holds no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Nothing,
    Credentials {
        /// Of a token that carries its expiry, if that is past.
        expired: Option<SystemTime>,
    },
}

impl Sent {
    pub fn of(credentials: &Credentials<'_>, now: SystemTime) -> Self {
        if *credentials == Credentials::default() {
            return Self::Nothing;
        }
        let login = decode(credentials.auth)
            .and_then(|login| String::from_utf8(login).ok())
            .unwrap_or_default();
        let in_login = login.split_once(':').map_or("", |(_, password)| password);
        let tokens = [
            credentials.password,
            in_login,
            credentials.identity_token,
            credentials.registry_token,
        ];
        Self::Credentials {
            expired: tokens
                .into_iter()
                .filter_map(expiry)
                .find(|&expiry| expiry <= now),
        }
    }

    /// One sentence without `": "`, like all advice.
    pub(super) fn advice(self, image: &str) -> String {
        let registry = subject::registry_of(image);
        match self {
            Self::Nothing => format!(
                "{NOTHING_SENT} for {registry}, since no pull secret of the pod matches its host, and any in the runtime's own \
                 config did not do; add a pull secret, or check the image's name"
            ),
            Self::Credentials {
                expired: Some(expiry),
            } => {
                format!(
                    "{REJECTED} by {registry}, and their token expired at {}; renew the pull secret",
                    humantime::format_rfc3339_seconds(expiry)
                )
            }
            Self::Credentials { expired: None } => {
                format!(
                    "{REJECTED} by {registry}; check the pull secret, its access to the repository, and the image's name"
                )
            }
        }
    }
}

/// The advice in an error that the shim has already explained.
pub(super) fn earlier_advice(after_reason: &str) -> Option<&str> {
    let advice = after_reason.split(": ").next()?;
    let is_ours = [NOTHING_SENT, REJECTED]
        .iter()
        .any(|start| advice.starts_with(start));
    (is_ours && advice.len() < 500).then_some(advice)
}

fn decode(text: &str) -> Option<Vec<u8>> {
    let text = text.trim().trim_end_matches('=');
    STANDARD_NO_PAD
        .decode(text)
        .or_else(|_| URL_SAFE_NO_PAD.decode(text))
        .ok()
}

/// A JWT has it as `exp` in its middle part. An ECR password is JSON in base64, with `expiration`.
fn expiry(token: &str) -> Option<SystemTime> {
    let (part, key) = token
        .split('.')
        .nth(1)
        .map_or((token, "expiration"), |claims| (claims, "exp"));
    let document: Value = serde_json::from_slice(&decode(part)?).ok()?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(document[key].as_f64()?).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiry_is_read_from_each_field_and_only_when_it_is_past() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let jwt = format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(r#"{"exp": 1000}"#));
        let ecr = STANDARD_NO_PAD.encode(r#"{"payload": "x", "expiration": 1000}"#);
        let login = STANDARD_NO_PAD.encode(format!("AWS:{ecr}"));
        let none = Credentials::default();
        for credentials in [
            Credentials {
                password: &jwt,
                ..none
            },
            Credentials {
                password: &ecr,
                ..none
            },
            Credentials {
                auth: &login,
                ..none
            },
            Credentials {
                identity_token: &jwt,
                ..none
            },
            Credentials {
                registry_token: &jwt,
                ..none
            },
        ] {
            assert_eq!(
                Sent::of(&credentials, at(999)),
                Sent::Credentials { expired: None }
            );
            assert_eq!(
                Sent::of(&credentials, at(2000)),
                Sent::Credentials {
                    expired: Some(at(1000))
                }
            );
        }
        for claims in [
            r#"{"exp": -1}"#,
            r#"{"exp": 1e300}"#,
            r#"{"exp": "soon"}"#,
            "[]",
            "",
        ] {
            let password = &format!("a.{}.b", URL_SAFE_NO_PAD.encode(claims));
            assert_eq!(
                Sent::of(&Credentials { password, ..none }, at(2000)),
                Sent::Credentials { expired: None }
            );
        }
        assert_eq!(Sent::of(&none, at(0)), Sent::Nothing);
    }
}
