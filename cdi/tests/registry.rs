//! The registry against real directories that change under it.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use cri_shim_cdi::{Registry, Resolved, SpecVersion, requested_devices};
use nix::sys::stat::Mode;
use serde_json::{Value, json};
use tempfile::TempDir;

/// After this the registry trusts a file's times.
const SETTLING: Duration = Duration::from_millis(1100);

/// A registry over `etc` and then `run`, neither of which exists yet.
struct Node {
    root: TempDir,
    registry: Registry,
}

impl Node {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let registry = Registry::new(vec![root.path().join("etc"), root.path().join("run")]);
        Self { root, registry }
    }

    /// One that looks at each file, and one with so many more in `crowd` that it needs inotify.
    fn both() -> [Self; 2] {
        let mut crowded = Self::new();
        let dirs = ["crowd", "etc", "run"].map(|dir| crowded.root.path().join(dir));
        crowded.registry = Registry::new(dirs.into());
        for index in 0..40 {
            let name = format!("other{index}");
            crowded.write(&format!("crowd/{name}.json"), spec("1", &[&name]));
        }
        [Self::new(), crowded]
    }

    /// The full path of `file`, whose directory now exists.
    fn place(&self, file: &str) -> PathBuf {
        let path = self.root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, file: &str, content: impl ToString) {
        fs::write(self.place(file), content.to_string()).unwrap();
    }

    fn resolve(&mut self, names: &[&str]) -> Result<Resolved, String> {
        let names = requested_devices(names.iter().copied(), []).unwrap();
        let root = format!("{}/", self.root.path().display());
        let resolved = self.registry.resolve(&names);
        resolved.map_err(|error| error.to_string().replace(&root, ""))
    }

    fn env(&mut self, name: &str) -> String {
        self.resolve(&[name]).unwrap().edits.env.join(" ")
    }
}

/// A spec of kind `a/b` whose devices each set their own name to `mark`.
fn spec(mark: &str, names: &[&str]) -> Value {
    let device =
        |name| json!({"name": name, "containerEdits": {"env": [format!("{name}={mark}")]}});
    json!({"cdiVersion": "0.3.0", "kind": "a/b", "devices": Vec::from_iter(names.iter().map(device))})
}

#[test]
fn edits_join_in_request_order_with_each_files_own_once() {
    let mut node = Node::new();
    for (file, version, names) in [("one", "0.7.0", ["p", "q"]), ("two", "1.0.0", ["r", "s"])] {
        let mut spec = spec("1", &names);
        spec["cdiVersion"] = json!(version);
        spec["containerEdits"] =
            json!({"env": [format!("{file}=1")], "intelRdt": {"closID": file}});
        node.write(&format!("etc/{file}.json"), spec);
    }
    let Resolved { edits, version } = node.resolve(&["a/b=q", "a/b=r", "a/b=p"]).unwrap();
    assert_eq!(
        json!(edits),
        json!({"env": ["one=1", "q=1", "two=1", "r=1", "p=1"], "intelRdt": {"closID": "two"}})
    );
    assert_eq!(version, SpecVersion::new(1, 0, 0));
    assert_eq!(
        node.resolve(&["a/b=p"]).unwrap().version,
        SpecVersion::new(0, 7, 0)
    );
}

#[test]
fn nodes_are_completed_from_the_host_at_each_request() {
    let mut node = Node::new();
    let pipe = node.place("dev/pipe");
    let mut spec = spec("1", &["d"]);
    spec["containerEdits"] = json!({"deviceNodes": [{"path": "/dev/null"}, {"path": pipe}]});
    node.write("etc/a.json", spec);

    let message = node.resolve(&["a/b=d"]).unwrap_err();
    let start = r#"CDI device a/b=d (from "etc/a.json") needs "dev/pipe", which cannot be found"#;
    assert!(message.starts_with(start), "{message}");

    nix::unistd::mkfifo(&pipe, Mode::S_IRUSR).unwrap();
    assert_eq!(
        json!(node.resolve(&["a/b=d"]).unwrap().edits.device_nodes),
        json!([
            {"path": "/dev/null", "type": "c", "major": 1, "minor": 3, "fileMode": 0o666},
            {"path": pipe, "type": "p", "major": 0, "minor": 0, "fileMode": 0o400},
        ])
    );
}

