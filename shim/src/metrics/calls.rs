//! Calls, codes and latency by method.

use std::sync::LazyLock;

use http::HeaderMap;
use http_body_util::BodyExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tonic::body::Body;
use tonic::{Code, Status};

use crate::activity::Call;

type Response = http::Response<Body>;

/// The most frequent first. Any other is labelled `other`, since callers choose the text.
const METHODS: &[&str] = &[
    "ListContainers",
    "ListPodSandbox",
    "ContainerStatus",
    "PodSandboxStatus",
    "Status",
    "Version",
    "ExecSync",
    "ImageStatus",
    "ImageFsInfo",
    "ListImages",
    "ListContainerStats",
    "ContainerStats",
    "ListPodSandboxStats",
    "PodSandboxStats",
    "RunPodSandbox",
    "StopPodSandbox",
    "RemovePodSandbox",
    "CreateContainer",
    "StartContainer",
    "StopContainer",
    "RemoveContainer",
    "PullImage",
    "RemoveImage",
    "UpdateContainerResources",
    "UpdatePodSandboxResources",
    "ReopenContainerLog",
    "Exec",
    "Attach",
    "PortForward",
    "UpdateRuntimeConfig",
    "RuntimeConfig",
    "GetContainerEvents",
    "CheckpointContainer",
    "CheckpointPod",
    "RestorePod",
    "ListMetricDescriptors",
    "ListPodSandboxMetrics",
    "StreamContainers",
    "StreamPodSandboxes",
    "StreamImages",
    "StreamContainerStats",
    "StreamPodSandboxStats",
    "StreamPodSandboxMetrics",
];

type Labels = [(&'static str, &'static str); 2];

static CODES: LazyLock<Family<Labels, Counter>> = LazyLock::new(Family::default);
/// From 25 µs to nearly two minutes.
static SECONDS: LazyLock<Family<Labels, Histogram>> = LazyLock::new(|| {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(25e-6, 4.0, 12)))
});

/// By the numbers of [`Code`].
const CODE_NAMES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

/// `method` is as in a path: `RuntimeService/Version`.
pub(crate) fn method_label(method: &str) -> &'static str {
    let name = method.split_once('/').map_or("", |(_, name)| name);
    METHODS
        .iter()
        .find(|known| **known == name)
        .unwrap_or(&"other")
}

/// There are too many pairs of a method and a code to list them all before they occur.
pub(super) fn start_at_zero(methods: &[&'static str]) {
    for &method in methods {
        drop(CODES.get_or_create(&[("method", method), ("code", "OK")]));
        for share in ["shim", "runtime"] {
            drop(SECONDS.get_or_create(&[("method", method), ("share", share)]));
        }
    }
}

pub(super) fn register(registry: &mut Registry) {
    registry.register("calls", "Calls that have ended", CODES.clone());
    registry.register(
        "call_duration_seconds",
        "Until the answer began, with the shim's share apart from the runtime's",
        SECONDS.clone(),
    );
}

/// Counts one call when it is dropped: as cancelled, unless it has seen a status by then.
pub(crate) struct Measured {
    method: &'static str,
    code: Code,
}

impl Measured {
    pub(crate) fn new(method: &'static str) -> Self {
        let code = Code::Cancelled;
        Self { method, code }
    }

    /// Records the times, and follows the answer to its status.
    pub(crate) fn follow(
        mut self,
        call: &Call,
        result: Result<Response, Status>,
    ) -> Result<Response, Status> {
        let (total, forwarded) = call.times();
        let own = total.saturating_sub(forwarded.unwrap_or_default());
        for (share, time) in [("shim", Some(own)), ("runtime", forwarded)] {
            if let Some(time) = time {
                let labels = [("method", self.method), ("share", share)];
                SECONDS.get_or_create(&labels).observe(time.as_secs_f64());
            }
        }
        let response = result.inspect_err(|status| self.code = status.code())?;
        if self.read_status(response.headers()) {
            return Ok(response);
        }
        Ok(response.map(|body| {
            Body::new(body.inspect_frame(move |frame| {
                if let Some(trailers) = frame.trailers_ref() {
                    self.read_status(trailers);
                }
            }))
        }))
    }

    fn read_status(&mut self, headers: &HeaderMap) -> bool {
        let status = headers.get(Status::GRPC_STATUS);
        let code = status.map(|status| Code::from_bytes(status.as_bytes()));
        self.code = code.unwrap_or(self.code);
        code.is_some()
    }
}

impl Drop for Measured {
    fn drop(&mut self) {
        let code = CODE_NAMES[self.code as usize];
        CODES
            .get_or_create(&[("method", self.method), ("code", code)])
            .inc();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_streaming_lists_have_labels_of_their_own() {
        assert_eq!(
            method_label("RuntimeService/StreamContainers"),
            "StreamContainers"
        );
        assert_eq!(method_label("ImageService/StreamImages"), "StreamImages");
        assert_eq!(method_label("RuntimeService/StreamAnything"), "other");
    }
}
