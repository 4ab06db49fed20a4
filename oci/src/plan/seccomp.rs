//! Takes a system call away from a container, in the seccomp profile of its `config.json`.

use nix::libc::ENOSYS;
use serde_json::{Value, json};

use crate::json::{Malformed, array_at, object_at};

/// A filter kills the programs of every architecture that it does not name.
const ARCHITECTURES: &[&str] = if cfg!(target_arch = "x86_64") {
    &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]
} else if cfg!(target_arch = "aarch64") {
    &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]
} else {
    &[]
};

/// Makes `call` fail with ENOSYS. A container without a profile gets one that allows all else.
pub(super) fn withdraw(config: &mut Value, call: &str) -> Result<(), Malformed> {
    let profile = object_at(config, &["linux", "seccomp"])?;
    if profile.is_empty() {
        profile.insert("defaultAction".into(), "SCMP_ACT_ALLOW".into());
        profile.insert("architectures".into(), ARCHITECTURES.into());
    }
    let rules = array_at(config, &["linux", "seccomp", "syscalls"])?;
    // libseccomp keeps the first of two rules for one call.
    rules.retain_mut(|rule| {
        let Some(Value::Array(names)) = rule.get_mut("names") else {
            return true;
        };
        names.retain(|name| name != call);
        !names.is_empty()
    });
    rules.push(json!({"names": [call], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS}));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(profile: Value) -> Value {
        let mut config = json!({"linux": {"seccomp": profile}});
        withdraw(&mut config, "syncfs").unwrap();
        config["linux"]["seccomp"].take()
    }

    #[test]
    fn a_profile_keeps_all_but_its_rules_for_the_call() {
        let allow = |names: &[&str]| json!({"names": names, "action": "SCMP_ACT_ALLOW"});
        let profile = |rules| json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules});
        let ours = json!({"names": ["syncfs"], "action": "SCMP_ACT_ERRNO", "errnoRet": 38});
        let before = profile([allow(&["sync", "syncfs"]), allow(&["syncfs"])]);
        let after = profile([allow(&["sync"]), ours]);
        assert_eq!(edited(before), after);
        assert_eq!(edited(after.clone()), after);
    }

    #[test]
    fn a_new_profile_allows_all_else_on_each_architecture() {
        let profile = edited(Value::Null);
        assert_eq!(profile["defaultAction"], "SCMP_ACT_ALLOW");
        assert_eq!(profile["architectures"], json!(ARCHITECTURES));
        assert_eq!(profile["syscalls"][0]["names"], json!(["syncfs"]));
    }
}
