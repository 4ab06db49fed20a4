//! Each kind of node is installed, has its files written anew, and still leads to the shim.

use super::{CONTAINERD, HANDLERS, KUBELET, LINK, RUNTIME, Root, SHIM, V2, V3};

const GUARD: &str = "etc/systemd/system/kubelet.service.d/90-cri-shim.conf";
const CONFIG: &str = "etc/cri-shim/config.toml";
const POLICY: &str = "[userns]\nauto_namespaces = ['tenant-*']\n";

fn with_kubelet(marker: &str, command: &str, file: &str, text: &str) -> Root {
    let unit = format!(
        "[Service]\nEnvironmentFile=-/etc/default/kubelet\nExecStart=/usr/bin/kubelet {command}\n"
    );
    Root::with(&[
        (marker, ""),
        ("lib/systemd/system/kubelet.service", &unit),
        (file, text),
        (CONTAINERD, HANDLERS),
        ("usr/sbin/runc", ""),
    ])
}

#[test]
fn the_edits_come_back_after_a_boot_and_uninstall_still_restores_all() {
    let key = format!("{{\"containerRuntimeEndpoint\": \"{RUNTIME}\"}}");
    let flag = format!("OPTS=--container-runtime-endpoint={RUNTIME}\n");
    for (name, marker, command, file, text) in [
        (
            "EKS",
            "usr/bin/nodeadm",
            "--config=/etc/k.json",
            "etc/k.json",
            &key,
        ),
        (
            "kOps",
            "lib/systemd/system/kops-configuration.service",
            "--config=/var/lib/kubelet/kubelet.conf",
            "var/lib/kubelet/kubelet.conf",
            &key,
        ),
        (
            "GKE",
            "home/kubernetes/bin/kubelet",
            "$OPTS",
            "etc/default/kubelet",
            &flag,
        ),
        (
            "AKS",
            "opt/azure/containers/x",
            "$OPTS",
            "etc/default/kubelet",
            &flag,
        ),
        (
            "Kubespray",
            "etc/kubernetes/kubelet.env",
            "--config=/etc/k.json",
            "etc/k.json",
            &key,
        ),
    ] {
        let root = with_kubelet(marker, command, file, text);
        assert!(
            root.run(&["install", "--dry-run"])
                .contains(&format!("note: {name} writes"))
        );
        root.round_trip(|| {
            let installed = root.files();
            assert!(
                root.read(GUARD)
                    .contains("exec /usr/bin/cri-shim install --reapply")
            );
            root.write(file, text);
            root.write(CONTAINERD, HANDLERS);
            root.run(&["install", "--reapply"]);
            assert_eq!(root.files(), installed, "{name}");
            assert!(root.read(file).contains(SHIM) && root.read(CONTAINERD).contains(LINK));
        });
    }
}

#[test]
fn uninstall_keeps_what_a_boot_has_written_since() {
    let root = Root::kubeadm();
    root.run(&["install", "--no-wrapper"]);
    let newer = format!("containerRuntimeEndpoint: {RUNTIME}\nmaxPods: 7\n");
    root.write(KUBELET, &newer);
    root.run(&["install", "--reapply"]);
    assert_eq!(
        (root.read(KUBELET), root.read(CONTAINERD)),
        (newer.replace(RUNTIME, SHIM), HANDLERS.into())
    );
    root.run(&["uninstall"]);
    assert!(root.read(KUBELET) == newer && !root.path(GUARD).exists());
}

#[test]
fn only_an_enforced_policy_holds_the_kubelet_back() {
    for (config, file, code) in [
        (POLICY.to_owned(), KUBELET, 1),
        (format!("typo\n{POLICY}"), KUBELET, 1),
        (format!("mode = 'audit'\n{POLICY}"), KUBELET, 0),
        ("typo".into(), KUBELET, 0),
        // Without the wrapper, the shim refuses what it cannot isolate.
        (POLICY.into(), CONTAINERD, 0),
    ] {
        let root = Root::kubeadm();
        root.run(&["install"]);
        root.write(CONFIG, &config);
        root.write(file, "a: [");
        root.attempt(&["install", "--reapply"]).assert(
            code,
            &[if code == 1 {
                "the kubelet must not start"
            } else {
                "note: "
            }],
        );
    }
}

fn rancher(program: &str, unit: &str, arguments: &str, data: &str) -> Root {
    let containerd = format!(
        "version = 3\nimports = ['{data}/agent/etc/containerd/config-v3.toml.d/*.toml']\n[plugins.'{V3}'.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n"
    );
    Root::with(&[
        (
            &format!("etc/systemd/system/{unit}.service"),
            &format!("[Service]\nExecStart=/usr/local/bin/{program} agent {arguments}\n"),
        ),
        (
            &format!("{data}/agent/etc/containerd/config.toml"),
            &containerd,
        ),
        (&format!("{data}/data/current/bin/runc"), ""),
        (&format!("{data}/bin/runc"), ""),
    ])
}

