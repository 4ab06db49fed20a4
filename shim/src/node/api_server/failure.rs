//! Why the API server cannot be reached, in words that hold nothing of the kubeconfig.
//!
//! kube's own errors quote the file around a YAML error, a credential plugin's environment and
//! output, and a proxy's URL. Any of those may hold a token.

use std::error::Error;
use std::iter::successors;

use kube::client::AuthError;
use kube::config::{KubeconfigError, LoadDataError};

pub(crate) fn describe(error: &(dyn Error + 'static)) -> String {
    // kube wraps what the connection below it has returned.
    let error = match error.downcast_ref() {
        Some(kube::Error::Service(cause)) => &**cause,
        _ => error,
    };
    let chain = || successors(Some(error), |&error| error.source());
    chain()
        .find_map(without_secrets)
        .unwrap_or_else(|| format!("{error} ({})", chain().last().unwrap_or(error)))
}

/// Returns `None` for an error whose own text is safe.
fn without_secrets(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(error) = error.downcast_ref() {
        return match error {
            KubeconfigError::Parse(cause) => {
                let place = cause
                    .location()
                    .map(|at| format!(" at line {}, column {}", at.line(), at.column()));
                Some(format!(
                    "the kubeconfig is malformed{}",
                    place.unwrap_or_default()
                ))
            }
            // A line that has slipped into the one above becomes part of these names.
            KubeconfigError::LoadContext(_) => {
                Some("the kubeconfig lacks its current context".into())
            }
            KubeconfigError::LoadClusterOfContext(_) => {
                Some("the kubeconfig lacks the cluster of its current context".into())
            }
            _ => None,
        };
    }
    if let Some(LoadDataError::ReadFile(cause, _)) = error.downcast_ref() {
        return Some(format!(
            "cannot read a certificate or key that the kubeconfig names: {cause}"
        ));
    }
    if let Some(error) = error.downcast_ref() {
        return Some(match error {
            AuthError::AuthExecRun { out, .. } => format!(
                "the kubeconfig's credential plugin failed with {}",
                out.status
            ),
            AuthError::AuthExecStart(cause) => {
                format!("cannot run the kubeconfig's credential plugin: {cause}")
            }
            AuthError::ReadTokenFile(cause, _) => {
                format!("cannot read the kubeconfig's tokenFile: {cause}")
            }
            _ => "the kubeconfig's credentials are unusable".into(),
        });
    }
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(format!("it answers {}: {}", status.code, status.message)),
        kube::Error::ProxyProtocolUnsupported { .. }
        | kube::Error::ProxyProtocolDisabled { .. } => {
            Some("the proxy is not an HTTP or HTTPS one".into())
        }
        _ => None,
    }
}
