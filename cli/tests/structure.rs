//! What Cargo cannot check: imports run one way among a crate's modules, and `agent` does no I/O.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => Vec::from_iter(
            fs::read_to_string(path)
                .ok()
                .map(|text| (path.into(), text)),
        ),
    }
}

fn dependencies(name: &str) -> Vec<String> {
    let manifest = fs::read_to_string(root().join(name).join("Cargo.toml")).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    manifest["dependencies"]
        .as_table()
        .unwrap()
        .keys()
        .cloned()
        .collect()
}

/// The top modules that the paths in `code` begin with. `depth` is how far below the crate's root it lies.
fn imports(code: &str, depth: usize) -> BTreeSet<String> {
    let code = code.replace(&"super::".repeat(depth + 1), "crate::");
    let first = |path: &str| {
        path.trim()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
            .unwrap()
            .to_owned()
    };
    let heads = |rest: &str| match rest.strip_prefix('{') {
        Some(group) => group
            .split(';')
            .next()
            .unwrap()
            .split(',')
            .map(first)
            .collect(),
        None => vec![first(rest)],
    };
    code.split("crate::").skip(1).flat_map(heads).collect()
}

#[test]
fn imports_are_found_however_they_are_written() {
    let code =
        "use crate::a::X; use crate::{b, c::{Y}}; fn f() { super::super::d::g(); super::e() }";
    assert_eq!(Vec::from_iter(imports(code, 1)), ["a", "b", "c", "d"]);
}

#[test]
fn a_module_imports_only_those_declared_after_it() {
    for name in ["shim", "fuse", "hosting"] {
        check_module_order(&root().join(name).join("src"));
    }
}

fn check_module_order(src: &Path) {
    let lib = fs::read_to_string(src.join("lib.rs")).unwrap();
    let modules = Vec::from_iter(lib.lines().filter_map(|line| {
        line.trim_start_matches("pub ")
            .strip_prefix("mod ")?
            .strip_suffix(';')
    }));
    assert!(modules.len() > 5, "{modules:?}");
    for (rank, module) in modules.iter().enumerate() {
        let files = [
            sources(&src.join(format!("{module}.rs"))),
            sources(&src.join(module)),
        ]
        .concat();
        for (file, text) in files {
            let depth = file.strip_prefix(src).unwrap().iter().count() - 1;
            let imported = imports(
                text.split("#[cfg(test)]\nmod tests {").next().unwrap(),
                depth,
            );
            let above = Vec::from_iter(
                modules[..rank]
                    .iter()
                    .filter(|name| imported.contains(**name)),
            );
            assert!(above.is_empty(), "{} imports {above:?}", file.display());
        }
    }
}

#[test]
fn the_agent_only_decides() {
    for dependency in dependencies("agent") {
        let acts = [
            "tokio", "kube", "tonic", "hyper", "nix", "rustix", "tracing",
        ];
        assert!(!acts.contains(&dependency.as_str()), "it uses {dependency}");
    }
    for (file, text) in sources(&root().join("agent/src")) {
        let code = text.split("#[cfg(test)]").next().unwrap();
        for word in [
            "async fn",
            "fs::",
            "std::io",
            "std::env",
            "std::process",
            "::now()",
        ] {
            assert!(!code.contains(word), "{} has {word}", file.display());
        }
    }
}
