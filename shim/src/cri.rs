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

pub(crate) use self::create::CreateContainer;
pub use self::create::without_variables;
pub use self::lookup::Lookup;
pub(crate) use self::pull::Pulls;
pub(crate) use self::restore::RestorePod;
pub(crate) use self::router::Router;
pub(crate) use self::sandbox::RunPodSandbox;
pub(crate) use self::start::StartContainer;
pub(crate) use self::status::RuntimeStatus;
pub(crate) use self::stop::StopPodSandbox;
pub(crate) use self::update::UpdateContainerResources;
