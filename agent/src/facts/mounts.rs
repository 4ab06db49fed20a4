//! What the kernel says of the source of a mount.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::userns::high_ids::Ownership;
use crate::userns::host_paths::Source;
use crate::userns::layers;
use crate::userns::layers::below::MountBelow;

/// The limit of one path's look-up, which a healthy filesystem answers in milliseconds.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a filesystem can be id-mapped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Mappable,
    /// With the type of the filesystem.
    Unsupported(String),
    /// It would take a FUSE layer, behind which this filesystem loses data.
    UploadsByProcess(String),
    AlreadyMapped,
    KernelTooOld,
    Hung,
    /// With the reason why the kernel could not be asked.
    Unknown(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// It is a directory or a program, on a mount that is `noexec`.
    pub forbids_programs: bool,
    pub verdict: Verdict,
    /// What a FUSE layer would serve, if it takes one.
    pub origin: Result<Origin, String>,
    pub ownership: Option<Ownership>,
    /// The filesystems that are mounted below it.
    pub submounts: Vec<(PathBuf, Verdict)>,
    /// Or why that is not known.
    pub source: Result<Source, String>,
}

/// The directory that a FUSE layer must serve, so that a volume and all its subPaths share one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub volume: PathBuf,
    /// The volume's device and inode.
    pub file: (u64, u64),
    pub mounts: Vec<MountBelow>,
    /// Where the path lay within the volume when it was probed. A pod can change that at any time.
    pub within: PathBuf,
}

impl Verdict {
    /// Whether the kernel says no, and a FUSE layer can serve the filesystem.
    pub fn takes_a_layer(&self) -> bool {
        match self {
            Self::Unsupported(filesystem) => layers::can_serve(filesystem),
            verdict => *verdict == Self::AlreadyMapped,
        }
    }

    pub fn can_be_shifted(&self) -> bool {
        *self == Self::Mappable || self.takes_a_layer()
    }
}

impl Finding {
    /// Whether one of its filesystems needs a FUSE layer, and all of them can be served by it.
    pub fn takes_a_layer(&self) -> bool {
        let below = self.submounts.iter().map(|(_, verdict)| verdict);
        let mut all = below.chain([&self.verdict]);
        self.source.is_ok()
            && all.clone().any(Verdict::takes_a_layer)
            && all.all(Verdict::can_be_shifted)
    }

    /// For a path that is on no machine. It leads where it says, and can be id-mapped.
    pub fn as_written(path: &Path) -> Self {
        let source = Source::as_written(path);
        Self {
            forbids_programs: false,
            verdict: Verdict::Mappable,
            origin: Ok(Origin {
                volume: source.real.clone(),
                ..Origin::default()
            }),
            ownership: None,
            submounts: Vec::new(),
            source: Ok(source),
        }
    }

    pub fn hung() -> Self {
        Self {
            forbids_programs: false,
            verdict: Verdict::Hung,
            origin: Err(String::new()),
            ownership: None,
            submounts: Vec::new(),
            source: Err("it does not answer".into()),
        }
    }

    pub fn unknown(reason: String) -> Self {
        Self {
            forbids_programs: false,
            verdict: Verdict::Unknown(reason.clone()),
            origin: Err(String::new()),
            ownership: None,
            submounts: Vec::new(),
            source: Err(reason),
        }
    }

    pub fn is_hung(&self) -> bool {
        self.verdict == Verdict::Hung
    }
}
