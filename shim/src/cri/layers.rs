//! The work that is the same for many methods, as tower layers.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::policy::Mode;
use cri_shim_proto::cri::PodSandboxMetadata;
use tonic::Status;
use tower::Layer;
use tower::layer::layer_fn;
use tracing::warn;

use super::{Pulls, router};
use crate::activity::{self, Call, Subject};
use crate::error::CallError;
use crate::metrics::{self, Event, Measured};
use crate::node::events::{self, Reason};
use crate::proxy::{Reply, Request, Response, Route, Shared, UnaryCall, Upstream};
use crate::threads::Threads;

/// Answers a call that has been read whole.
pub type Method = Shared<UnaryCall, Reply, CallError>;
type Refusing = Shared<Request, Response, CallError>;

/// A service that answers with `answer`, given its own `state`.
pub fn service<S, Req, Res, E, F>(
    state: S,
    answer: impl Fn(S, Req) -> F + Clone + Send + Sync + 'static,
) -> Shared<Req, Res, E>
where
    S: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Res, E>> + Send + 'static,
{
    Shared::new(move |request| Box::pin(answer(state.clone(), request)))
}

/// A layer that answers with `answer`, given the service within.
pub fn layer<S, Req, Res, E, F>(
    answer: impl Fn(S, Req) -> F + Clone + Send + Sync + 'static,
) -> impl Layer<S, Service = Shared<Req, Res, E>>
where
    S: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Res, E>> + Send + 'static,
{
    layer_fn(move |inner| service(inner, answer.clone()))
}

/// Streams a call to the runtime, undecoded.
pub(crate) fn pass_through(upstream: Upstream) -> Route {
    service(upstream, |upstream, request| async move {
        activity::forwarded(upstream.send(request)).await
    })
}

/// Lists the call as in flight, and with `is_measuring` counts and times it.
pub(crate) fn observe(is_measuring: bool) -> impl Layer<Route, Service = Route> {
    layer(move |inner: Route, request| async move {
        let label = metrics::method_label(router::method(&request));
        let call = Call::begin(label);
        let measured = is_measuring.then(|| Measured::new(label));
        let result = call.scope(inner.answer(request)).await;
        match measured {
            Some(measured) => measured.follow(&call, result),
            None => result,
        }
    })
}

/// Takes the call off the proxy's thread, since its work may block.
pub(crate) fn on(threads: &'static Threads) -> impl Layer<Route, Service = Route> {
    layer(move |inner: Route, request| async move {
        threads
            .run(activity::on_a_thread(inner.answer(request)))
            .await
    })
}

/// Logs and counts a refusal, and gives it its gRPC code.
pub(crate) fn refusals_to_statuses() -> impl Layer<Refusing, Service = Route> {
    layer(|inner: Refusing, request| async move {
        inner.answer(request).await.map_err(|error| {
            if let CallError::Refused(refusal) = &error {
                report(refusal);
            }
            Status::from(error)
        })
    })
}

fn report(refusal: &Refusal) {
    metrics::count(Event::Refusal(Mode::Enforce));
    let Subject {
        pod,
        container,
        pod_uid,
    } = activity::subject();
    let reason = refusal.to_string();
    warn!(
        method = activity::method(),
        pod, container, reason, "refused"
    );
    let (namespace, name) = pod.split_once('/').unwrap_or_default();
    let pod = PodSandboxMetadata {
        name: name.into(),
        uid: pod_uid,
        namespace: namespace.into(),
    };
    events::report(&pod, &container, Reason::Refused, &reason);
}

/// Reads the request's one message, which the method may then edit and forward to `upstream`.
pub(crate) fn whole_messages(upstream: Upstream) -> impl Layer<Method, Service = Refusing> {
    layer(move |inner: Method, request| {
        let call = activity::waiting_for("the caller", UnaryCall::read(request, upstream.clone()));
        async move { Ok(inner.answer(call.await?).await?.into_response()) }
    })
}

/// Takes secrets out of the error of a call that may pull an image, as a sandbox does its pause image.
pub(crate) fn redact(pulls: &Arc<Pulls>) -> impl Layer<Method, Service = Method> + use<> {
    let pulls = Arc::clone(pulls);
    layer(move |inner: Method, call| {
        let pulls = Arc::clone(&pulls);
        async move {
            let mut reply = inner.answer(call).await?;
            pulls.redact(&mut reply)?;
            Ok(reply)
        }
    })
}

/// Does `work` once the call has its answer. The work must not block.
pub(crate) fn afterwards(
    work: impl Fn() + Clone + Send + Sync + 'static,
) -> impl Layer<Route, Service = Route> {
    layer(move |inner: Route, request| {
        let work = work.clone();
        async move {
            let response = inner.answer(request).await;
            work();
            response
        }
    })
}
