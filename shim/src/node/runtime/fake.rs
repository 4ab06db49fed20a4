//! For unit tests: a runtime that lists one sandbox and no container.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use cri_shim_agent::runtime::RuntimeOverrides;
use cri_shim_proto::Message;
use cri_shim_proto::cri::{ListPodSandboxResponse, PodSandbox};
use http::HeaderMap;
use tokio::net::UnixListener;

use super::Runtime;
use crate::config::Endpoint;
use crate::proxy::Upstream;

/// Its socket is in `dir`.
pub(crate) fn with_sandbox(dir: &Path, id: &str) -> Arc<Runtime> {
    let socket = dir.join("runtime.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let items = vec![PodSandbox {
        id: id.into(),
        ..PodSandbox::default()
    }];
    let sandboxes = ListPodSandboxResponse { items }.encode_to_vec();
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let mut connection = h2::server::handshake(stream).await.unwrap();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            let is_of_sandboxes = request.uri().path().ends_with("/ListPodSandbox");
            let message = if is_of_sandboxes { &sandboxes[..] } else { &[] };
            let length = u32::try_from(message.len()).unwrap().to_be_bytes();
            let frame = Bytes::from([&[0], &length[..], message].concat());
            let mut body = respond.send_response(Default::default(), false).unwrap();
            body.send_data(frame, false).unwrap();
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", 0.into());
            body.send_trailers(trailers).unwrap();
        }
    });
    let endpoint = Endpoint::at(socket.to_str().unwrap());
    let upstream = Upstream::unchecked(Some(endpoint), Vec::new());
    Arc::new(Runtime::new(upstream, RuntimeOverrides::default()))
}
