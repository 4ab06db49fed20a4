//! Status: tells the kubelet under which handlers the wrapper makes user namespaces whole.

use std::sync::Arc;

use cri_shim_proto::cri::StatusResponse;
use tonic::Status;

use crate::activity;
use crate::node::capabilities::HandlerCapabilities;
use crate::proxy::{Reply, Request, Response, Upstream};

pub(crate) struct RuntimeStatus {
    pub upstream: Upstream,
    pub capabilities: Arc<HandlerCapabilities>,
}

impl RuntimeStatus {
    pub(crate) async fn call(self: Arc<Self>, request: Request) -> Result<Response, Status> {
        self.capabilities.refresh();
        let response = activity::forwarded(self.upstream.send(request)).await?;
        let runtime_handlers = self.capabilities.handlers();
        if runtime_handlers.is_empty() {
            return Ok(response);
        }
        let mut reply = Reply::read(response).await?;
        // A runtime that lists its handlers speaks for itself.
        let sent = reply.message::<StatusResponse>();
        if sent.is_some_and(|sent| sent.runtime_handlers.is_empty()) {
            reply.append(&StatusResponse {
                runtime_handlers,
                ..StatusResponse::default()
            });
        }
        Ok(reply.into_response())
    }
}