#[test]
fn every_change_counts_at_the_next_request() {
    for mut node in Node::both() {
        assert!(node.resolve(&["a/b=d"]).is_err());
        // Rewrites of one size, faster than file times tick.
        for mark in 100..200 {
            node.write("etc/a.json", spec(&mark.to_string(), &["d"]));
            assert_eq!(node.env("a/b=d"), format!("d={mark}"));
        }

        node.write("new", spec("renamed", &["d"]));
        fs::rename(node.place("new"), node.place("etc/a.json")).unwrap();
        assert_eq!(node.env("a/b=d"), "d=renamed");

        for _ in 0..2 {
            node.write("run/z.yaml", spec("later", &["d"]));
            assert_eq!(node.env("a/b=d"), "d=later");
            fs::remove_dir_all(node.place("run")).unwrap();
            assert_eq!(node.env("a/b=d"), "d=renamed");
        }

        fs::remove_file(node.place("etc/a.json")).unwrap();
        assert!(node.resolve(&["a/b=d"]).is_err());
    }
}

#[test]
fn a_rewrite_of_an_unused_file_can_override_a_device() {
    for mut node in Node::both() {
        node.write("etc/a.json", spec("etc", &["d", "e"]));
        node.write("run/a.json", spec("run", &["x"]));
        assert_eq!(node.env("a/b=d"), "d=etc");
        node.write("run/a.json", spec("run", &["d"]));
        assert_eq!(node.env("a/b=d"), "d=run");
        assert_eq!(node.env("a/b=e"), "e=etc");
    }
}

#[test]
fn a_change_counts_after_a_long_rest() {
    let changes: [fn(&Node); 4] = [
        |node| node.write("etc/a.json", spec("new", &["d"])),
        |node| node.write("run/unused.json", spec("new", &["d"])),
        |node| node.write("run/added.json", spec("new", &["d"])),
        |node| {
            fs::rename(node.place("run"), node.place("former")).unwrap();
            fs::rename(node.place("staged"), node.place("run")).unwrap();
        },
    ];
    let cases = changes.map(|change| Node::both().map(|node| (node, change)));
    for (node, _) in cases.as_flattened() {
        node.write("etc/a.json", spec("old", &["d"]));
        node.write("run/unused.json", spec("old", &["x"]));
        node.write("staged/unused.json", spec("new", &["d"]));
    }
    sleep(SETTLING);
    for (index, (mut node, change)) in cases.into_iter().flatten().enumerate() {
        assert_eq!([node.env("a/b=d"), node.env("a/b=d")], ["d=old"; 2]);
        change(&node);
        assert_eq!(node.env("a/b=d"), "d=new", "case {index}");
    }
}

#[test]
fn only_many_files_take_an_inotify_watch() {
    let is_watched = |mut node: Node| {
        node.write("etc/a.json", spec("1", &["d"]));
        assert_eq!([node.env("a/b=d"), node.env("a/b=d")], ["d=1"; 2]);
        let watch = format!(" ino:{:x} ", node.place("etc").metadata().unwrap().ino());
        let descriptors = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
        let mut infos = descriptors.flat_map(|entry| fs::read_to_string(entry.path()));
        infos.any(|info| info.contains(&watch))
    };
    assert_eq!(Node::both().map(is_watched), [false, true]);
}

#[test]
fn changes_behind_links_count() {
    for mut node in Node::both() {
        node.write("store/hard", spec("old", &["d"]));
        fs::hard_link(node.place("store/hard"), node.place("etc/a.json")).unwrap();
        symlink(node.place("store/soft"), node.place("run/a.json")).unwrap();
        assert_eq!(node.env("a/b=d"), "d=old");

        node.write("store/hard", spec("newer", &["d"]));
        assert_eq!(node.env("a/b=d"), "d=newer");
        node.write("store/soft", spec("linked", &["d"]));
        assert_eq!(node.env("a/b=d"), "d=linked");
    }
}

