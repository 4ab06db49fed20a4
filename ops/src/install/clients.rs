//! Every place that tells the kubelet or crictl which socket to use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cri_shim_daemon::config::Endpoint;

use super::kinds::rancher::Rancher;
use super::text;
use super::tree::Tree;
use super::unit::{self, Unit};

pub(crate) const KUBELET_UNIT: &str = "kubelet.service";
pub(crate) const CRICTL_FILE: &str = "/etc/crictl.yaml";
/// kubeadm 1.34 copies the endpoint from here into the kubelet's file at each upgrade.
pub(crate) const INSTANCE_FILE: &str = "/var/lib/kubelet/instance-config.yaml";
/// kubeadm's files, for a root that holds them without the unit.
const USUAL_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const USUAL_FLAG_FILES: [&str; 3] = [
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
];
pub(crate) const USUAL_MAX_PODS: u32 = 110;
const KUBELET_DEFAULT: &str = "unix:///run/containerd/containerd.sock";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Service {
    Runtime,
    Image,
}

impl Service {
    /// The kubelet's flag, the kubelet's key and crictl's key.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Runtime => [
                "--container-runtime-endpoint",
                "containerRuntimeEndpoint",
                "runtime-endpoint",
            ],
            Self::Image => [
                "--image-service-endpoint",
                "imageServiceEndpoint",
                "image-endpoint",
            ],
        }
    }
}

/// One flag or key that names a socket.
pub(crate) struct Mention {
    pub(crate) file: PathBuf,
    pub(crate) name: &'static str,
    pub(crate) service: Service,
    pub(crate) socket: Endpoint,
}

#[derive(Default)]
pub(crate) struct Kubelet {
    args: Vec<String>,
    flag_files: Vec<PathBuf>,
    /// The main file, then the drop-ins. A later one wins.
    config_files: Vec<PathBuf>,
    rancher: Option<Rancher>,
}

impl Kubelet {
    /// Reads the kubelet as it would next start. Returns `None` if the node has none.
    pub(crate) fn on_disk(tree: &Tree) -> Result<Option<Self>> {
        if let Some(rancher) = Rancher::find(tree)?.filter(|rancher| !rancher.units.is_empty()) {
            let kubelet = Self::new(tree, rancher.kubelet_args(tree)?, Vec::new())?;
            return Ok(Some(Self {
                rancher: Some(rancher),
                ..kubelet
            }));
        }
        let Unit { args, files, .. } = Unit::read(tree, KUBELET_UNIT)?;
        if !args.is_empty() {
            return Self::new(tree, args, files).map(Some);
        }
        let mut args = Vec::new();
        if tree.exists(USUAL_CONFIG) {
            args.push(format!("--config={USUAL_CONFIG}"));
        }
        for file in USUAL_FLAG_FILES {
            let text = tree.read(file)?.unwrap_or_default();
            for [flag, ..] in [Service::Runtime, Service::Image].map(Service::names) {
                let values = text::flag_values(&text, flag).into_iter();
                args.extend(values.map(|at| format!("{flag}={}", &text[at])));
            }
        }
        let files = USUAL_FLAG_FILES.map(Into::into).into();
        ((!args.is_empty()).then(|| Self::new(tree, args, files))).transpose()
    }

    /// Reads the kubelet as it was started, with its configuration files as they are now.
    pub(crate) fn running(tree: &Tree, args: Vec<String>) -> Result<Self> {
        Self::new(tree, args, Vec::new())
    }

    fn new(tree: &Tree, args: Vec<String>, flag_files: Vec<PathBuf>) -> Result<Self> {
        let named = |flag| unit::flag(&args, &[flag]).filter(|path| !path.is_empty());
        let mut config_files = Vec::from_iter(named("--config").map(PathBuf::from));
        if let Some(dir) = named("--config-dir") {
            let files = tree.walk(dir)?.into_iter();
            config_files.extend(files.filter(|file| file.extension().is_some_and(|e| e == "conf")));
        }
        Ok(Self {
            args,
            flag_files,
            config_files,
            rancher: None,
        })
    }

