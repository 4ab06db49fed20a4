//! Refuses an annotation that is meant for the shim and that it does not know, since the pod would
//! otherwise run without what its author asked for.

use cri_shim_agent::plugins::{CLAIMS_ANNOTATION, DEVICES_ANNOTATION};
use cri_shim_oci::plan::PLAN_LABEL;

use super::{RANGE_LABEL, swap, userns};
use crate::config::{Config, Mode};
use crate::refusal::Refusal;
use crate::runtime::Labels;

pub(super) fn check(annotations: &Labels, policy: &Config) -> Result<(), Refusal> {
    let known = [
        (userns::ANNOTATION, policy.userns.mode),
        (swap::POD_SWAP_MAX, policy.swap.mode),
        (swap::MEMORY_REQUEST, policy.swap.mode),
        (DEVICES_ANNOTATION, policy.cdi.mode),
        (CLAIMS_ANNOTATION, policy.cdi.mode),
    ];
    let is_known = |key: &str| {
        known.iter().any(|(name, _)| *name == key) || [PLAN_LABEL, RANGE_LABEL].contains(&key)
    };
    for key in annotations
        .keys()
        .filter(|key| is_for_us(key) && !is_known(key))
    {
        let key: String = key.chars().take(80).collect();
        let likeness =
            |name: &str| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), name);
        let nearest = known
            .into_iter()
            .max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)));
        if let Some((name, _)) = nearest.filter(|(_, mode)| policy.mode_of(*mode) == Mode::Enforce)
        {
            return Err(Refusal::Invalid(format!(
                "there is no annotation {key:?}; did you mean {name}?"
            )));
        }
    }
    Ok(())
}

/// Its prefix is `cri-shim`, in whatever spelling.
fn is_for_us(key: &str) -> bool {
    key.split_once('/').is_some_and(|(prefix, _)| {
        let name = prefix.split('.').next().unwrap_or_default();
        name.replace(['-', '_'], "").eq_ignore_ascii_case("crishim")
    })
}
