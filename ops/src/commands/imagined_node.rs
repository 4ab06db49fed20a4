//! The node of `explain` and `status`. It has this machine's files, and pools that exist only in
//! its memory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cri_shim_agent::Labels;
use cri_shim_agent::cpu::{Assignments, CpuRequest, CpuSet};
use cri_shim_agent::facts::{Finding, Verdict};
use cri_shim_agent::gc::Owner;
use cri_shim_agent::policy::Policy;
use cri_shim_agent::userns::host_paths::Source;
use cri_shim_agent::userns::id_range::{self, HeldIds, HostIdsRequest, IdRange, RangeAllocator};
use cri_shim_agent::userns::layers::{MOUNTPOINT_S3, S3_DRIVER};
use cri_shim_daemon::edits::{Host, Node};
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::node::mount_probe;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::id_ranges::read_subordinate_ids;
use cri_shim_daemon::sync::lock;
use cri_shim_proto::cri::ImageSpec;
use tonic::async_trait;

/// In the host path of an imagined volume that is on a file server.
pub(super) const IMAGINED_REMOTE: &str = "/volumes/remote~";
/// Where every node has filesystems that cannot be id-mapped, and `/dev/shm`, which can be.
const USUAL_MOUNTS: [(&str, Option<&str>); 4] = [
    ("/dev/shm", None),
    ("/dev", Some("devtmpfs")),
    ("/proc", Some("proc")),
    ("/sys", Some("sysfs")),
];

pub(super) struct ImaginedNode<'a> {
    host: &'a Host,
    /// For a pod that is on no node: the sources of its subPaths' bind mounts. Its host paths are
    /// then taken as they are written.
    binds: Option<&'a Labels>,
    /// It tells of images, if there is one.
    runtime: Option<Arc<Runtime>>,
    /// What these give out stays given, so that a pool which is too small for all shows.
    ranges: Mutex<RangeAllocator>,
    cpus: Mutex<Assignments>,
}

impl<'a> ImaginedNode<'a> {
    /// One that runs no pod.
    pub(super) fn empty(host: &'a Host, binds: Option<&'a Labels>) -> Self {
        Self {
            host,
            binds,
            runtime: None,
            ranges: Mutex::default(),
            cpus: Mutex::default(),
        }
    }

    /// This one, on which the running pods hold `ranges`.
    pub(super) fn like_this(host: &'a Host, runtime: Arc<Runtime>, ranges: RangeAllocator) -> Self {
        Self {
            runtime: Some(runtime),
            ranges: Mutex::new(ranges),
            ..Self::empty(host, None)
        }
    }
}

#[async_trait]
impl Node for ImaginedNode<'_> {
    fn host(&self) -> &Host {
        self.host
    }

    async fn mounts(&self, paths: Vec<PathBuf>) -> Vec<Finding> {
        match self.binds {
            Some(binds) => paths.iter().map(|path| imagine(path, binds)).collect(),
            None => mount_probe::ask(paths).await,
        }
    }

    fn has_fuse(&self) -> bool {
        self.binds.is_some() || Path::new(cri_shim_fuse::DEVICE).exists()
    }

    async fn earlier_mounts(&self, _sandbox_id: &str) -> Result<Vec<PathBuf>, CallError> {
        Ok(Vec::new())
    }

    async fn earlier_range(&self, pod: &str) -> Result<Option<IdRange>, CallError> {
        Ok(lock(&self.ranges).range_of(pod))
    }

    async fn image_volumes(&self, image: Option<ImageSpec>) -> Result<Vec<String>, CallError> {
        match &self.runtime {
            Some(runtime) => Ok(runtime.image_volumes(image).await?),
            None => Ok(Vec::new()),
        }
    }

    async fn exclusive_cpus(&self) -> Result<CpuSet, CallError> {
        Ok(lock(&self.cpus).cpus())
    }

    async fn range_for(
        &self,
        request: &HostIdsRequest,
        _policy: &Policy,
    ) -> Result<Option<IdRange>, CallError> {
        let mut ranges = lock(&self.ranges);
        let Some(needed) = request.needs_of_pool(&ranges)? else {
            return Ok(None);
        };
        let range = ranges.choose(needed, &read_subordinate_ids()?)?;
        ranges.insert(HeldIds {
            ids: range.into(),
            pod: request.pod.clone(),
            source: id_range::Source::Shim,
        });
        Ok(Some(range))
    }

    async fn cpus_for(&self, owner: &Owner, request: &CpuRequest) -> Result<CpuSet, CallError> {
        let topology = self.host.machine.topology()?;
        let running = BTreeSet::new();
        Ok(lock(&self.cpus).assign(owner, request, &topology, &running)?)
    }
}

fn imagine(path: &Path, binds: &Labels) -> Finding {
    let mut found = Finding::as_written(path);
    let text = path.to_string_lossy();
    let mut real = Source::as_written(path).real;
    if let (Ok(source), Some(from)) = (&mut found.source, binds.get(&*text)) {
        real = Source::as_written(Path::new(from)).real;
        source.bound_from = Some(vec![real.clone()]);
    }
    let usual = USUAL_MOUNTS.iter().find(|(dir, _)| real.starts_with(dir));
    found.verdict = match (text.split_once(IMAGINED_REMOTE), usual) {
        (Some((_, kind)), _) if kind.starts_with(S3_DRIVER) => {
            Verdict::UploadsByProcess(MOUNTPOINT_S3.into())
        }
        (Some(_), _) => Verdict::Unsupported("nfs".into()),
        (None, Some((_, Some(filesystem)))) => Verdict::Unsupported((*filesystem).into()),
        (None, _) => Verdict::Mappable,
    };
    found
}
