//! What the wrapper and verification need of each part of a plan.

use std::io;

use cri_shim_agent::plan::Part;
use serde_json::Value;

use crate::json::Malformed;
use crate::verify::{Cgroup, Process};
use crate::{Report, RuntimeId};

/// The container whose `config.json` is edited.
pub(crate) struct Target<'a> {
    pub(crate) id: &'a RuntimeId,
}

/// Each edit is idempotent, and leaves alone what the runtime or the request already provides.
pub(crate) trait Applied: Part {
    fn edit_config(&self, _config: &mut Value, _target: &Target<'_>) -> Result<(), Malformed> {
        Ok(())
    }

    /// Edits the resources of an `update`, in which containerd resends its own, older copy.
    fn edit_update(&self, _resources: &mut Value) -> Result<(), Malformed> {
        Ok(())
    }

    /// Edits the process of an `exec`, which the runtime derives from its copy of the spec.
    fn edit_process(&self, _process: &mut Value) -> Result<(), Malformed> {
        Ok(())
    }

    /// Changes what the container's process inherits from the wrapper's own.
    fn prepare_to_exec(&self) -> io::Result<()> {
        Ok(())
    }

    /// At the start, after each update, and every minute.
    fn verify_cgroup(&self, _cgroup: &Cgroup<'_>, _report: &mut Report) -> io::Result<()> {
        Ok(())
    }

    /// Whether [`Self::verify_process`] has anything to look at.
    fn shows_in_process(&self) -> bool {
        false
    }

    /// Only at the start: later, the container's files and settings are its own.
    fn verify_process(
        &self,
        _process: &Process,
        _cgroup: &Cgroup<'_>,
        _report: &mut Report,
    ) -> io::Result<()> {
        Ok(())
    }
}