    pub(crate) fn root_dir(&self) -> &Path {
        Path::new(unit::flag(&self.args, &["--root-dir"]).unwrap_or("/var/lib/kubelet"))
    }

    pub(crate) fn kubeconfig(&self) -> Option<String> {
        let by_default = || {
            Some(
                self.rancher
                    .as_ref()?
                    .kubelet_kubeconfig()
                    .to_str()?
                    .to_owned(),
            )
        };
        unit::flag(&self.args, &["--kubeconfig"])
            .map(String::from)
            .or_else(by_default)
    }

    /// The files that the shim has only to redirect it.
    pub(super) fn own_files(&self) -> Vec<PathBuf> {
        self.rancher.iter().flat_map(Rancher::own_files).collect()
    }

    pub(crate) fn max_pods(&self, tree: &Tree) -> Result<u32> {
        let mut value = unit::flag(&self.args, &["--max-pods"]).and_then(|text| text.parse().ok());
        for file in self.config_files.iter().rev() {
            if value.is_none() {
                value = yaml_value(tree, file, "maxPods")?.as_u64();
            }
        }
        let set = value
            .filter(|&most| most > 0)
            .and_then(|most| most.try_into().ok());
        Ok(set.unwrap_or(USUAL_MAX_PODS))
    }

    /// The socket that it uses for a service: by its flags, else its files, else its default.
    pub(crate) fn endpoint(&self, tree: &Tree, service: Service) -> Result<Endpoint> {
        let [flag, key, _] = service.names();
        let mut value = unit::flag(&self.args, &[flag]).map(str::to_owned);
        for file in self.config_files.iter().rev() {
            if value.is_none() {
                value = yaml_string(tree, file, key)?;
            }
        }
        match (value.filter(|value| !value.is_empty()), service) {
            (Some(value), _) => value.parse().context("the kubelet's endpoint"),
            (None, Service::Runtime) => match &self.rancher {
                Some(rancher) => Ok(rancher.own_endpoint(tree)?.parse()?),
                None => Ok(KUBELET_DEFAULT.parse()?),
            },
            (None, Service::Image) => self.endpoint(tree, Service::Runtime),
        }
    }

    /// Those that are overridden count too: an upgrade may bring them back.
    pub(crate) fn mentions(&self, tree: &Tree) -> Result<Vec<Mention>> {
        let mut mentions = Vec::new();
        for service in [Service::Runtime, Service::Image]
            .into_iter()
            .filter(|_| self.rancher.is_none())
        {
            let [flag, key, _] = service.names();
            for file in &self.flag_files {
                let text = tree.read(file)?.unwrap_or_default();
                let values = text::flag_values(&text, flag).into_iter();
                mentions.extend(values.filter_map(|at| mention(file, flag, service, &text[at])));
            }
            let files = self.config_files.iter().map(PathBuf::as_path);
            for file in files.chain([Path::new(INSTANCE_FILE)]) {
                let value = yaml_string(tree, file, key)?;
                mentions.extend(value.and_then(|value| mention(file, key, service, &value)));
            }
        }
        Ok(mentions)
    }

