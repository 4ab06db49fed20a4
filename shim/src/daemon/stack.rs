//! Builds every part of the daemon once, and the stack of services that answers calls.

use std::sync::Arc;

use tower::ServiceBuilder;

use super::state::{self, StateReader};
use crate::config::LiveConfig;
use crate::cri::layers::{self, Method, afterwards, pass_through, service};
use crate::cri::{
    CreateContainer, Facts, Pulls, RestorePod, Router, RunPodSandbox, RuntimeStatus,
    StartContainer, StopPodSandbox, UpdateContainerResources,
};
use crate::edits::Edits;
use crate::enforce::{
    Background, LayerKeeper, Limits, LostNamespaces, Neighbours, Reconciler, Verifier,
};
use crate::machine::Machine;
use crate::node::capabilities::HandlerCapabilities;
use crate::node::events;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::node::sandboxes::Sandboxes;
use crate::proxy::{Route, Upstream};
use crate::state::plans::Plans;
use crate::threads::{DISK, TEXT, Threads};

/// Builds a struct from the variables of its fields' names, which it clones.
macro_rules! wire {
    ($part:ident { $($shared:ident),* $(; $($own:ident),*)? }) => {
        Arc::new($part { $($shared: $shared.clone(),)* $($($own: Default::default(),)*)? })
    };
}

pub(super) struct Daemon {
    pub(super) stack: Route,
    pub(super) state: Arc<StateReader>,
    pub(super) on_reload: Box<dyn Fn() + Send + Sync>,
    pub(super) reconciler: Arc<Reconciler>,
}

/// `images` serves the ImageService: the runtime, unless `image_endpoint` names another.
pub(super) fn build(config: &LiveConfig, upstream: &Upstream, images: &Upstream) -> Daemon {
    let at_start = config.get();
    let runtime = Arc::new(Runtime::new(upstream.clone(), at_start.runtime));
    let machine = Arc::new(Machine::detect());
    let pods = Arc::new(PodWatch::start(&at_start.pods));
    let sandboxes = Arc::new(Sandboxes::new(runtime.clone()));
    let capabilities = Arc::new(HandlerCapabilities::new(config.clone(), runtime.clone()));
    let plans = Arc::new(Plans::new(&at_start));
    let edits = Arc::new(Edits::new(&at_start, &runtime, &machine, &plans));
    let (cpus, pulls, background) = (
        &edits.cpus,
        Arc::new(Pulls::new(config, &runtime)),
        Background::default(),
    );
    events::start(&at_start.pods);
    edits.hosting.start();
    capabilities.refresh();

    let layers = Arc::clone(&edits.layers);
    let layer_keeper = wire!(LayerKeeper {
        runtime,
        layers,
        background
    });
    let limits = wire!(Limits { runtime, machine, pods, plans, edits; in_flight });
    let verifier = wire!(Verifier {
        runtime,
        machine,
        plans,
        limits,
        background
    });
    let neighbours = wire!(Neighbours {
        config, runtime, machine, sandboxes, plans, cpus, limits, background; shared_starts
    });
    let lost_namespaces = wire!(LostNamespaces {
        runtime,
        background
    });
    let reconciler = wire!(Reconciler {
        config, runtime, pods, plans, edits, limits, verifier, neighbours, layer_keeper, background; has_listed, saw_no_plans, unreadable_plans
    });
    let state = wire!(StateReader { config, pods, edits, pulls; reading });
    let facts = wire!(Facts {
        config,
        runtime,
        sandboxes,
        pods,
        plans,
        edits
    });

    let run = service(
        wire!(RunPodSandbox {
            facts,
            edits,
            plans,
            sandboxes
        }),
        RunPodSandbox::call,
    );
    let restore = service(
        wire!(RestorePod {
            facts,
            edits,
            plans
        }),
        RestorePod::call,
    );
    let create = service(
        wire!(CreateContainer {
            facts,
            edits,
            plans,
            lost_namespaces,
            background
        }),
        CreateContainer::call,
    );
    let start = service(
        wire!(StartContainer {
            facts,
            plans,
            lost_namespaces,
            neighbours,
            verifier
        }),
        StartContainer::call,
    );
    let update = service(
        wire!(UpdateContainerResources {
            facts,
            pods,
            edits,
            plans,
            limits
        }),
        UpdateContainerResources::call,
    );
    let status = service(
        wire!(RuntimeStatus {
            upstream,
            capabilities
        }),
        RuntimeStatus::call,
    );

    let edited = |method| read_whole(&DISK, upstream, method);
    let redacted = |method| {
        edited(
            ServiceBuilder::new()
                .layer(layers::redact(&pulls))
                .service(method),
        )
    };
    let pull = read_whole(&TEXT, images, service(pulls.clone(), Pulls::pull));
    let image_status = read_whole(&TEXT, images, service(pulls.clone(), Pulls::image_status));
    let collector = background.clone();
    let collecting = ServiceBuilder::new().layer(afterwards(move || collector.reconcile_soon()));
    let ending = collecting.service(pass_through(upstream.clone()));
    let stop = collecting
        .layer(layers::refusals_to_statuses())
        .layer(layers::whole_messages(upstream.clone()))
        .service(service(
            wire!(StopPodSandbox { layer_keeper }),
            StopPodSandbox::call,
        ));
    let removal = ServiceBuilder::new()
        .layer(afterwards(move || sandboxes.forget_all()))
        .service(ending.clone());
    let (for_pulls, for_statuses) = (pulls.clone(), pulls.clone());

    let router = Router::new(pass_through(upstream.clone()), pass_through(images.clone()))
        .route("RuntimeService/RunPodSandbox", redacted(run))
        .route("RuntimeService/RestorePod", redacted(restore))
        .route("RuntimeService/CreateContainer", redacted(create))
        .route("RuntimeService/StartContainer", edited(start))
        .route("RuntimeService/UpdateContainerResources", edited(update))
        // These stay on the proxy's thread, and so wait for no other.
        .route("RuntimeService/Status", status)
        .route_if(
            "RuntimeService/StopPodSandbox",
            move |request| layers.may_exist() && !request.headers().contains_key("grpc-encoding"),
            stop,
        )
        .route("RuntimeService/StopPodSandbox", ending.clone())
        .route("RuntimeService/RemoveContainer", ending)
        .route("RuntimeService/RemovePodSandbox", removal)
        .route_if(
            "ImageService/PullImage",
            move |_| for_pulls.are_read(),
            pull,
        )
        .route_if(
            "ImageService/ImageStatus",
            move |request| for_statuses.reads_status(request),
            image_status,
        );
    let calls = ServiceBuilder::new()
        // Outside the methods, so that refusals count too.
        .layer(layers::observe(at_start.metrics_address.is_some()))
        .service(router.finish());

    // A question about the daemon is not itself a call to list or count.
    let own = state.route();
    let stack = Route::new(move |request| match request.uri().path() {
        state::PATH => own.answer(request),
        _ => calls.answer(request),
    });

    let on_reload = Box::new(move || {
        edits.id_ranges.reloaded();
        capabilities.refresh();
        background.reconcile_soon();
    });
    Daemon {
        stack,
        state,
        on_reload,
        reconciler,
    }
}

fn read_whole(threads: &'static Threads, upstream: &Upstream, method: Method) -> Route {
    ServiceBuilder::new()
        .layer(layers::on(threads))
        // Within the threads, since the log may be slow.
        .layer(layers::refusals_to_statuses())
        .layer(layers::whole_messages(upstream.clone()))
        .service(method)
}
