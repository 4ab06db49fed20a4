//! Verification and repair: a container has what its plan says, from its start on.

mod background;
mod conditions;
mod cpuset_conflicts;
mod fuse_mounts;
mod image;
mod limits;
mod lost_namespace;
mod reconcile;
mod unreadable_plan;
mod verify;

pub use self::background::Background;
pub(crate) use self::conditions::Conditions;
pub(crate) use self::cpuset_conflicts::CpusetConflicts;
pub(crate) use self::fuse_mounts::FuseMountKeeper;
pub(crate) use self::image::ImageCheck;
pub(crate) use self::limits::Limits;
pub(crate) use self::lost_namespace::LostNamespaces;
pub(crate) use self::reconcile::Reconciler;
pub(crate) use self::verify::Verifier;
