//! The daemon's own planning, on state of its own that is thrown away.

use std::io;
use std::sync::Arc;

use tempfile::TempDir;

use cri_shim_daemon::config::Config;
use cri_shim_daemon::edits::Edits;
use cri_shim_daemon::machine::Machine;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::plans::Plans;

pub(super) struct DryRun {
    /// With all that is audited enforced.
    pub(super) policy: Arc<Config>,
    pub(super) edits: Edits,
    _scratch: TempDir,
}

impl DryRun {
    pub(super) fn new(
        config: &Config,
        runtime: &Arc<Runtime>,
        machine: &Arc<Machine>,
    ) -> io::Result<Self> {
        let (scratch, mut policy) = (tempfile::tempdir()?, config.as_enforced());
        (policy.state_dir, policy.run_dir) = (scratch.path().into(), scratch.path().into());
        Ok(Self {
            edits: Edits::new(&policy, runtime, machine, &Arc::new(Plans::new(&policy))),
            policy: Arc::new(policy),
            _scratch: scratch,
        })
    }
}
