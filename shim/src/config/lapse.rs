//! A policy key in force ends only when a file sets it.
//!
//! A file that has been cut off is often still valid, and each key that it has lost would fall back
//! to its default. So a new file is compared with the one in force.

use anyhow::Result;
use cri_shim_agent::policy::{CpuPolicy, Mode, Userns};
use toml::{Table, Value};

use super::{Config, Cpu, PACKAGED, Swap, SwapBehavior};

/// The sections that can hold a policy.
const SECTIONS: [&str; 4] = ["userns", "swap", "cpu", "pulls"];

/// The keys of `[userns]` for which a shim of an earlier release would reject the whole file.
const RECENT_KEYS: [&str; 2] = ["privileged_namespaces", "privileged_ids_per_pod"];

/// What one section does to pods beyond the defaults. Its `mode` is the one that applies.
#[derive(PartialEq)]
enum Policy {
    Userns(Userns),
    Swap(Swap),
    Cpu(Cpu),
    /// Secrets are removed from errors.
    Pulls,
}

impl Policy {
    fn of(config: &Config, section: &str) -> Option<Self> {
        let unless_off = |own| Some(config.mode_of(own)).filter(|mode| *mode != Mode::Off);
        let Config {
            userns, swap, cpu, ..
        } = config;
        match section {
            "userns" if userns.may_cover_any() => Some(Self::Userns(Userns {
                mode: Some(unless_off(userns.mode)?),
                ..userns.clone()
            })),
            "swap" if swap.behavior == SwapBehavior::NoSwap || swap.override_agent => {
                Some(Self::Swap(Swap {
                    mode: Some(unless_off(swap.mode)?),
                    ..swap.clone()
                }))
            }
            "cpu" if cpu.policy == CpuPolicy::Static || !cpu.reserved.is_empty() => {
                Some(Self::Cpu(Cpu {
                    mode: Some(unless_off(cpu.mode)?),
                    ..cpu.clone()
                }))
            }
            "pulls" if config.mode_of(config.pulls.mode) == Mode::Enforce => Some(Self::Pulls),
            _ => None,
        }
    }

    fn in_file(file: &Table, section: &str) -> Result<Option<Self>> {
        Ok(Self::of(&file.clone().try_into()?, section))
    }
}

impl Config {
    /// Whether it restricts pods in a way that the defaults do not.
    pub(super) fn has_policy(&self) -> bool {
        (SECTIONS.iter().filter_map(|name| Policy::of(self, name)))
            .any(|policy| policy != Policy::Pulls)
    }
}

fn keys(file: &Table, section: &str) -> Table {
    let keys = file.get(section).and_then(Value::as_table);
    keys.cloned().unwrap_or_default()
}

fn with_keys(file: &Table, section: &str, keys: Table) -> Table {
    let mut file = file.clone();
    file.insert(section.into(), keys.into());
    file
}

/// The values that a section's keys have in `file` if it leaves them out.
fn defaults(file: &Table, section: &str) -> Result<Table> {
    let packaged: Table = PACKAGED.parse()?;
    let mut defaults = keys(&packaged, section);
    let mode = file.get("mode").or(packaged.get("mode"));
    defaults.extend(mode.map(|mode| ("mode".into(), mode.clone())));
    Ok(defaults)
}

/// The policy keys that `in_force` sets and `new` changes by leaving them out. Each is given with
/// its default, as in "`reserved = ""` under [cpu]".
pub(super) fn lapsed_keys(in_force: &str, new: &str) -> Result<Vec<String>> {
    let in_force: Table = in_force.parse()?;
    let new: Table = new.parse()?;
    let mut lapsed = Vec::new();
    for section in SECTIONS {
        let old_keys = keys(&in_force, section);
        let new_keys = keys(&new, section);
        // A policy that is off still counts, since the loss of its `mode` would switch it on.
        let mut switched_on = old_keys.clone();
        switched_on.insert("mode".into(), Mode::Enforce.name().into());
        let has_policy = match section {
            "pulls" => Policy::in_file(&in_force, section)?,
            _ => Policy::in_file(&with_keys(&in_force, section, switched_on), section)?,
        };
        if has_policy.is_none() {
            continue;
        }
        let mut whole = old_keys.clone();
        whole.extend(new_keys.clone());
        let kept = Policy::in_file(&with_keys(&new, section, whole.clone()), section)?;
        for key in old_keys.keys().filter(|key| !new_keys.contains_key(*key)) {
            let mut without = whole.clone();
            without.remove(key);
            if Policy::in_file(&with_keys(&new, section, without), section)? != kept {
                lapsed.push(match defaults(&new, section)?.get(key) {
                    Some(default) => format!("`{key} = {default}` under [{section}]"),
                    None => format!("`{key}` under [{section}]"),
                });
            }
        }
    }
    Ok(lapsed)
}

/// Writes out each policy key that `file` leaves to its default, so that it can replace any file.
pub fn state_every_policy_key(file: &mut Table) -> Result<()> {
    for section in SECTIONS {
        let mut all = defaults(file, section)?;
        if file.get(section).is_none_or(Value::is_table) {
            all.extend(keys(file, section));
            file.insert(section.into(), all.into());
        }
    }
    Ok(())
}

