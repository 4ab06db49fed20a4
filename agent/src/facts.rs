//! What the rules know of the node, and how they ask for more.
//!
//! A rule that reads a fact which has not been gathered stops with [`Undecided::Needs`]. Its caller
//! gathers that fact and runs the rule again. So no rule does I/O, none can go by a fact that it
//! lacks, and a costly fact is gathered only for a container that depends on it.

mod files;
mod mounts;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use cri_shim_cdi::{DeviceName, Resolved};
use cri_shim_proto::cri::ImageSpec;

pub use self::files::{DeviceNumber, FileStatus};
pub use self::mounts::{Finding, Origin, PROBE_TIMEOUT, Verdict};
use crate::Refusal;
use crate::cpu::CpuSet;
use crate::swap::{Capacity, SwapControl};
use crate::userns::id_range::IdRange;

/// Each is answered by the field of [`Facts`] that has its name.
#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    Mounts(Vec<PathBuf>),
    Files(Vec<PathBuf>),
    DevicesBelow(Vec<PathBuf>),
    HasFuse,
    HasCgroupV2,
    EarlierMounts { sandbox_id: String },
    EarlierRange { pod: String },
    OciRuntimeMaps { binary: PathBuf },
    ImageVolumes(Option<ImageSpec>),
    CdiDevices(Vec<DeviceName>),
    Memory,
    PresentCpus,
    UsableCpus,
    ExclusiveCpus,
}

#[derive(Debug, PartialEq)]
pub enum Undecided {
    Refused(Refusal),
    Needs(Question),
}

/// The result of a rule that reads [`Facts`].
pub type Decided<T> = Result<T, Undecided>;

impl From<Refusal> for Undecided {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// The answers that have been gathered for one sandbox or container.
#[derive(Default)]
pub struct Facts {
    pub mounts: HashMap<PathBuf, Finding>,
    /// Or why a file cannot be looked at.
    pub files: HashMap<PathBuf, Result<FileStatus, String>>,
    /// The devices in a directory and below it, relative to it. `None` if it is no directory.
    pub devices_below: HashMap<PathBuf, Option<Vec<PathBuf>>>,
    pub has_fuse: Option<bool>,
    pub has_cgroup_v2: Option<bool>,
    /// The host paths that the sandbox's earlier containers had, as the kubelet sent them.
    pub earlier_mounts: Option<Vec<PathBuf>>,
    /// The range that the pod has from an earlier sandbox, if any.
    pub earlier_range: Option<Option<IdRange>>,
    /// Whether it can id-map mounts, if it answers.
    pub oci_runtime_maps: Option<Option<bool>>,
    /// The paths that the image declares with `VOLUME`.
    pub image_volumes: Option<Vec<String>>,
    /// Or why the CDI specs do not have them.
    pub cdi_devices: Option<Result<Resolved, String>>,
    pub memory: Option<(Capacity, SwapControl)>,
    /// Offline CPUs are among them.
    pub present_cpus: Option<CpuSet>,
    /// Those that are online, and within the root cgroup's.
    pub usable_cpus: Option<CpuSet>,
    /// Those that containers have for themselves.
    pub exclusive_cpus: Option<CpuSet>,
}

fn answer<T>(known: Option<&T>, question: impl FnOnce() -> Question) -> Decided<&T> {
    known.ok_or_else(|| Undecided::Needs(question()))
}

/// One question asks for all that are missing, so that many paths take no more rounds than one.
fn answers<T>(
    known: &HashMap<PathBuf, T>,
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
    question: fn(Vec<PathBuf>) -> Question,
) -> Decided<Vec<&T>> {
    let mut found = Vec::new();
    let mut missing = Vec::new();
    for path in paths {
        match known.get(path.as_ref()) {
            Some(answer) => found.push(answer),
            None => missing.push(path.as_ref().to_owned()),
        }
    }
    if missing.is_empty() {
        return Ok(found);
    }
    // Each path is asked for once, since a probe that hangs on it would give a second answer.
    let mut seen = HashSet::new();
    missing.retain(|path| seen.insert(path.clone()));
    Err(Undecided::Needs(question(missing)))
}

impl Facts {
    pub(crate) fn mounts(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Decided<Vec<&Finding>> {
        answers(&self.mounts, paths, Question::Mounts)
    }

    pub(crate) fn files(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Decided<Vec<&Result<FileStatus, String>>> {
        answers(&self.files, paths, Question::Files)
    }

    pub(crate) fn file(&self, path: impl AsRef<Path>) -> Decided<&Result<FileStatus, String>> {
        Ok(self.files([path])?[0])
    }

    pub(crate) fn devices_below(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Decided<Vec<&Option<Vec<PathBuf>>>> {
        answers(&self.devices_below, paths, Question::DevicesBelow)
    }

    pub(crate) fn has_fuse(&self) -> Decided<bool> {
        answer(self.has_fuse.as_ref(), || Question::HasFuse).copied()
    }

    pub(crate) fn has_cgroup_v2(&self) -> Decided<bool> {
        answer(self.has_cgroup_v2.as_ref(), || Question::HasCgroupV2).copied()
    }

    pub(crate) fn earlier_mounts(&self, sandbox_id: &str) -> Decided<&Vec<PathBuf>> {
        answer(self.earlier_mounts.as_ref(), || Question::EarlierMounts {
            sandbox_id: sandbox_id.into(),
        })
    }

    pub(crate) fn earlier_range(&self, pod: &str) -> Decided<Option<IdRange>> {
        let question = || Question::EarlierRange { pod: pod.into() };
        answer(self.earlier_range.as_ref(), question).copied()
    }

    pub(crate) fn oci_runtime_maps(&self, binary: &Path) -> Decided<Option<bool>> {
        let question = || Question::OciRuntimeMaps {
            binary: binary.into(),
        };
        answer(self.oci_runtime_maps.as_ref(), question).copied()
    }

    pub(crate) fn image_volumes(&self, image: Option<&ImageSpec>) -> Decided<&Vec<String>> {
        let question = || Question::ImageVolumes(image.cloned());
        answer(self.image_volumes.as_ref(), question)
    }

    pub(crate) fn cdi_devices(&self, names: &[DeviceName]) -> Decided<&Result<Resolved, String>> {
        let question = || Question::CdiDevices(names.into());
        answer(self.cdi_devices.as_ref(), question)
    }

    pub(crate) fn memory(&self) -> Decided<(Capacity, SwapControl)> {
        answer(self.memory.as_ref(), || Question::Memory).copied()
    }

    pub(crate) fn present_cpus(&self) -> Decided<&CpuSet> {
        answer(self.present_cpus.as_ref(), || Question::PresentCpus)
    }

    pub(crate) fn usable_cpus(&self) -> Decided<&CpuSet> {
        answer(self.usable_cpus.as_ref(), || Question::UsableCpus)
    }

    pub(crate) fn exclusive_cpus(&self) -> Decided<&CpuSet> {
        answer(self.exclusive_cpus.as_ref(), || Question::ExclusiveCpus)
    }
}
