//! Short glob patterns that match the functions that ran, and no others that a name can tell from them.
//!
//! A symbol's name holds hashes that change with each compiler. A pattern holds only identifiers.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

pub(super) struct Function {
    /// In Rust's v0 mangling.
    pub(super) name: String,
    pub(super) size: u64,
    pub(super) ran: bool,
}

pub(super) fn cover(functions: &[Function]) -> BTreeSet<String> {
    let words = Vec::from_iter(functions.iter().map(|function| identifiers(&function.name)));
    let mut users: HashMap<&str, BTreeSet<usize>> = HashMap::new();
    for (index, words) in words.iter().enumerate() {
        for word in words {
            users.entry(word).or_default().insert(index);
        }
    }
    let matching = |pattern: &[&str]| {
        let rarest = pattern
            .iter()
            .map(|word| &users[word])
            .min_by_key(|users| users.len());
        let has_in_order = |index: &usize| {
            let mut words = words[*index].iter();
            pattern
                .iter()
                .all(|wanted| words.any(|word| word == wanted))
        };
        Vec::from_iter(rarest.into_iter().flatten().copied().filter(has_in_order))
    };

    let (mut patterns, mut is_covered) = (BTreeSet::new(), vec![false; functions.len()]);
    let mut ran = Vec::from_iter((0..functions.len()).filter(|&index| functions[index].ran));
    ran.sort_by_key(|&index| Reverse(words[index].len()));
    for index in ran {
        if is_covered[index] || words[index].is_empty() {
            continue;
        }
        let waste = |pattern: &[&str]| -> u64 {
            let is_new_and_idle = |other: &usize| !is_covered[*other] && !functions[*other].ran;
            let idle = matching(pattern).into_iter().filter(is_new_and_idle);
            idle.map(|other| functions[other].size).sum()
        };
        let mut pattern = words[index].clone();
        let allowed = waste(&pattern);
        for position in (0..pattern.len()).rev() {
            let shorter = [&pattern[..position], &pattern[position + 1..]].concat();
            if !shorter.is_empty() && waste(&shorter) <= allowed {
                pattern = shorter;
            }
        }
        for other in matching(&pattern) {
            is_covered[other] = true;
        }
        patterns.insert(format!("*{}*", pattern.join("*")));
    }
    patterns
}

/// Each with the length that precedes it, as in `4poll`.
fn identifiers(name: &str) -> Vec<&str> {
    let (mut rest, mut found) = (name.split('.').next().unwrap_or_default(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let length = match (first, rest[..digits].parse::<usize>()) {
            ('1'..='9', Ok(letters)) => {
                let length = digits + usize::from(rest[digits..].starts_with('_')) + letters;
                found.extend(rest.get(..length));
                length
            }
            // A hash, a back reference or a constant, which ends with an underscore.
            ('s' | 'B' | 'K', _) => rest.find('_').map_or(1, |end| end + 1),
            _ => 1,
        };
        rest = rest.get(length..).unwrap_or_default();
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_has_no_hash_and_leaves_out_idle_functions() {
        let functions = [
            (
                "_RINvCs9aB3x_5tokio4pollNtCs77Z_4shim5ServeEB2_.123",
                9000,
                true,
            ),
            (
                "_RINvCs9aB3x_5tokio4pollNtCs4fQ_4kube5WatchEB2_",
                9000,
                false,
            ),
            ("_RNvCs77Z_4shim7install", 9000, false),
        ];
        let functions = functions.map(|(name, size, ran)| Function {
            name: name.into(),
            size,
            ran,
        });
        assert_eq!(
            identifiers(&functions[0].name),
            ["5tokio", "4poll", "4shim", "5Serve"]
        );
        assert_eq!(Vec::from_iter(cover(&functions)), ["*5tokio*4shim*"]);
    }
}