/// Takes each recent key that has its default out of `file`, unless one of `in_force` has that key.
/// Such a file suits a shim of an earlier release, and ends what a current one has in force.
pub fn omit_unused_recent_keys(file: &mut Table, in_force: &[&Table]) -> Result<()> {
    let defaults = defaults(file, "userns")?;
    let is_in_force = |key| (in_force.iter()).any(|file| keys(file, "userns").contains_key(key));
    if let Some(Value::Table(userns)) = file.get_mut("userns") {
        for key in RECENT_KEYS {
            if userns.get(key) == defaults.get(key) && !is_in_force(key) {
                userns.remove(key);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    /// The packaged file with a value of its own for each key that can hold a policy.
    fn edited() -> String {
        let mut file: toml_edit::DocumentMut = PACKAGED.parse().unwrap();
        let edits: toml_edit::DocumentMut = "
            userns = {pool = '1048576:7208960', ids_per_pod = 131072, auto_namespaces = ['a-*'], \
                exempt_namespaces = ['a-ops'], host_paths = [], mode = 'enforce', \
                privileged_namespaces = ['ci'], privileged_ids_per_pod = 524288}
            swap = {behavior = 'NoSwap', override_agent = true, mode = 'off'}
            cpu = {policy = 'static', reserved = '0', full_pcpus_only = true, mode = 'enforce'}
            pulls = {mode = 'enforce'}"
            .parse()
            .unwrap();
        file["mode"] = toml_edit::value("audit");
        for (section, keys) in edits.iter() {
            for (key, value) in keys.as_table_like().unwrap().iter() {
                file[section][key] = value.clone();
            }
        }
        file.to_string()
    }

    fn policies(text: &str) -> Option<[Option<Policy>; 4]> {
        let config = parse(text).ok()?;
        Some(SECTIONS.map(|section| Policy::of(&config, section)))
    }

    #[test]
    fn a_cut_is_accepted_exactly_if_it_changes_no_policy() {
        let isolating = PACKAGED.replace("auto_namespaces = []", "auto_namespaces = ['a-*']");
        for whole in [edited(), isolating] {
            let wanted = policies(&whole).unwrap();
            let mut rejected = 0;
            for cut in (0..=whole.len()).filter_map(|length| whole.get(..length)) {
                let Some(found) = policies(cut) else { continue };
                let lapsed = lapsed_keys(&whole, cut).unwrap();
                assert_eq!(lapsed.is_empty(), found == wanted, "{lapsed:?} in {cut}");
                rejected += usize::from(!lapsed.is_empty());
            }
            assert!(rejected > 1000, "only {rejected} cuts lose a key");
        }
    }

    #[test]
    fn a_key_may_go_once_it_does_nothing() {
        let policy = "[userns]\npool = '65536:65536'\nauto_namespaces = ['a']\n";
        let enforced = format!("{policy}mode = 'enforce'");
        for (in_force, new) in [
            (policy, "[userns]\nauto_namespaces = []"),
            (policy, "mode = 'off'"),
            (&enforced, policy),
            ("[swap]\nmode = 'off'\n[pulls]\nmode = 'audit'", ""),
            (PACKAGED, ""),
        ] {
            assert_eq!(lapsed_keys(in_force, new).unwrap(), [""; 0], "{new}");
        }
        assert_eq!(
            lapsed_keys(&format!("{policy}mode = 'audit'"), policy).unwrap(),
            ["`mode = \"enforce\"` under [userns]"]
        );
    }

    #[test]
    fn a_recent_key_is_written_only_where_it_is_set_or_in_force() {
        let written = |text: &str, in_force: &str| {
            let mut file = text.parse().unwrap();
            state_every_policy_key(&mut file).unwrap();
            omit_unused_recent_keys(&mut file, &[&in_force.parse().unwrap()]).unwrap();
            file.to_string()
        };
        let listing = "[userns]\nprivileged_namespaces = ['ci']";
        for text in ["", "[userns]\nprivileged_namespaces = []"] {
            assert!(!written(text, "").contains("privileged"));
        }
        assert!(written(listing, "").contains("privileged_namespaces = [\"ci\"]"));
        assert_eq!(lapsed_keys(listing, "").unwrap().len(), 1);
        assert_eq!(
            lapsed_keys(listing, &written("", listing)).unwrap(),
            [""; 0]
        );
    }

    #[test]
    fn a_file_that_states_every_key_means_the_same_and_replaces_any() {
        for text in ["", "mode = 'audit'\n[userns]\nauto_namespaces = ['b']"] {
            let mut file = text.parse().unwrap();
            state_every_policy_key(&mut file).unwrap();
            let stated = file.to_string();
            assert!(policies(&stated).unwrap() == policies(text).unwrap());
            assert_eq!(lapsed_keys(&edited(), &stated).unwrap(), [""; 0]);
        }
    }
}