#[test]
fn a_conflict_blocks_only_its_device_until_it_is_mended() {
    let mut node = Node::new();
    node.write("etc/a.json", spec("a", &["d", "e"]));
    node.write("etc/b.json", spec("b", &["d"]));
    node.write("run/c.json", spec("c", &["d"]));
    let message = node.resolve(&["a/b=d"]).unwrap_err();
    assert!(
        message.contains(r#"a/b=d is defined in both "etc/a.json" and "etc/b.json""#),
        "{message}"
    );
    assert_eq!(node.env("a/b=e"), "e=a");

    fs::remove_file(node.place("etc/b.json")).unwrap();
    assert_eq!(node.env("a/b=d"), "d=c");
}

#[test]
fn two_devices_cannot_take_one_interface_name() {
    let mut node = Node::new();
    let mut spec = spec("1", &["d", "e"]);
    spec["cdiVersion"] = json!("1.1.0");
    for (i, host) in ["eth0", "eth1"].into_iter().enumerate() {
        spec["devices"][i]["containerEdits"]["netDevices"] =
            json!([{"hostInterfaceName": host, "name": "net"}]);
    }
    node.write("etc/a.json", spec);
    assert_eq!(node.env("a/b=e"), "e=1");
    assert_eq!(
        node.resolve(&["a/b=d", "a/b=e"]).unwrap_err(),
        r#"CDI device a/b=e clashes with the rest of the request: two netDevices use the name "net""#
    );
}

#[test]
fn bad_files_spoil_no_other_and_are_listed_on_a_miss() {
    let mut node = Node::new();
    node.write(
        "run/good.json",
        spec("1", &["gpu0", "gpu1", "gpu22", "other"]),
    );
    node.write("run/empty.yaml", "");
    node.write("run/huge.json", " ".repeat(5 << 20));
    nix::unistd::mkfifo(&node.place("run/pipe.json"), Mode::S_IRWXU).unwrap();
    symlink("/dev/zero", node.place("run/zero.json")).unwrap();
    node.write("run/ignored.json/a.json", spec("1", &["gpu2"]));
    node.write("run/ignored.json.tmp", spec("1", &["gpu2"]));
    node.write("run/short.yml", spec("1", &["gpu2"]));
    node.write("etc", "a file in place of the directory");

    assert_eq!(node.env("a/b=gpu0"), "gpu0=1");
    let message = node.resolve(&["a/b=gpu0", "a/b=gpu2"]).unwrap_err();
    assert_eq!(
        Vec::from_iter(message.split("; ")),
        [
            "unknown CDI device a/b=gpu2 (nearest: a/b=gpu0, a/b=gpu1, a/b=gpu22)",
            r#"searched ["etc", "run"]"#,
            r#""etc" failed to load: Not a directory (os error 20)"#,
            r#""run/empty.yaml" failed to load: it is empty"#,
            r#""run/huge.json" failed to load: it has 5242880 bytes, and the limit is 4194304"#,
            r#""run/pipe.json" failed to load: it is not a regular file"#,
            r#""run/zero.json" failed to load: it is not a regular file"#,
            r#""run/short.yml" failed to load: its name must end in .json or .yaml"#,
        ]
    );
}

#[test]
fn the_error_stays_short_and_on_one_line() {
    let mut node = Node::new();
    let mut names = Vec::new();
    for i in 0..50 {
        node.write(&format!("etc/{i}\n.json"), json!({"k\n".repeat(300): 1}));
        names.push(format!("a/b=d{i}{}", "x".repeat(100_000)));
    }
    let message = node
        .resolve(&Vec::from_iter(names.iter().map(String::as_str)))
        .unwrap_err();
    assert!(message.len() < 8000 && !message.contains('\n'), "{message}");
    assert!(message.contains("and 42 more devices") && message.contains("and 42 more files"));
}

#[test]
fn a_registry_can_move_to_another_thread() {
    let mut node = Node::new();
    node.write("etc/a.json", spec("1", &["d"]));
    assert_eq!(
        std::thread::spawn(move || node.env("a/b=d"))
            .join()
            .unwrap(),
        "d=1"
    );
}
