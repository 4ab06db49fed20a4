//! k3s and RKE2. They write the kubelet's and containerd's files at every start, and read
//! directories of drop-ins beside them. So the shim adds files of its own, and edits none.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use cri_shim_daemon::sync::lock;
use serde_json::{Map, Value};

use super::{Found, Kind};
use crate::install::clients::url;
use crate::install::text;
use crate::install::tree::Tree;
use crate::install::unit::{self, Unit};

const EMBEDDED_SOCKET: &str = "unix:///run/k3s/containerd/containerd.sock";
const ARGUMENTS: &str = "kubelet-arg";

#[derive(Clone)]
pub(in crate::install) struct Rancher {
    /// `k3s` or `rke2`.
    program: &'static str,
    pub(in crate::install) units: Vec<&'static str>,
    config_file: PathBuf,
    data_dir: PathBuf,
    command_line: Vec<String>,
}

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let found = |rancher: Rancher| {
        let name = if rancher.program == "k3s" {
            "k3s"
        } else {
            "RKE2"
        };
        if rancher.units.is_empty() {
            Found::Refused(format!(
                "{name} is here, but no systemd unit runs it; see docs/install.md#{}",
                rancher.program
            ))
        } else {
            Found::Supported(Kind {
                name,
                rewritten: Some("at every start"),
                rancher: Some(rancher),
            })
        }
    };
    Ok(Rancher::find(tree)?.map(found))
}

/// The chart's manager reads the units every few seconds, so each name is leaked only once.
fn interned(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    let name = names
        .get(name.as_str())
        .copied()
        .unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}

impl Rancher {
    pub(in crate::install) fn find(tree: &Tree) -> Result<Option<Self>> {
        let both = [Self::named(tree, "k3s")?, Self::named(tree, "rke2")?];
        // One that has been removed may have left its files, and a kubelet may have come since.
        let has_kubelet = unit::find(tree, "kubelet.service").is_some();
        let is_there = |found: &Self| {
            !found.units.is_empty()
                || !has_kubelet
                    && (tree.exists(found.data_dir.join("agent"))
                        || tree.exists(&found.config_file))
        };
        Ok(both
            .into_iter()
            .filter(is_there)
            .min_by_key(|found| found.units.is_empty()))
    }

    fn named(tree: &Tree, program: &'static str) -> Result<Self> {
        let mut units = Vec::new();
        let mut chosen = None;
        for name in unit::names(tree)
            .into_iter()
            .filter(|name| name.starts_with(program))
        {
            let unit = Unit::read(tree, &name)?;
            if unit
                .args
                .first()
                .is_some_and(|first| Path::new(first).ends_with(program))
            {
                // RKE2 has a unit for a server and one for an agent, of which one is enabled.
                if chosen.is_none()
                    || tree.is_link(format!(
                        "/etc/systemd/system/multi-user.target.wants/{name}"
                    ))
                {
                    chosen = Some(unit);
                }
                units.push(interned(name));
            }
        }
        let unit = chosen.unwrap_or_default();
        let set = |flags: &[&str], variable: &str| {
            unit::flag(&unit.args, flags)
                .or(unit.variable(&format!("{}_{variable}", program.to_uppercase())))
                .map(PathBuf::from)
        };
        let mut found = Self {
            program,
            units,
            config_file: set(&["--config", "-c"], "CONFIG_FILE")
                .unwrap_or(format!("/etc/rancher/{program}/config.yaml").into()),
            data_dir: format!("/var/lib/rancher/{program}").into(),
            command_line: unit.args.clone(),
        };
        if let Some(dir) = set(&["--data-dir", "-d"], "DATA_DIR")
            .or(found.setting(tree, "data-dir")?.map(PathBuf::from))
        {
            found.data_dir = dir;
        }
        Ok(found)
    }

    pub(in crate::install) fn kubelet_kubeconfig(&self) -> PathBuf {
        self.data_dir.join("agent/kubelet.kubeconfig")
    }

    /// The main file, then the drop-ins. A later one wins.
    fn settings(&self, tree: &Tree) -> Result<Vec<Map<String, Value>>> {
        let drop_ins = tree
            .list(self.config_file.with_added_extension("d"))?
            .into_iter();
        let drop_ins = drop_ins.filter(|file| {
            file.extension()
                .is_some_and(|end| end == "yaml" || end == "yml")
        });
        let parse = |file: PathBuf| {
            text::yaml(&tree.read(&file)?.unwrap_or_default())
                .with_context(|| format!("cannot parse {}", file.display()))
        };
        [self.config_file.clone()]
            .into_iter()
            .chain(drop_ins)
            .map(parse)
            .collect()
    }

