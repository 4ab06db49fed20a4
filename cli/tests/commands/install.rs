//! `install` and `uninstall` with `--root`, on the files of nodes as their installers leave them.

mod kinds;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::Ran;

const SHIM: &str = "unix:///run/cri-shim/cri-shim.sock";
const RUNTIME: &str = "unix:///run/containerd/containerd.sock";
const CONTAINERD: &str = "etc/containerd/config.toml";
const KUBELET: &str = "var/lib/kubelet/config.yaml";
const INSTANCE: &str = "var/lib/kubelet/instance-config.yaml";
const FLAGS: &str = "var/lib/kubelet/kubeadm-flags.env";
const CRICTL: &str = "etc/crictl.yaml";
const LINK: &str = "/etc/cri-shim/handlers/runc/runc";
const V2: &str = "io.containerd.grpc.v1.cri";
const V3: &str = "io.containerd.cri.v1.runtime";

const HANDLERS: &str = r#"# Managed by hand.
version = 2

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
      BinaryName = "" # the default
      SystemdCgroup = true
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.crun-fast]
    runtime_type = "io.containerd.runc.v2"
    options = { BinaryName = "/opt/crun" }
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
    runtime_type = "io.containerd.runc.v2"
    options.BinaryName = "/usr/bin/nvidia-container-runtime"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.kata]
    runtime_type = "io.containerd.kata.v2"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.gvisor]
    runtime_type = "io.containerd.runsc.v1"
"#;

struct Root(tempfile::TempDir);

impl Root {
    fn with(files: &[(&str, &str)]) -> Self {
        let root = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(path, text)| root.write(path, text));
        root
    }

    fn kubeadm() -> Self {
        let endpoint = "unix:///var/run/containerd/containerd.sock";
        Self::with(&[
            (CONTAINERD, HANDLERS),
            ("usr/sbin/runc", ""),
            ("opt/crun", ""),
            (
                "usr/lib/systemd/system/kubelet.service",
                "[Service]\nExecStart=/usr/bin/kubelet\n",
            ),
            (
                "usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
                "[Service]\nEnvironment=\"CONFIG=--config=/var/lib/kubelet/config.yaml\"\n\
                 EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n\
                 ExecStart=\nExecStart=/usr/bin/kubelet $CONFIG $KUBELET_KUBEADM_ARGS\n",
            ),
            (FLAGS, "KUBELET_KUBEADM_ARGS=\"--node-ip=192.0.2.1\"\n"),
            (
                KUBELET,
                &format!("# Ours.\ncontainerRuntimeEndpoint: {endpoint}\nmaxPods: 50\n"),
            ),
            (
                INSTANCE,
                &format!("containerRuntimeEndpoint: \"{endpoint}\"\n"),
            ),
        ])
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn link(&self, path: &str) -> String {
        let target = fs::read_link(self.path(path)).unwrap();
        target.to_str().unwrap().into()
    }

    fn handlers(&self, file: &str, plugin: &str) -> Value {
        let mut config: Value = toml::from_str(&self.read(file)).unwrap();
        config["plugins"][plugin]["containerd"]["runtimes"].take()
    }

    fn attempt(&self, args: &[&str]) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
        Ran::of(command.args(args).arg("--root").arg(self.0.path()))
    }

    #[track_caller]
    fn run(&self, args: &[&str]) -> String {
        let ran = self.attempt(args);
        ran.assert(0, &[]);
        ran.stdout
    }

    /// Fails with `code` and `words`, and leaves every file as it was.
    #[track_caller]
    fn refuses(&self, code: i32, words: &str) {
        let before = self.files();
        let outcome = self.attempt(&["install"]);
        assert!(outcome.stderr.contains(words), "{}", outcome.stderr);
        assert_eq!((outcome.code, self.files()), (code, before));
    }

    /// Each file's mode and text, and each link's target.
    fn files(&self) -> BTreeMap<PathBuf, String> {
        let mut files = BTreeMap::new();
        let mut dirs = vec![self.0.path().to_owned()];
        while let Some(dir) = dirs.pop() {
            for path in fs::read_dir(dir).unwrap().map(|e| e.unwrap().path()) {
                let mode = path.symlink_metadata().unwrap().permissions().mode();
                match (fs::read_link(&path), fs::read_to_string(&path)) {
                    (Ok(target), _) => files.insert(path, format!("-> {}", target.display())),
                    (_, Ok(text)) => files.insert(path, format!("{mode:o} {text}")),
                    _ => {
                        dirs.push(path);
                        None
                    }
                };
            }
        }
        files
    }

    /// Installs and calls `check`. A second run must change nothing, and `uninstall` must leave
    /// only the released links.
    #[track_caller]
    fn round_trip(&self, check: impl FnOnce()) {
        let but_for_released_links = || {
            let mut files = self.files();
            files.retain(|path, what| {
                let is_released = what.starts_with("-> ") && !what.contains("cri-shim");
                !(is_released && path.starts_with(self.path("etc/cri-shim/handlers")))
            });
            files
        };
        let before = but_for_released_links();
        self.run(&["install"]);
        check();
        let installed = self.files();
        assert!(self.run(&["install"]).ends_with("Nothing to change.\n"));
        assert_eq!(self.files(), installed);
        self.run(&["uninstall"]);
        assert_eq!(but_for_released_links(), before);
        assert_eq!(self.run(&["uninstall"]), "Nothing to change.\n");
    }
}

