//! Verification and repair: a container has what its plan says, from its start on.

mod background;
mod cpuset_conflicts;
mod fuse_mounts;
mod image;
mod limits;
mod lost_namespace;
mod reconcile;
mod unreadable_plan;
mod verify;

pub use self::background::Background;
pub use self::cpuset_conflicts::CpusetConflicts;
pub use self::fuse_mounts::FuseMountKeeper;
pub use self::image::ImageCheck;
pub use self::limits::Limits;
pub use self::lost_namespace::LostNamespaces;
pub use self::reconcile::Reconciler;
pub use self::verify::Verifier;
