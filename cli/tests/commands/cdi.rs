//! `cri-shim cdi`.

use serde_json::json;

use crate::Desk;

/// Typed by hand, on Windows.
const GPU: &str = "\u{feff}---\r\n# Ours.\r\ncdiVersion: 0.5.0\r\nkind: a.io/gpu\r\ndevices:\r\n\
                   - name: one\r\n  containerEdits: {env: [A=1]}\r\n";

const CONFIG: (&str, &str) = ("config.toml", "[cdi]\nspec_dirs = ['cdi']");

#[test]
fn list_shows_what_resolves_and_warns_of_the_rest() {
    let desk = Desk::new(&[CONFIG, ("cdi/gpu.yaml", GPU), ("cdi/empty.json", "")]);
    let ran = desk.run("cdi list");
    let wanted = "DEVICE        VERSION  FILE\na.io/gpu=one  0.5.0    cdi/gpu.yaml\n";
    assert_eq!((ran.code, ran.stdout.as_str()), (0, wanted));
    assert_eq!(ran.stderr, "cri-shim: \"cdi/empty.json\": it is empty\n");

    let device = json!({"name": "a.io/gpu=one", "cdi_version": "0.5.0", "path": "cdi/gpu.yaml"});
    assert_eq!(
        desk.run("cdi list -o json").json(),
        json!({"devices": [device]})
    );
}

#[test]
fn validate_fails_on_each_file_that_a_runtime_would_not_use() {
    let desk = Desk::new(&[
        CONFIG,
        ("cdi/a.yaml", GPU),
        ("cdi/b.yaml", GPU),
        ("cdi/c.yml", GPU),
    ]);
    let ran = desk.run("cdi validate");
    ran.assert(1, &["must end in .json or .yaml"]);
    assert_eq!(
        ran.stdout
            .matches("a.io/gpu=one is defined in both")
            .count(),
        2
    );

    let ran = desk.run("cdi validate -o json cdi/a.yaml");
    let file = json!({"path": "cdi/a.yaml", "devices": 1, "error": null});
    assert_eq!((ran.code, ran.json()), (0, json!({"files": [file]})));
    desk.run("cdi validate cdi/a.yaml absent.yaml")
        .assert(1, &["No such file"]);
}