#[test]
fn a_kubeadm_node_is_redirected_and_restored() {
    let root = Root::kubeadm();
    fs::set_permissions(root.path(CONTAINERD), PermissionsExt::from_mode(0o600)).unwrap();
    root.round_trip(|| {
        let crun = "/etc/cri-shim/handlers/crun-fast/crun";
        let wanted = HANDLERS.replace("\"\" #", &format!("\"{LINK}\" #"));
        assert_eq!(root.read(CONTAINERD), wanted.replace("/opt/crun", crun));
        for (link, runtime) in [(LINK, "/usr/sbin/runc"), (crun, "/opt/crun")] {
            assert_eq!(root.link(link), "/usr/bin/cri-shim-oci");
            let settings: Value = root.read(&format!("{link}.json")).parse().unwrap();
            assert_eq!(settings["runtime"], runtime);
        }
        let key = "containerRuntimeEndpoint";
        let wanted = format!("# Ours.\n{key}: {SHIM}\nmaxPods: 50\n");
        assert_eq!(root.read(KUBELET), wanted);
        assert_eq!(root.read(INSTANCE), format!("{key}: \"{SHIM}\"\n"));
        assert_eq!(root.read(CRICTL), format!("runtime-endpoint: {SHIM}\n"));
        let pinned = "\nruntime_endpoint = \"unix:///var/run/containerd/containerd.sock\"\n";
        assert!(root.read("etc/cri-shim/config.toml").contains(pinned));
        assert_eq!(
            root.link("etc/systemd/system/sockets.target.wants/cri-shim.socket"),
            "/etc/systemd/system/cri-shim.socket"
        );
        for secret in [CONTAINERD, "etc/cri-shim/install.json"] {
            assert!(root.files()[&root.path(secret)].starts_with("100600 "));
        }
    });
    assert_eq!(root.link(LINK), "/usr/sbin/runc");
    root.round_trip(|| assert_eq!(root.link(LINK), "/usr/bin/cri-shim-oci"));
}

#[test]
fn needrestart_is_told_to_leave_the_layers_alone() {
    let root = Root::kubeadm();
    let rule = "etc/needrestart/conf.d/cri-shim.conf";
    root.round_trip(|| assert!(!root.path(rule).exists()));
    root.write("etc/needrestart/conf.d/README.needrestart", "");
    root.round_trip(|| assert!(root.read(rule).contains("{qr(^cri-shim-volume-)} = 0;")));
}

#[test]
fn a_dry_run_shows_each_action_and_changes_nothing() {
    let root = Root::kubeadm();
    for command in ["install", "uninstall"] {
        let before = root.files();
        let preview = root.run(&[command, "--dry-run"]);
        let report: Value = (root.run(&[command, "--dry-run", "-o", "json"]).parse()).unwrap();
        assert_eq!(root.files(), before);
        let sign = if command == "install" { '+' } else { '-' };
        assert!(preview.contains(&format!("\n{sign}containerRuntimeEndpoint: {SHIM}\n")));

        let done = root.run(&[command]);
        let is_action = |line: &&str| !line.starts_with("note: ") && *line != "Done.";
        let actions = done.lines().filter(is_action);
        let actions: Vec<_> = actions.map(|line| format!("{line} (dry run)")).collect();
        let is_diff = |line: &str| line.is_empty() || line.starts_with([' ', '+', '-', '@']);
        let announced = preview.lines().filter(is_action).filter(|l| !is_diff(l));
        let mut announced: Vec<_> = announced.collect();
        assert_eq!(announced.pop(), Some("Nothing was changed (dry run)"));
        assert_eq!(announced, actions);
        assert_eq!(report["actions"].as_array().unwrap().len(), actions.len());
    }
}

