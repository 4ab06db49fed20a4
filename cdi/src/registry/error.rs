//! Why a request cannot be met, told so that the reader can repair it.
//!
//! The text travels in a gRPC status and ends in a pod's events, so it is one line of bounded size.

use std::path::PathBuf;

use super::catalog::Catalog;
use crate::DeviceName;
use crate::host_node::HostNodeError;
use crate::spec::Violation;

const MAX_LISTED: usize = 8;
const MAX_SUGGESTIONS: usize = 3;
/// Longer names and reasons are cut. This also bounds the quadratic search for the nearest names.
const MAX_QUOTE_CHARS: usize = 300;

/// Why a request cannot be met.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ResolveError(Cause);

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("{0}")]
    Unresolved(String),
    #[error("CDI device {device} (from {file:?}) needs {node:?}, which {reason}")]
    HostNode {
        device: DeviceName,
        file: PathBuf,
        node: String,
        reason: HostNodeError,
    },
    #[error("CDI device {0} clashes with the rest of the request: {1}")]
    Clash(DeviceName, String),
}

impl ResolveError {
    /// Explains why `catalog` has no definition of `names`.
    pub(super) fn unresolved(names: &[&DeviceName], catalog: &Catalog, dirs: &[PathBuf]) -> Self {
        let mut clauses = first_few(names, "devices", |name| explain_miss(name, catalog));
        clauses.push(format!("searched {dirs:?}"));
        let failures: Vec<_> = catalog.failures().collect();
        clauses.extend(first_few(
            &failures,
            "files that failed to load",
            |(path, reason)| format!("{path:?} failed to load: {}", quote(reason)),
        ));
        Self(Cause::Unresolved(clauses.join("; ")))
    }

    pub(super) fn clash(device: DeviceName, violation: Violation) -> Self {
        Self(Cause::Clash(device, quote(&violation.to_string())))
    }

    pub(super) fn host_node(
        device: DeviceName,
        file: PathBuf,
        node: &str,
        reason: HostNodeError,
    ) -> Self {
        Self(Cause::HostNode {
            device,
            file,
            node: quote(node),
            reason,
        })
    }
}

fn first_few<T>(items: &[T], plural: &str, describe: impl Fn(&T) -> String) -> Vec<String> {
    let mut clauses: Vec<_> = items.iter().take(MAX_LISTED).map(describe).collect();
    if items.len() > MAX_LISTED {
        clauses.push(format!("and {} more {plural}", items.len() - MAX_LISTED));
    }
    clauses
}

fn explain_miss(name: &DeviceName, catalog: &Catalog) -> String {
    let wanted = quote(name.as_str());
    if let Some((first, second)) = catalog.dispute(name) {
        return format!(
            "CDI device {wanted} is defined in both {first:?} and {second:?} (remove one)"
        );
    }
    match nearest(&wanted, catalog).as_slice() {
        [] => format!("unknown CDI device {wanted} (no spec defines any device)"),
        names => format!(
            "unknown CDI device {wanted} (nearest: {})",
            names.join(", ")
        ),
    }
}

fn nearest(wanted: &str, catalog: &Catalog) -> Vec<String> {
    let mut ranked: Vec<_> = (catalog.names())
        .map(|name| quote(name.as_str()))
        .map(|name| (strsim::levenshtein(wanted, &name), name))
        .collect();
    ranked.sort_unstable();
    ranked.truncate(MAX_SUGGESTIONS);
    ranked.into_iter().map(|(_, name)| name).collect()
}

/// Another's text, cut to size and kept to one line.
fn quote(text: &str) -> String {
    let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut quoted: String = chars.by_ref().take(MAX_QUOTE_CHARS).collect();
    if chars.next().is_some() {
        quoted.push('…');
    }
    quoted
}
