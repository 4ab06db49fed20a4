//! The sysctls of a pod that do not carry over into a user namespace as they are.

use super::{IdSpan, host_id};

pub const PING_GROUP_RANGE: &str = "net.ipv4.ping_group_range";
pub const DOMAIN_NAME: &str = "kernel.domainname";
pub const ALL_GROUPS: &str = "0 2147483647";

/// The part of `wanted` that the pod has. The kernel refuses a range that ends outside the
/// namespace. `None` for a value that is no range, which is the runtime's to refuse.
pub fn ping_group_range(wanted: &str, gids: &[IdSpan]) -> Option<String> {
    let [Ok(low), Ok(high)] = Vec::from_iter(wanted.split_whitespace().map(str::parse::<u32>))[..]
    else {
        return None;
    };
    let last = gids
        .iter()
        .map(|span| span.container.saturating_add(span.count).saturating_sub(1))
        .max()?;
    Some(match host_id(gids, low) {
        Some(_) => format!("{low} {}", high.min(last)),
        // The kernel's way to say nobody.
        None => "1 0".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_groups_is_cut_to_those_of_the_pod() {
        let gids = [IdSpan {
            container: 0,
            host: 1 << 20,
            count: 65_536,
        }];
        for (wanted, given) in [
            (ALL_GROUPS, Some("0 65535")),
            ("5\t9", Some("5 9")),
            ("1 0", Some("1 0")),
            ("70000 80000", Some("1 0")),
            ("all", None),
        ] {
            assert_eq!(ping_group_range(wanted, &gids).as_deref(), given);
        }
    }
}
