//! One small service for each method that the shim reads, and the layers around them.
//!
//! All other calls, lists and statuses among them, go straight through.

mod create;
mod hints;
pub mod layers;
mod lookup;
mod pull;
mod restore;
mod router;
mod sandbox;
mod start;
mod status;
mod stop;
mod update;

pub use self::create::{CreateContainer, without_variables};
pub use self::lookup::Lookup;
pub use self::pull::Pulls;
pub use self::restore::RestorePod;
pub use self::router::Router;
pub use self::sandbox::RunPodSandbox;
pub use self::start::StartContainer;
pub use self::status::RuntimeStatus;
pub use self::stop::StopPodSandbox;
pub use self::update::UpdateContainerResources;
