//! StopPodSandbox, on a node that has FUSE layers. A pod's must have ended when the call returns,
//! since the kubelet then unmounts the volumes that they hold open.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cri_shim_proto::cri::StopPodSandboxRequest;
use tokio::time::timeout;
use tonic::Code;

use crate::enforce::LayerKeeper;
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;
use crate::threads::DISK;

/// A runtime kills what still runs after ten seconds. A process that outlasts that is waiting for a
/// layer whose server hangs, and only the layer's end frees it.
const LAYERS_FIRST_AFTER: Duration = Duration::from_secs(20);
/// The answer does not depend on the shim's state, so it waits no longer than this for it.
const END_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct StopPodSandbox {
    pub(crate) layer_keeper: Arc<LayerKeeper>,
}

impl StopPodSandbox {
    pub(crate) async fn call(self: Arc<Self>, call: UnaryCall) -> Result<Reply, Refusal> {
        // A malformed request is the runtime's to refuse.
        let request: StopPodSandboxRequest = call.decode().unwrap_or_default();
        let end_layers = || async {
            let (keeper, id) = (
                Arc::clone(&self.layer_keeper),
                request.pod_sandbox_id.clone(),
            );
            if let Some(ending) = DISK.spawn(async move { keeper.end_those_of(&id).await }) {
                let _ = timeout(END_TIMEOUT, ending).await;
            }
        };
        let mut forwarded = pin!(call.forward());
        let Ok(reply) = timeout(LAYERS_FIRST_AFTER, &mut forwarded).await else {
            end_layers().await;
            return Ok(forwarded.await?);
        };
        let reply = reply?;
        if reply.code() == Code::Ok {
            end_layers().await;
        }
        Ok(reply)
    }
}
