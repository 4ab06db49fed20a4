//! An annotation that is meant for the shim and that it does not know is refused, since the pod
//! would otherwise run without what its author asked for.

use crate::Refusal;

/// `known` has each annotation, and whether a misspelling of it is refused.
pub(crate) fn check<'a>(
    keys: impl Iterator<Item = &'a str>,
    known: &[(&str, bool)],
) -> Result<(), Refusal> {
    for key in keys.filter(|key| is_for_us(key) && known.iter().all(|(name, _)| name != key)) {
        let key: String = key.chars().take(80).collect();
        let likeness =
            |name: &str| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), name);
        if let Some((name, true)) = known
            .iter()
            .max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)))
        {
            return Err(
                Refusal::invalid_argument(format!("there is no annotation {key:?}"))
                    .way_out(format!("did you mean {name}?")),
            );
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelling_counts_where_its_edit_is_enforced() {
        let known = [("cri-shim/userns", true), ("cri-shim/swap-max", false)];
        let keys = [
            "cri-shim/userns",
            "CRI_shim/user-ns",
            "cri-shim/swapmax",
            "example.com/userns",
        ];
        assert_eq!(
            keys.map(|key| check([key].into_iter(), &known).is_ok()),
            [true, false, true, true]
        );
    }
}