    /// Makes `socket` its runtime endpoint. An image endpoint follows if it was `runtime`.
    pub(super) fn redirect(&self, tree: &mut Tree, runtime: &Path, socket: &Path) -> Result<()> {
        redirect(tree, &self.mentions(tree)?, runtime, socket)?;
        let [flag, key, _] = Service::Runtime.names();
        let arrived = |tree: &Tree| -> Result<bool> {
            let kubelet = Self::on_disk(tree)?.context("the kubelet's files are gone")?;
            Ok(tree.same(kubelet.endpoint(tree, Service::Runtime)?.path(), socket))
        };
        if let Some(rancher) = &self.rancher {
            rancher.redirect(tree, socket)?;
            ensure!(
                arrived(tree)?,
                "the unit's own --kubelet-arg overrides the shim's files; add --kubelet-arg=container-runtime-endpoint={} to it",
                url(socket)
            );
            return Ok(());
        }
        if !arrived(tree)?
            && let Some(main) = self.config_files.first()
        {
            ensure!(
                tree.exists(main),
                "the kubelet's {} does not exist yet; join the node first, or name {} as its \
                 CRI socket when you do",
                main.display(),
                url(socket)
            );
            set_key(tree, main, key, socket)?;
        }
        if tree.exists(INSTANCE_FILE) {
            set_key(tree, INSTANCE_FILE.as_ref(), key, socket)?;
        }
        ensure!(
            arrived(tree)?,
            "cannot see where {KUBELET_UNIT} sets its endpoint; add {flag}={} to its command line",
            url(socket)
        );
        Ok(())
    }
}

pub(crate) fn crictl_mentions(tree: &Tree) -> Result<Vec<Mention>> {
    let file = Path::new(CRICTL_FILE);
    let mut mentions = Vec::new();
    for service in [Service::Runtime, Service::Image] {
        let [.., key] = service.names();
        let value = yaml_string(tree, file, key)?;
        mentions.extend(value.and_then(|value| mention(file, key, service, &value)));
    }
    Ok(mentions)
}

pub(super) fn redirect_crictl(tree: &mut Tree, runtime: &Path, socket: &Path) -> Result<()> {
    redirect(tree, &crictl_mentions(tree)?, runtime, socket)?;
    let [.., key] = Service::Runtime.names();
    set_key(tree, CRICTL_FILE.as_ref(), key, socket)
}

fn redirect(tree: &mut Tree, mentions: &[Mention], runtime: &Path, socket: &Path) -> Result<()> {
    for mention in mentions {
        if mention.service == Service::Runtime || tree.same(mention.socket.path(), runtime) {
            mention.set(tree, socket)?;
        }
    }
    Ok(())
}

impl Mention {
    pub(super) fn set(&self, tree: &mut Tree, socket: &Path) -> Result<()> {
        if !self.name.starts_with("--") {
            return set_key(tree, &self.file, self.name, socket);
        }
        let url = url(socket);
        ensure!(
            (url.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b":/._-".contains(&byte)),
            "{url:?} would need quotes; set {} in {} by hand",
            self.name,
            self.file.display()
        );
        let mut text = tree.read(&self.file)?.unwrap_or_default();
        for at in text::flag_values(&text, self.name).into_iter().rev() {
            if text[at.clone()].parse().ok().as_ref() == Some(&self.socket) {
                text.replace_range(at, &url);
            }
        }
        tree.write(&self.file, text)
    }
}

pub(crate) fn url(socket: &Path) -> String {
    format!("unix://{}", socket.display())
}

/// `None` for an empty value, and for one that comes from a variable.
fn mention(file: &Path, name: &'static str, service: Service, value: &str) -> Option<Mention> {
    let socket: Endpoint = value.parse().ok()?;
    socket.path().is_absolute().then(|| Mention {
        file: file.into(),
        name,
        service,
        socket,
    })
}

fn yaml_value(tree: &Tree, file: &Path, key: &str) -> Result<serde_json::Value> {
    let keys = text::yaml(&tree.read(file)?.unwrap_or_default());
    let keys = keys.with_context(|| format!("cannot parse {}", file.display()))?;
    Ok(keys.get(key).cloned().unwrap_or_default())
}

fn yaml_string(tree: &Tree, file: &Path, key: &str) -> Result<Option<String>> {
    Ok(yaml_value(tree, file, key)?.as_str().map(str::to_owned))
}

fn set_key(tree: &mut Tree, file: &Path, key: &str, socket: &Path) -> Result<()> {
    let edited = text::set_yaml(&tree.read(file)?.unwrap_or_default(), key, &url(socket));
    let edited = edited.with_context(|| format!("cannot edit {}", file.display()))?;
    tree.write(file, edited)
}
