//! Verification and repair: a container has what its plan says, from its start on.

mod background;
mod image;
mod layers;
mod limits;
mod lost_namespace;
mod neighbours;
mod reconcile;
mod unreadable_plan;
mod verify;

pub(crate) use self::background::Background;
pub(crate) use self::image::ImageCheck;
pub(crate) use self::layers::LayerKeeper;
pub(crate) use self::limits::Limits;
pub(crate) use self::lost_namespace::LostNamespaces;
pub(crate) use self::neighbours::Neighbours;
pub(crate) use self::reconcile::Reconciler;
pub(crate) use self::verify::Verifier;
