//! What hosting does in front of CreateContainer and RestorePod.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::{ANNOTATIONS, HostedRequest};
use cri_shim_agent::pod::Pod;
use cri_shim_agent::policy::{Feature, Mode};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::cri::layers::Method;
use cri_shim_daemon::cri::{Lookup, without_variables};
use cri_shim_daemon::daemon::Extension;
use cri_shim_daemon::edits::{audit, owner_of};
use cri_shim_daemon::enforce::Background;
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::proxy::{Reply, UnaryCall};
use cri_shim_daemon::state::collector::Collector;
use cri_shim_daemon::state::pool::Pool;
use cri_shim_proto::cri::{CreateContainerRequest, CreateContainerResponse, RestorePodRequest};
use memchr::memmem;
use tonic::async_trait;
use tracing::info;

use crate::managers::Managers;
use crate::rewrite::add_grant;

struct Hosting {
    managers: Managers,
    lookup: Arc<Lookup>,
    background: Background,
}

/// Lets plugins and drivers register, and returns the extension that gives out their devices.
pub fn start(lookup: Arc<Lookup>, background: Background) -> Arc<dyn Extension> {
    let managers = Managers::new(&lookup.config.get(), &lookup.runtime);
    managers.start();
    Arc::new(Hosting {
        managers,
        lookup,
        background,
    })
}

/// Hosting has the mode of `[cdi]`, without which a granted device might not arrive.
fn mode(policy: &Config) -> Mode {
    policy.mode_of(policy.cdi.mode)
}

/// A request that has an annotation holds its name, so nearly all pass without being decoded.
fn may_ask(call: &UnaryCall) -> bool {
    let is_named = |name: &&str| memmem::find(call.message(), name.as_bytes()).is_some();
    ANNOTATIONS.iter().any(is_named)
}

impl Extension for Hosting {
    fn around_create(self: Arc<Self>, inner: Method) -> Method {
        Method::new(move |call| {
            if may_ask(&call) {
                Box::pin(Arc::clone(&self).create(call, inner.clone()))
            } else {
                inner.answer(call)
            }
        })
    }

    fn around_restore(self: Arc<Self>, inner: Method) -> Method {
        Method::new(move |call| Box::pin(Arc::clone(&self).restore(call, inner.clone())))
    }
}

#[async_trait]
impl Collector for Hosting {
    fn name(&self) -> &'static str {
        "hosting"
    }

    async fn collect(&self, _: &Config) -> Result<(), CallError> {
        self.managers.collect().await
    }

    async fn pools(&self, _: &Config) -> Vec<Pool> {
        self.managers.pools().await
    }
}

impl Hosting {
    async fn create(
        self: Arc<Self>,
        mut call: UnaryCall,
        inner: Method,
    ) -> Result<Reply, CallError> {
        let request = without_variables(&call)?;
        let container = request.config.unwrap_or_default();
        let name = container.name();
        let Some(asked) = HostedRequest::of(&container.annotations) else {
            return inner.answer(call).await;
        };
        let sandbox_config = request.sandbox_config.unwrap_or_default();
        let pod = self
            .lookup
            .pod_of_sandbox(&request.pod_sandbox_id, sandbox_config, name);
        let Some(pod) = pod.await? else {
            return inner.answer(call).await;
        };
        match pod.policy.mode_of(Feature::Cdi) {
            Mode::Enforce => {}
            Mode::Audit => {
                self.audit(&pod, name, asked).await;
                return inner.answer(call).await;
            }
            Mode::Off => return inner.answer(call).await,
        }

        let owner = owner_of(&pod, &container).map_err(about(name))?;
        let mut reservation = self.background.reservation();
        let grant = self
            .managers
            .allocate(&owner, pod.config.namespace(), asked, &mut reservation)
            .await
            .map_err(about(name))?;
        call.edit_field(CreateContainerRequest::CONFIG, |config| {
            add_grant(config, grant)
        })?;

        reservation.follow(&mut call);
        let reply = inner.answer(call).await?;
        if reply.message::<CreateContainerResponse>().is_some() {
            reservation.confirm().await;
        }
        Ok(reply)
    }

    async fn audit(&self, pod: &Pod, container: &str, asked: HostedRequest<'_>) {
        info!(
            pod = pod.name(),
            container,
            devices = asked.devices,
            claims = asked.claims,
            "audit: would allocate"
        );
        let verdict = self.managers.check(pod.config.namespace(), asked).await;
        if let Err(refusal) = verdict.map_err(about(container)) {
            audit::report_refusal(pod, container, &refusal);
        }
    }

    /// A restore makes its containers in one step, which no grant can enter.
    async fn restore(self: Arc<Self>, call: UnaryCall, inner: Method) -> Result<Reply, CallError> {
        if mode(&self.lookup.config.get()) != Mode::Enforce || !may_ask(&call) {
            return inner.answer(call).await;
        }
        let request: RestorePodRequest = call.decode()?;
        let mut containers = request.container_configs.iter();
        if !containers.any(|container| HostedRequest::of(&container.annotations).is_some()) {
            return inner.answer(call).await;
        }
        let config = request.config.unwrap_or_default();
        let pod = self
            .lookup
            .new_pod(&request.runtime_handler, config)
            .await?;
        let reason = format!(
            "pod {} cannot be restored with devices that the shim hosts",
            pod.name()
        );
        Err(Refusal::failed_precondition(reason)
            .way_out("run it afresh")
            .into())
    }
}

fn about(container: &str) -> impl FnOnce(CallError) -> CallError {
    move |error| error.about(format_args!("container {container}"))
}
