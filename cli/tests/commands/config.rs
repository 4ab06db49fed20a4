//! `cri-shim config check`.

use crate::Desk;

#[test]
fn the_exit_code_says_whether_the_daemon_would_accept_the_file() {
    let desk = Desk::new(&[
        ("typo.toml", "[swap]\nbehaviour = 'NoSwap'"),
        ("large-node.toml", "[cpu]\nreserved = '0,4000'"),
    ]);
    let check = |args: &str| desk.run(format!("config check {args}").trim());
    check("").assert(0, &["config.toml is valid"]);
    check("typo.toml").assert(1, &["typo.toml", "line 2", "did you mean `behavior`?"]);
    check("absent.toml").assert(1, &["absent.toml", "No such file"]);
    check("large-node.toml").assert(1, &["line 2, reserved", "no CPU 4000"]);
    check("--any-node large-node.toml").assert(0, &["is valid"]);

    for (file, code) in [("config.toml", 0), ("typo.toml", 1)] {
        let ran = check(&format!("-o json {file}"));
        assert_eq!(
            (ran.code, ran.json()["valid"].as_bool()),
            (code, Some(code == 0))
        );
    }
}

#[test]
fn a_pattern_that_no_namespace_can_match_is_rejected_with_its_likely_spelling() {
    for (pattern, meant) in [
        ("tenant_*", r#""tenant-*""#),
        ("Tenant-*", r#""tenant-*""#),
        ("^tenant-.*$", r#""tenant-*""#),
        ("tenant-", r#""tenant-*""#),
        ("a, b", r#""a", "b""#),
    ] {
        for key in ["auto_namespaces", "exempt_namespaces"] {
            let desk = Desk::new(&[("config.toml", &format!("[userns]\n{key} = ['{pattern}']"))]);
            desk.run("config check")
                .assert(1, &[key, "line 2", &format!("did you mean {meant}?")]);
        }
    }
}