    fn setting(&self, tree: &Tree, key: &str) -> Result<Option<String>> {
        let in_files = self
            .settings(tree)?
            .iter()
            .rev()
            .find_map(|file| file.get(key)?.as_str().map(str::to_owned));
        Ok(unit::flag(&self.command_line, &[&format!("--{key}")])
            .map(str::to_owned)
            .or(in_files))
    }

    /// What its kubelet uses unless a drop-in or an argument says otherwise.
    pub(in crate::install) fn own_endpoint(&self, tree: &Tree) -> Result<String> {
        Ok(self
            .setting(tree, "container-runtime-endpoint")?
            .unwrap_or(EMBEDDED_SOCKET.into()))
    }

    /// The file of its embedded containerd, unless it uses another runtime.
    pub(in crate::install) fn containerd_file(&self, tree: &Tree) -> Result<Option<PathBuf>> {
        Ok((self.own_endpoint(tree)? == EMBEDDED_SOCKET)
            .then(|| self.data_dir.join("agent/etc/containerd/config.toml")))
    }

    /// Where that containerd finds runc. k3s moves the link `current` at each upgrade.
    pub(in crate::install) fn bin_dir(&self) -> PathBuf {
        self.data_dir.join(if self.program == "k3s" {
            "data/current/bin"
        } else {
            "bin"
        })
    }

    /// From 1.32.
    fn kubelet_drop_ins(&self) -> PathBuf {
        self.data_dir.join("agent/etc/kubelet.conf.d")
    }

    pub(in crate::install) fn kubelet_args(&self, tree: &Tree) -> Result<Vec<String>> {
        // On the command line they replace those of the files.
        let pairs = self
            .command_line
            .iter()
            .zip(self.command_line.iter().skip(1));
        let flag = format!("--{ARGUMENTS}");
        let mut listed = Vec::from_iter(pairs.filter_map(|(before, word)| {
            word.strip_prefix(&format!("{flag}="))
                .or((*before == flag).then_some(word))
                .map(str::to_owned)
        }));
        if listed.is_empty() {
            for file in self.settings(tree)? {
                let items = |value: &Value| {
                    Vec::from_iter(
                        value
                            .as_array()
                            .map_or(std::slice::from_ref(value), Vec::as_slice)
                            .iter()
                            .filter_map(Value::as_str)
                            .map(str::to_owned),
                    )
                };
                listed = file.get(ARGUMENTS).map_or(listed, items);
                listed.extend(
                    file.get(&format!("{ARGUMENTS}+"))
                        .into_iter()
                        .flat_map(items),
                );
            }
        }
        let own = [
            format!("config-dir={}", self.kubelet_drop_ins().display()),
            format!(
                "kubeconfig={}/agent/kubelet.kubeconfig",
                self.data_dir.display()
            ),
        ];
        Ok(own
            .into_iter()
            .chain(listed)
            .map(|argument| format!("--{}", argument.trim_start_matches('-')))
            .collect())
    }

    /// The shim's drop-ins: one for the arguments, and one for the kubelet. The first sorts last,
    /// since a later file could replace the list.
    pub(in crate::install) fn own_files(&self) -> [PathBuf; 2] {
        [
            self.config_file
                .with_added_extension("d")
                .join("zz-cri-shim.yaml"),
            self.kubelet_drop_ins().join("90-cri-shim.conf"),
        ]
    }

    /// The second file counts where the command line has `--kubelet-arg`, and the first before 1.32.
    pub(in crate::install) fn redirect(&self, tree: &mut Tree, socket: &Path) -> Result<()> {
        let [arguments, kubelet] = self.own_files();
        let url = url(socket);
        tree.write(
            arguments,
            format!("{ARGUMENTS}+:\n  - container-runtime-endpoint={url}\n"),
        )?;
        if tree.exists(self.kubelet_drop_ins()) {
            tree.write(kubelet, format!("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncontainerRuntimeEndpoint: {url}\n"))?;
        }
        Ok(())
    }
}
