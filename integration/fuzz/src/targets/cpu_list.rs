//! A CPU list means the CPUs that it names, and is written back in its one shortest form.

use cri_shim_agent::cpu::CpuSet;

const CPUS: usize = 8192;

/// Two lists, with a `|` between them.
pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let lists = ["0-3,8|2", " 5, 1 - 2 ,3,\n|0-7,2-3,7-9", "8190-8191|63-65"];
    lists.map(Vec::from).into()
}

/// One flag for each CPU, up to the highest that is named.
fn flags(list: &str) -> Option<Vec<bool>> {
    let mut flags = Vec::new();
    for part in list.split(',').filter(|part| !part.trim().is_empty()) {
        let ends = part.split('-').map(|end| end.trim().parse().ok());
        let (first, last): (usize, usize) = match ends.collect::<Option<Vec<_>>>()?[..] {
            [only] => (only, only),
            [first, last] => (first, last),
            _ => return None,
        };
        if first > last || last >= CPUS {
            return None;
        }
        flags.resize(flags.len().max(last + 1), false);
        flags[first..=last].fill(true);
    }
    Some(flags)
}

fn shortest(flags: &[bool]) -> String {
    let (mut parts, mut first) = (Vec::new(), 0);
    for run in flags.chunk_by(|a, b| a == b) {
        match run {
            [true] => parts.push(first.to_string()),
            [true, ..] => parts.push(format!("{first}-{}", first + run.len() - 1)),
            _ => {}
        }
        first += run.len();
    }
    parts.join(",")
}

fn read(list: &str) -> Option<(CpuSet, Vec<bool>)> {
    match (list.parse::<CpuSet>(), flags(list)) {
        (Ok(set), Some(flags)) => {
            assert_eq!(set.to_string(), shortest(&flags));
            Some((set, flags))
        }
        (Err(error), None) => {
            let error = error.to_string();
            assert!(error.len() < 600 && !error.contains(char::is_control));
            None
        }
        (parsed, _) => panic!("{list:?} was read as {parsed:?}"),
    }
}

pub(crate) fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (left, right) = text.split_once('|').unwrap_or((&text, ""));
    let (Some((left, in_left)), Some((right, in_right))) = (read(left), read(right)) else {
        return false;
    };
    for (set, wanted) in [
        (left.without(&right), false),
        (left.shared_with(&right), true),
    ] {
        let in_right = in_right.iter().chain(std::iter::repeat(&false));
        let kept = in_left
            .iter()
            .zip(in_right)
            .map(|(l, r)| *l && *r == wanted);
        assert_eq!(set.to_string(), shortest(&kept.collect::<Vec<_>>()));
    }
    true
}
