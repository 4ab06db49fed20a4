//! What one pod asks for, and whether its container got that, by the container's own account.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::host::Setup;
use cri_shim_integration::host::fixtures::{DEVICE, POOL_START, RANGE, SECRET, parse_cpus};
use cri_shim_integration::image::IDLE;
use cri_shim_integration::spec::{Container, Pod};
use fastrand::Rng;

use super::equipment::{CLAIMED, Equipment, POOL_RANGES};

/// A container's first act, so that one whose start was cut short is judged too.
const TESTIFY: &str = r#"read _ root _ </proc/self/uid_map
while read key value; do [ $key = Cpus_allowed_list: ] && cpus=$value; done </proc/self/status
read secret </data/secret; cd /dev; set -- *
echo "$root|$cpus|$secret|$*" >/data/ran-$ATTEMPT"#;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Isolation {
    #[default]
    None,
    ByAnnotation,
    ByPolicy,
    /// As for `hostUsers: false`, with the first host id.
    ByAgent(u32),
}

#[derive(Debug, Default)]
pub(super) struct Wish {
    pub(super) name: String,
    isolation: Isolation,
    cdi_device: bool,
    pub(super) gpus: usize,
    /// An index into [`CLAIMED`].
    pub(super) claim: Option<usize>,
    pub(super) exclusive_cpu: bool,
    pub(super) resized: bool,
    pub(super) failed_pull: bool,
}

/// What a container saw when it began.
#[derive(Debug)]
pub(super) struct Testimony {
    pub(super) root: u32,
    pub(super) cpus: Vec<u32>,
    secret: String,
    devices: Vec<String>,
}

impl Wish {
    pub(super) fn draw(seed: u64, number: u32, setup: Setup) -> Self {
        let mut rng = Rng::with_seed(seed.rotate_left(32) ^ u64::from(number));
        let isolation = match rng.u8(..7) {
            0 | 1 => Isolation::ByAnnotation,
            2 => Isolation::ByPolicy,
            3 => Isolation::ByAgent(POOL_START + (POOL_RANGES + number) * RANGE),
            _ => Isolation::None,
        };
        // The test devices are renamed nodes, which only the wrapper brings into a user namespace.
        let plain = isolation == Isolation::None;
        let takes_cdi = plain || setup.wrapper;
        Self {
            name: format!("pod-{number}"),
            isolation,
            cdi_device: rng.bool() && takes_cdi,
            gpus: rng.usize(..3) * usize::from(plain),
            claim: Some(rng.usize(..6)).filter(|&claim| claim < CLAIMED.len() && plain),
            exclusive_cpu: rng.u8(..3) == 0,
            resized: rng.u8(..4) == 0,
            failed_pull: rng.u8(..8) == 0,
        }
    }

    /// Asks for nothing, and so shares the CPUs that nobody has for itself.
    pub(super) fn bystander() -> Self {
        Self {
            name: "bystander".into(),
            ..Self::default()
        }
    }

    pub(super) fn features(&self) -> [(&'static str, bool); 7] {
        let is_isolated = self.isolation != Isolation::None;
        [
            ("pods with a user namespace", is_isolated),
            ("pods with a CDI device", self.cdi_device),
            ("pods with a plugin's devices", self.gpus > 0),
            ("pods with a DRA claim", self.claim.is_some()),
            ("pods with an exclusive CPU", self.exclusive_cpu),
            ("pods with a resize", self.resized),
            ("pods with a failed pull", self.failed_pull),
        ]
    }

    pub(super) fn pod(&self) -> Pod {
        let pod = Pod::new(&self.name);
        match self.isolation {
            Isolation::None => pod,
            Isolation::ByAnnotation => pod.annotation("cri-shim/userns", "auto"),
            Isolation::ByPolicy => pod.namespace("tenant-a"),
            Isolation::ByAgent(first) => pod.user_namespace(first),
        }
    }

    pub(super) fn container(&self, volume: &Path, attempt: u32, node: &Equipment) -> Container {
        let mut app = Container::new("app")
            .script(&format!("ATTEMPT={attempt}\n{TESTIFY}\n{IDLE}"))
            .annotation("cri-shim/memory-request", "64Mi")
            .resource("memory_limit_in_bytes", 128 << 20);
        app = match self.isolation {
            Isolation::ByAgent(first) => app.user_namespace_with_volume(first, volume),
            _ => app.mount(volume, "/data"),
        };
        if self.cdi_device {
            app = app.cdi_device(DEVICE);
        }
        if self.gpus > 0 {
            app = app.annotation(
                "cri-shim/devices",
                &format!("example.com/gpu={}", self.gpus),
            );
        }
        if let Some(claim) = self.claim {
            app = app.annotation("cri-shim/claims", &node.claims[claim]);
        }
        if self.exclusive_cpu {
            app = app.whole_cpus(1);
        }
        app
    }

    /// `None` if this attempt has not run, or was killed before it could write.
    pub(super) fn judge(&self, volume: &Path, attempt: u32) -> Result<Option<Testimony>> {
        let text = fs::read_to_string(volume.join(format!("ran-{attempt}"))).unwrap_or_default();
        if text.is_empty() {
            return Ok(None);
        }
        let seen = Testimony::parse(&text).with_context(|| format!("it wrote {text:?}"))?;
        let pool = POOL_START..POOL_START + POOL_RANGES * RANGE;
        let has_ids = match self.isolation {
            Isolation::None => seen.root == 0,
            Isolation::ByAgent(first) => seen.root == first,
            _ => pool.contains(&seen.root),
        };
        let claimed = Vec::from_iter(self.claim.map(|claim| CLAIMED[claim]));
        for (part, as_planned) in [
            ("host ids", has_ids),
            ("volume", seen.secret == SECRET),
            (
                "CDI device",
                seen.named("accel0").is_empty() != self.cdi_device,
            ),
            ("GPUs", seen.named("gpu").len() == self.gpus),
            ("claim", seen.named("claimed") == claimed),
            ("CPUs", !self.exclusive_cpu || seen.cpus.len() == 1),
        ] {
            ensure!(as_planned, "it ran with the wrong {part}: {seen:?}");
        }
        Ok(Some(seen))
    }
}

impl Testimony {
    fn parse(text: &str) -> Result<Self> {
        let [root, cpus, secret, devices] = text.split('|').collect::<Vec<_>>()[..] else {
            anyhow::bail!("that is not four fields");
        };
        Ok(Self {
            root: root.parse()?,
            cpus: parse_cpus(cpus)?,
            secret: secret.to_owned(),
            devices: devices.split_whitespace().map(String::from).collect(),
        })
    }

    /// The nodes in its `/dev` whose name begins so.
    pub(super) fn named(&self, prefix: &str) -> Vec<&str> {
        let names = self.devices.iter().map(String::as_str);
        names.filter(|name| name.starts_with(prefix)).collect()
    }
}