#[test]
fn every_form_of_containerds_file_gets_the_wrapper() {
    let inline = format!("version = 2\nplugins = {{ \"{V2}\" = {{ sandbox_image = \"p\" }} }}\n");
    let bare = format!("version = 3\n[plugins.'{V3}'.containerd.runtimes.runc.options]\nA = 1\n");
    let windows = format!("\u{feff}{}", HANDLERS.replace('\n', "\r\n"));
    for (text, plugin, states_type) in [
        (None, V2, true),
        (Some("# Nothing yet.\n"), V2, true),
        (Some("version = 2"), V2, true),
        (Some("version = 3\n"), V3, true),
        (Some("version = 4\n"), V3, true),
        (Some(&*inline), V2, true),
        (Some(&*bare), V3, false),
        (Some(&*windows), V2, true),
    ] {
        let root = Root::kubeadm();
        match text {
            Some(text) => root.write(CONTAINERD, text),
            None => fs::remove_file(root.path(CONTAINERD)).unwrap(),
        }
        root.round_trip(|| {
            let runc = &root.handlers(CONTAINERD, plugin)["runc"];
            assert_eq!(runc["options"]["BinaryName"], LINK, "{text:?}");
            assert_eq!(runc["runtime_type"].is_string(), states_type, "{text:?}");
            let edited = root.read(CONTAINERD);
            assert!(edited.contains("version = "), "{edited}");
            assert_eq!(edited.contains("\r\n"), text == Some(&windows));
        });
    }
}

#[test]
fn the_imported_file_that_counts_is_edited() {
    let root = Root::kubeadm();
    let drop_in = "etc/containerd/conf.d/99-gpu.toml";
    let main = format!("imports = [\"conf.d/*.toml\", \"config.toml\"]\n{HANDLERS}");
    root.write(CONTAINERD, &main);
    let table = format!("[plugins.\"{V2}\".containerd.runtimes.runc]");
    let runc = format!("{table}\nruntime_type = \"io.containerd.runc.v2\"\n");
    root.write(drop_in, &runc);
    root.round_trip(|| {
        assert_eq!(root.read(CONTAINERD), main);
        let runc = &root.handlers(drop_in, V2)["runc"];
        assert_eq!(runc["options"]["BinaryName"], LINK);
    });
}

#[test]
fn cri_o_gets_the_socket_name_that_the_kubelet_looks_for() {
    let file = "etc/crio/crio.conf.d/10-crio.conf";
    let handlers = "[crio.runtime.runtimes.crun]\nruntime_path = \"/usr/libexec/crio/crun\"\n\
        runtime_root = \"/run/crun\"\n[crio.runtime.runtimes.kata]\nruntime_type = \"vm\"\n\
        [crio.runtime.runtimes.runc]\ninherit_default_runtime = true\n";
    let flags =
        "KUBELET_KUBEADM_ARGS=\"--container-runtime-endpoint=unix:///var/run/crio/crio.sock\"";
    let root = Root::with(&[(file, handlers), (FLAGS, flags)]);
    root.round_trip(|| {
        let link = "/etc/cri-shim/handlers/crun/crun";
        let wanted = handlers.replace("/usr/libexec/crio/crun", link);
        assert_eq!(root.read(file), wanted);
        let wanted = flags.replace("/var/run/", "/run/cri-shim/run/");
        assert_eq!(root.read(FLAGS), wanted);
        let unit = root.read("etc/systemd/system/cri-shim.socket");
        assert!(unit.contains("\nListenStream=/run/cri-shim/run/crio/crio.sock\n"));
    });
}

#[test]
fn flags_and_drop_ins_are_redirected_and_another_image_service_stays() {
    let root = Root::kubeadm();
    let drop_in = "etc/kubelet.d/more/10.conf";
    let flags = format!(
        "KUBELET_KUBEADM_ARGS=\"--config-dir /etc/kubelet.d --container-runtime-endpoint {RUNTIME} \
         --image-service-endpoint=unix:///run/stargz.sock\"\n"
    );
    let keys = json!({"containerRuntimeEndpoint": RUNTIME, "imageServiceEndpoint": RUNTIME});
    root.write(FLAGS, &flags);
    root.write(drop_in, &keys.to_string());
    root.round_trip(|| {
        assert_eq!(root.read(FLAGS), flags.replace(RUNTIME, SHIM));
        assert_eq!(root.read(drop_in), keys.to_string().replace(RUNTIME, SHIM));
    });
}

