//! Which Kubernetes namespaces the policy covers, and so which pods must be isolated.

use wildmatch::WildMatch;

use super::ANNOTATION;
use crate::Refusal;

const LONGEST_NAMESPACE: usize = 63;

/// Why a pod must have a user namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Policy,
    Annotation,
}

impl Reason {
    /// `annotation` is the pod's `cri-shim/userns`. Its author can opt in, and never out.
    pub fn of(is_covered: bool, annotation: Option<&str>) -> Result<Option<Self>, Refusal> {
        match annotation {
            Some(value) if value != "auto" => {
                let value: String = value.chars().take(40).collect();
                Err(
                    Refusal::invalid_argument(format!("annotation {ANNOTATION} is {value:?}"))
                        .way_out("its only value is \"auto\""),
                )
            }
            _ if is_covered => Ok(Some(Self::Policy)),
            asked => Ok(asked.map(|_| Self::Annotation)),
        }
    }

    pub(super) fn way_out(self) -> &'static str {
        match self {
            Self::Policy => "add its namespace to [userns] exempt_namespaces",
            Self::Annotation => "remove its cri-shim/userns annotation",
        }
    }
}

pub fn matches_any(globs: &[String], namespace: &str) -> bool {
    globs
        .iter()
        .any(|glob| WildMatch::new(glob).matches(namespace))
}

/// Whether one of `globs` matches every namespace that `glob` does. It may miss such a one.
pub fn is_within(glob: &str, globs: &[String]) -> bool {
    // Only a `*` can match so long a text, and only a wildcard can match a `?`.
    matches_any(
        globs,
        &glob.replace('*', &"*".repeat(LONGEST_NAMESPACE + 1)),
    )
}

/// Fails on a glob that no namespace can match.
pub fn check_glob(glob: &str) -> Result<(), String> {
    if can_match(glob) {
        return Ok(());
    }
    let meant = likely_meaning(glob).map(|meant| format!("; did you mean {meant}?"));
    Err(format!(
        "no namespace can match {glob:?}: a name has up to {LONGEST_NAMESPACE} of a-z, 0-9 and \
         inner dashes, and the wildcards are * and ?{}",
        meant.unwrap_or_default()
    ))
}

fn can_match(glob: &str) -> bool {
    let is_allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '*' | '?');
    !glob.is_empty()
        && glob.chars().all(is_allowed)
        && glob.trim_matches('-') == glob
        && glob.replace('*', "").len() <= LONGEST_NAMESPACE
}

/// Reads it as a regular expression, a list, or a name in another style.
fn likely_meaning(glob: &str) -> Option<String> {
    let plain = glob.to_lowercase().replace(".*", "*").replace(".+", "?*");
    let plain = plain.replace(['_', '.'], "-").replace('%', "*");
    let plain = plain.replace(['^', '$', '(', ')', '"', '\''], "");
    let parts = plain
        .split([',', ';', '|', ' ', '\t', '\n'])
        .filter(|part| !part.is_empty());
    let complete = |part: &str| {
        if part.ends_with('-') {
            format!("{part}*")
        } else {
            part.to_owned()
        }
    };
    let globs = Vec::from_iter(parts.map(complete));
    let quoted = Vec::from_iter(globs.iter().map(|glob| format!("{glob:?}")));
    (!globs.is_empty() && globs.iter().all(|glob| can_match(glob))).then(|| quoted.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_author_can_opt_in_and_not_out() {
        assert_eq!(Reason::of(false, None), Ok(None));
        assert_eq!(
            Reason::of(false, Some("auto")),
            Ok(Some(Reason::Annotation))
        );
        assert_eq!(Reason::of(true, Some("auto")), Ok(Some(Reason::Policy)));
        Reason::of(true, Some("host")).unwrap_err();
    }
}
