//! What later calls need to know of a sandbox, from the runtime's record and never from a request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cri_shim_agent::runtime::Profile;
use cri_shim_agent::sandbox::Sandbox;
use tonic::Status;

use super::runtime::Runtime;
use crate::sync::lock;

pub struct Sandboxes {
    runtime: Arc<Runtime>,
    /// By whole id. What it holds of a sandbox never changes.
    known: Mutex<HashMap<String, Sandbox>>,
}

impl Sandboxes {
    pub(crate) fn new(runtime: Arc<Runtime>) -> Self {
        Self {
            runtime,
            known: Mutex::default(),
        }
    }

    /// `id` may be a prefix. It returns `None` if the runtime gives no status for it.
    pub(crate) async fn get(&self, id: &str, profile: &Profile) -> Result<Option<Sandbox>, Status> {
        if let Some(sandbox) = lock(&self.known).get(id) {
            return Ok(Some(sandbox.clone()));
        }
        let Some(status) = self.runtime.sandbox(id).await? else {
            return Ok(None);
        };
        let sandbox = Sandbox::of(&status, self.runtime.handler_of(&status, profile).await?);
        self.remember(sandbox.clone());
        Ok(Some(sandbox))
    }

    /// It needs no more of the runtime than the sandbox's status, and is `None` without that.
    pub(crate) async fn has_user_namespace(&self, id: &str) -> Result<Option<bool>, Status> {
        if let Some(sandbox) = lock(&self.known).get(id) {
            return Ok(Some(sandbox.has_user_namespace()));
        }
        let status = self.runtime.sandbox(id).await?;
        Ok(status.map(|status| Sandbox::of(&status, String::new()).has_user_namespace()))
    }

    pub(crate) fn remember(&self, sandbox: Sandbox) {
        lock(&self.known).insert(sandbox.id.clone(), sandbox);
    }

    /// After a removal, whose request is not read.
    pub(crate) fn forget_all(&self) {
        lock(&self.known).clear();
    }
}
