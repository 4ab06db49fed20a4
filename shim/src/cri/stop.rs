//! StopPodSandbox, on a node that has FUSE layers. A pod's have ended when the call returns, so that
//! the kubelet's unmounts then release the filesystems below them.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_proto::cri::StopPodSandboxRequest;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tonic::{Code, Status};
use tracing::warn;

use crate::enforce::FuseMountKeeper;
use crate::error::CallError;
use crate::proxy::{Reply, UnaryCall};
use crate::threads::DISK;

/// A runtime kills what still runs after ten seconds. A process that outlasts that is waiting for a
/// layer whose server hangs, and only the layer's end frees it.
const ABORT_AFTER: Duration = Duration::from_secs(20);
/// The answer does not depend on the shim's state, so it waits no longer than this for it.
const END_TIMEOUT: Duration = Duration::from_secs(45);

pub(crate) struct StopPodSandbox {
    pub(crate) fuse_mount_keeper: Arc<FuseMountKeeper>,
}

impl StopPodSandbox {
    pub(crate) async fn call(self: Arc<Self>, call: UnaryCall) -> Result<Reply, CallError> {
        // A malformed request is the runtime's to refuse.
        let request: StopPodSandboxRequest = call.decode().unwrap_or_default();
        let id = request.pod_sandbox_id;
        let (answer, answered) = oneshot::channel();
        // This is a task of its own, since a caller that gives up sooner would never get its pod stopped.
        tokio::spawn(Arc::clone(&self).abort_unless_answered(id.clone(), answered));
        let reply = call.forward().await;
        if !was_given_up(&reply) {
            let _ = answer.send(());
        }
        if reply.as_ref().is_ok_and(|reply| reply.code() == Code::Ok) {
            let keeper = Arc::clone(&self.fuse_mount_keeper);
            wait_for(async move { keeper.end_those_of(&id).await }).await;
        }
        Ok(reply?)
    }

    async fn abort_unless_answered(self: Arc<Self>, id: String, answered: oneshot::Receiver<()>) {
        let deadline = Instant::now() + ABORT_AFTER;
        if !matches!(timeout_at(deadline, answered).await, Ok(Ok(()))) {
            sleep_until(deadline).await;
            wait_for(async move { self.fuse_mount_keeper.abort_those_of(&id).await }).await;
        }
    }
}

/// Whether the stop may have been cut short while it waited for a container.
fn was_given_up(reply: &Result<Reply, Status>) -> bool {
    match reply {
        Ok(reply) => matches!(reply.code(), Code::Cancelled | Code::DeadlineExceeded),
        // At the caller's deadline the runtime resets the stream, which carries no gRPC code. A
        // runtime that is away has stopped nothing, so its containers keep their layers.
        Err(status) => status.code() != Code::Unavailable,
    }
}

/// The work goes on if the caller hangs up.
async fn wait_for(ending: impl Future<Output = Result<(), CallError>> + Send + 'static) {
    let ending = DISK.spawn(async {
        if let Err(refusal) = ending.await {
            warn!(reason = refusal.to_string(), "cannot end a FUSE layer yet");
        }
    });
    if let Some(ending) = ending {
        let _ = timeout(END_TIMEOUT, ending).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_stream_is_no_answer() {
        let reset = Status::from_error(h2::Error::from(h2::Reason::CANCEL).into());
        assert!(was_given_up(&Err(reset)));
        assert!(!was_given_up(&Err(Status::unavailable("it is down"))));
    }
}
