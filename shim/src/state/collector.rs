//! What the daemon asks of each part that gives things to pods.

use tonic::async_trait;

use super::pool::Pool;
use crate::config::Config;
use crate::error::CallError;

#[async_trait]
pub trait Collector: Send + Sync {
    /// The log calls its job by this name.
    fn name(&self) -> &'static str;

    /// Frees what ended pods and failed creates had. It runs in every mode.
    async fn collect(&self, policy: &Config) -> Result<(), CallError>;

    /// What it has given out and what is free.
    async fn pools(&self, policy: &Config) -> Vec<Pool>;
}