#[test]
fn k3s_and_rke2_get_files_of_the_shims_own() {
    for (program, unit, arguments, setting, data, runc) in [
        (
            "k3s",
            "k3s",
            "",
            "",
            "/var/lib/rancher/k3s",
            "data/current/bin/runc",
        ),
        (
            "k3s",
            "k3s-agent",
            "--data-dir /mnt/k",
            "",
            "/mnt/k",
            "data/current/bin/runc",
        ),
        (
            "rke2",
            "rke2-agent",
            "",
            "data-dir: /mnt/r\nkubelet-arg: max-pods=9",
            "/mnt/r",
            "bin/runc",
        ),
    ] {
        let root = rancher(program, unit, arguments, data);
        root.write(&format!("etc/rancher/{program}/config.yaml"), setting);
        let before = root.files();
        root.round_trip(|| {
            assert!(
                before
                    .iter()
                    .all(|(path, text)| root.files()[path] == *text)
            );
            let arguments = root.read(&format!(
                "etc/rancher/{program}/config.yaml.d/zz-cri-shim.yaml"
            ));
            assert_eq!(
                arguments,
                format!("kubelet-arg+:\n  - container-runtime-endpoint={SHIM}\n")
            );
            let drop_in = format!("{data}/agent/etc/containerd/config-v3.toml.d/90-cri-shim.toml");
            assert_eq!(
                root.handlers(&drop_in, V3)["runc"]["options"]["BinaryName"],
                LINK
            );
            assert!(root.read(&drop_in).starts_with("version = 3\n"));
            assert!(
                root.read(&format!("{LINK}.json"))
                    .contains(&format!("{data}/{runc}"))
            );
            assert!(
                root.read(CONFIG).contains(
                    "\nruntime_endpoint = \"unix:///run/k3s/containerd/containerd.sock\""
                )
            );
            assert!(
                root.path(&format!(
                    "etc/systemd/system/{unit}.service.d/90-cri-shim.conf"
                ))
                .exists()
            );
        });
    }
}

#[test]
fn a_kubelet_arg_on_the_command_line_takes_the_kubelets_drop_in() {
    let root = rancher("k3s", "k3s", "--kubelet-arg max-pods=9 -d /k", "/k");
    let dir = "k/agent/etc/kubelet.conf.d";
    root.refuses(1, "--kubelet-arg=container-runtime-endpoint=");
    root.write(
        &format!("{dir}/00-k3s-defaults.conf"),
        "containerRuntimeEndpoint: unix:///run/k3s/containerd/containerd.sock\n",
    );
    root.round_trip(|| assert!(root.read(&format!("{dir}/90-cri-shim.conf")).contains(SHIM)));
}

#[test]
fn a_system_where_no_edit_would_last_is_named() {
    for (file, text, words) in [
        (
            "etc/systemd/system/k0sworker.service",
            "",
            "--kubelet-extra-args",
        ),
        ("var/snap/microk8s/current/args/kubelet", "", "MicroK8s"),
        ("usr/lib/os-release", "ID=bottlerocket", "Bottlerocket"),
        (
            "etc/os-release",
            "ID=odd\nPRETTY_NAME=\"Odd OS 3\"",
            "which runs Odd OS 3,",
        ),
        (
            "etc/systemd/system/agent.service",
            "ExecStart=/opt/kubelet",
            "no kind that install knows",
        ),
        ("var/lib/rancher/rke2/agent/x", "", "install.md#rke2"),
    ] {
        Root::with(&[(CONTAINERD, HANDLERS), (file, text)]).refuses(3, words);
    }
}

#[test]
fn the_table_that_containerd_reads_is_edited() {
    let table = |plugin: &str, name: &str| {
        format!(
            "[plugins.'{plugin}'.containerd.runtimes.{name}]\nruntime_type = 'io.containerd.runc.v2'\n"
        )
    };
    let nvidia = |rest: &str| {
        format!(
            "version = 2\n{}options.BinaryName = '/usr/bin/nvidia-container-runtime'\n{rest}",
            table(V2, "nvidia")
        )
    };
    let (imports, drop_in) = (
        "imports = ['conf.d/?[0-9]-*.toml']\n",
        "etc/containerd/conf.d/99-nvidia.toml",
    );
    for (main, imported, edited) in [
        (
            format!("version = 2\n{}", table(V3, "runc")),
            String::new(),
            [Some(V3), None],
        ),
        (
            format!("version = 2\n{imports}"),
            nvidia(""),
            [Some(V2), None],
        ),
        (
            format!("version = 3\n{imports}{}", table(V3, "runc")),
            nvidia(&table(V2, "runc")),
            [Some(V3), Some(V2)],
        ),
        (
            format!("version = 4\n{imports}"),
            table(V2, "runc"),
            [Some(V3), Some(V2)],
        ),
    ] {
        let root = Root::kubeadm();
        root.write(CONTAINERD, &main);
        root.write(drop_in, &imported);
        root.round_trip(|| {
            for (file, plugin) in [CONTAINERD, drop_in].into_iter().zip(edited) {
                assert_eq!(
                    root.read(file).matches(LINK).count(),
                    usize::from(plugin.is_some()),
                    "{file} of {main}"
                );
                assert!(
                    plugin.is_none_or(
                        |plugin| root.handlers(file, plugin)["runc"]["options"]["BinaryName"]
                            == LINK
                    )
                );
            }
        });
    }
    let root = Root::kubeadm();
    root.write(CONTAINERD, &format!("version = 3\n{}", table(V2, "runc")));
    root.refuses(1, "move them to");
}
