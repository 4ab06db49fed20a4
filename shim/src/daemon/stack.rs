//! The stack of services that answers calls: which method takes which route, through which layers.

use std::sync::Arc;

use tower::ServiceBuilder;

use super::parts::Parts;
use super::state::{self, StateReader};
use crate::cri::layers::{self, Method, afterwards, pass_through, service};
use crate::cri::{
    CreateContainer, Pulls, RestorePod, Router, RunPodSandbox, RuntimeStatus, StartContainer,
    StopPodSandbox, UpdateContainerResources,
};
use crate::proxy::{Request, Route, Upstream};
use crate::threads::{DISK, TEXT, Threads};

/// `images` serves the ImageService. It is the runtime, unless `image_endpoint` names another.
pub(super) fn build(
    parts: &Parts,
    state: &Arc<StateReader>,
    runtime: &Upstream,
    images: &Upstream,
) -> Route {
    let mut router = Router::new(pass_through(runtime.clone()), pass_through(images.clone()));
    route_edited_calls(&mut router, parts, runtime);
    route_stops_and_removals(&mut router, parts, runtime);
    route_status(&mut router, parts, runtime);
    route_images(&mut router, &parts.pulls, images);

    let is_measuring = parts.lookup.config.get().metrics_address.is_some();
    let calls = ServiceBuilder::new()
        // This is the outermost layer, so that refusals count too.
        .layer(layers::observe(is_measuring))
        .service(router.finish());

    // A question about the daemon is not itself a call to list or count.
    let own = state.route();
    Route::new(move |request| match request.uri().path() {
        state::PATH => own.answer(request),
        _ => calls.answer(request),
    })
}

fn route_edited_calls(router: &mut Router, parts: &Parts, runtime: &Upstream) {
    let create = parts.extension.clone().around_create(create(parts));
    let restore = parts.extension.clone().around_restore(restore(parts));
    // These may pull an image, so their errors may hold a registry's secrets.
    for (name, method) in [
        ("RuntimeService/RunPodSandbox", run_sandbox(parts)),
        ("RuntimeService/RestorePod", restore),
        ("RuntimeService/CreateContainer", create),
    ] {
        let redacted = ServiceBuilder::new()
            .layer(layers::redact(&parts.pulls))
            .service(method);
        router.route(name, read_whole(&DISK, runtime, redacted));
    }
    let mut start = read_whole(&DISK, runtime, start(parts));
    if parts.lookup.config.get().pods.conditions {
        // The next pass gives the container's pod its condition.
        let background = parts.background.clone();
        let then_collect = afterwards(move || background.collect_soon());
        start = ServiceBuilder::new().layer(then_collect).service(start);
    }
    router.route("RuntimeService/StartContainer", start);
    let update = read_whole(&DISK, runtime, update(parts));
    router.route("RuntimeService/UpdateContainerResources", update);
}

/// These stay on the proxy's thread, and so wait for no disk.
fn route_stops_and_removals(router: &mut Router, parts: &Parts, runtime: &Upstream) {
    let background = parts.background.clone();
    let then_collect = ServiceBuilder::new().layer(afterwards(move || background.collect_soon()));
    let unread = then_collect.service(pass_through(runtime.clone()));

    // A stop is read only to end the pod's FUSE layers, and a compressed one cannot be read.
    let fuse_mounts = parts.lookup.edits.fuse_mounts.clone();
    let is_read = move |request: &Request| {
        fuse_mounts.may_exist() && !request.headers().contains_key("grpc-encoding")
    };
    let read = then_collect
        .layer(layers::refusals_to_statuses())
        .layer(layers::whole_messages(runtime.clone()))
        .service(stop_sandbox(parts));
    router.route_if("RuntimeService/StopPodSandbox", is_read, read);
    router.route("RuntimeService/StopPodSandbox", unread.clone());

    router.route("RuntimeService/RemoveContainer", unread.clone());

    let sandboxes = parts.lookup.sandboxes.clone();
    let forgetting = ServiceBuilder::new()
        .layer(afterwards(move || sandboxes.forget_all()))
        .service(unread);
    router.route("RuntimeService/RemovePodSandbox", forgetting);
}

/// It stays on the proxy's thread too.
fn route_status(router: &mut Router, parts: &Parts, runtime: &Upstream) {
    let status = Arc::new(RuntimeStatus {
        upstream: runtime.clone(),
        capabilities: parts.capabilities.clone(),
    });
    router.route(
        "RuntimeService/Status",
        service(status, RuntimeStatus::call),
    );
}

fn route_images(router: &mut Router, pulls: &Arc<Pulls>, images: &Upstream) {
    let pull = read_whole(&TEXT, images, service(pulls.clone(), Pulls::pull));
    let asked = pulls.clone();
    router.route_if("ImageService/PullImage", move |_| asked.are_read(), pull);

    let status = read_whole(&TEXT, images, service(pulls.clone(), Pulls::image_status));
    let asked = pulls.clone();
    let is_read = move |request: &Request| asked.reads_status(request);
    router.route_if("ImageService/ImageStatus", is_read, status);
}

fn read_whole(threads: &'static Threads, upstream: &Upstream, method: Method) -> Route {
    ServiceBuilder::new()
        .layer(layers::on(threads))
        // This runs on those threads, since the log may be slow.
        .layer(layers::refusals_to_statuses())
        .layer(layers::whole_messages(upstream.clone()))
        .service(method)
}

fn run_sandbox(parts: &Parts) -> Method {
    let method = RunPodSandbox {
        lookup: parts.lookup.clone(),
        edits: parts.lookup.edits.clone(),
        plans: parts.lookup.plans.clone(),
        sandboxes: parts.lookup.sandboxes.clone(),
    };
    service(Arc::new(method), RunPodSandbox::call)
}

fn restore(parts: &Parts) -> Method {
    let method = RestorePod {
        lookup: parts.lookup.clone(),
        edits: parts.lookup.edits.clone(),
        plans: parts.lookup.plans.clone(),
    };
    service(Arc::new(method), RestorePod::call)
}

fn create(parts: &Parts) -> Method {
    let method = CreateContainer {
        lookup: parts.lookup.clone(),
        edits: parts.lookup.edits.clone(),
        plans: parts.lookup.plans.clone(),
        lost_namespaces: parts.enforcers.lost_namespaces.clone(),
        background: parts.background.clone(),
    };
    service(Arc::new(method), CreateContainer::call)
}

fn start(parts: &Parts) -> Method {
    let method = StartContainer {
        lookup: parts.lookup.clone(),
        plans: parts.lookup.plans.clone(),
        lost_namespaces: parts.enforcers.lost_namespaces.clone(),
        cpuset_conflicts: parts.enforcers.cpuset_conflicts.clone(),
        verifier: parts.enforcers.verifier.clone(),
    };
    service(Arc::new(method), StartContainer::call)
}

fn update(parts: &Parts) -> Method {
    let method = UpdateContainerResources {
        lookup: parts.lookup.clone(),
        pods: parts.lookup.pods.clone(),
        edits: parts.lookup.edits.clone(),
        plans: parts.lookup.plans.clone(),
        limits: parts.enforcers.limits.clone(),
    };
    service(Arc::new(method), UpdateContainerResources::call)
}

fn stop_sandbox(parts: &Parts) -> Method {
    let method = StopPodSandbox {
        fuse_mount_keeper: parts.enforcers.fuse_mount_keeper.clone(),
    };
    service(Arc::new(method), StopPodSandbox::call)
}