#[test]
fn later_edits_by_others_survive_uninstall() {
    let root = Root::kubeadm();
    root.run(&["install"]);
    root.write(KUBELET, &root.read(KUBELET).replace("50", "60"));
    // As NVIDIA's installer does: a new handler that begins as a copy of the default one.
    let copy = format!(
        "[plugins.\"{V2}\".containerd.runtimes.copy]\nruntime_type = \"io.containerd.runc.v2\"\n\
         options.BinaryName = \"{LINK}\"\n"
    );
    root.write(CONTAINERD, &(root.read(CONTAINERD) + &copy));
    root.run(&["uninstall"]);

    let kubelet = root.read(KUBELET);
    assert!(
        kubelet.ends_with("containerd.sock\nmaxPods: 60\n"),
        "{kubelet}"
    );
    let handlers = root.handlers(CONTAINERD, V2);
    for name in ["runc", "copy"] {
        assert_eq!(handlers[name]["options"]["BinaryName"], "/usr/sbin/runc");
    }
    assert_eq!(root.link(LINK), "/usr/sbin/runc");
}

#[test]
fn the_wrapper_can_be_left_out_and_added_later() {
    let root = Root::kubeadm();
    root.run(&["install", "--no-wrapper"]);
    assert_eq!(root.read(CONTAINERD), HANDLERS);
    assert!(root.read(KUBELET).contains(SHIM));
    root.run(&["install"]);
    assert!(root.read(CONTAINERD).contains(LINK));
}

#[test]
fn a_failure_halfway_rolls_back() {
    let root = Root::kubeadm();
    // The units and the first handler are written by the time this is met.
    root.write(
        "etc/cri-shim/handlers/runc",
        "a file in the directory's place",
    );
    let output = root.attempt(&["install"]).stdout;
    assert!(output.contains("crun-fast/crun ->"), "{output}");
    root.refuses(1, "Everything was rolled back");
}

#[test]
fn a_node_that_cannot_be_edited_safely_is_refused() {
    let elsewhere = "runtime_endpoint = \"/run/crio/crio.sock\"";
    let escape = HANDLERS.replace("runtimes.crun-fast", "runtimes.\"../../x\"");
    for (file, text, code, words) in [
        ("etc/os-release", "ID=talos", 3, "Talos"),
        (
            CONTAINERD,
            "disabled_plugins = ['cri']",
            1,
            "CRI plugin is disabled",
        ),
        ("etc/machine-config-daemon/x", "", 3, "install.md#openshift"),
        (CONTAINERD, "[plugins.cri]\n", 1, "version 1"),
        (CONTAINERD, "version = '2'", 1, "not a number"),
        (CONTAINERD, "version = ", 1, "cannot parse /etc/containerd"),
        (CONTAINERD, &escape, 1, "cannot be a directory's"),
        (KUBELET, "a: [", 1, "cannot parse /var/lib/kubelet"),
        ("etc/cri-shim/config.toml", "mod = 1", 1, "mean `mode`"),
        (
            "etc/cri-shim/config.toml",
            elsewhere,
            1,
            "lose all its pods",
        ),
        (
            "etc/cri-shim/install.json",
            "{\"version\": 9}",
            1,
            "version 9",
        ),
    ] {
        let root = Root::kubeadm();
        root.write(file, text);
        root.refuses(code, words);
    }
}

#[test]
fn the_runtime_is_looked_for_where_the_daemon_looks() {
    let k3s = "/run/k3s/containerd/containerd.sock";
    let root = Root::with(&[(k3s, "")]);
    root.round_trip(|| assert!(root.read("etc/cri-shim/config.toml").contains(k3s)));
    root.write("run/crio/crio.sock", "");
    root.refuses(1, &format!("several runtimes (/run/crio/crio.sock, {k3s})"));
}

#[test]
fn a_link_is_followed_inside_the_root() {
    let root = Root::kubeadm();
    let outside = Root::with(&[("crictl.yaml", "debug: true\n")]);
    let target = outside.path("crictl.yaml");
    root.write(target.to_str().unwrap(), "timeout: 5\n");
    symlink(&target, root.path(CRICTL)).unwrap();
    root.round_trip(|| {
        assert_eq!(Path::new(&root.link(CRICTL)), target);
        assert!(root.read(target.to_str().unwrap()).contains(SHIM));
        assert_eq!(outside.read("crictl.yaml"), "debug: true\n");
    });
}
