//! Stands in for a kubelet's device and DRA managers, on a node that has none.
//!
//! It runs before the other features and adds to the request what a kubelet would have, so they
//! treat a hosted device like any other.

mod claims;
mod devices;
mod registration;

use std::collections::BTreeMap;
use std::sync::Arc;

use cri_shim_agent::plugins::{
    self, CLAIMS_ANNOTATION, DEVICES_ANNOTATION, Grant, PluginError, RequestError,
};
use cri_shim_proto::cri::ContainerConfig;
use tracing::info;

use self::claims::Claims;
use self::devices::Devices;
pub(super) use self::devices::pools;
use super::census::User;
use super::{Pod, Reservation, would_refuse};
use crate::activity::waiting_for;
use crate::config::{Config, Mode};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

pub(crate) struct Hosting {
    devices: Option<Devices>,
    claims: Option<Arc<Claims>>,
}

impl Hosting {
    /// Starts, in the background, what the configuration asks to host.
    pub(crate) fn start(config: &Config, runtime: &Arc<Runtime>) -> Self {
        let (plugins, registry) = (
            config.hosting.device_plugin_dir.clone(),
            config.hosting.dra_registry_dir.clone(),
        );
        Self {
            devices: plugins.map(|dir| Devices::start(dir, config, runtime)),
            claims: registry.map(|dir| Claims::start(dir, config, runtime)),
        }
    }

    /// How many devices each hosted resource has.
    pub(crate) async fn stock(&self) -> BTreeMap<String, usize> {
        match &self.devices {
            Some(devices) => devices.stock().await,
            None => BTreeMap::new(),
        }
    }

    /// Whether [`Self::grant`] would have work to do.
    pub(crate) fn is_asked_by(policy: &Config, container: &ContainerConfig) -> bool {
        mode(policy) == Mode::Enforce && requests(container) != ["", ""]
    }

    /// Allocates and prepares what the container asks for.
    pub(crate) async fn grant(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Option<Grant>, Refusal> {
        let [devices, claims] = requests(container);
        let name = container.name();
        if !Self::is_asked_by(pod.policy, container) {
            if mode(pod.policy) == Mode::Audit && [devices, claims] != ["", ""] {
                info!(
                    pod = pod.name(),
                    container = name,
                    devices,
                    claims,
                    "audit: would allocate"
                );
                if let Err(refusal) = self.audit(pod, [devices, claims]).await {
                    would_refuse(pod, &refusal.about(format_args!("container {name}")));
                }
            }
            return Ok(None);
        }
        let granted = async {
            let user = User::in_pod(pod, name)?;
            self.grant_to(&user, pod, [devices, claims], reservation)
                .await
        };
        let granted = granted.await;
        (granted.map(Some)).map_err(|refusal| refusal.about(format_args!("container {name}")))
    }

    /// What can be known without having a plugin allocate or a driver prepare.
    async fn audit(&self, pod: Pod<'_>, [devices, claims]: [&str; 2]) -> Result<(), Refusal> {
        let counts = plugins::device_counts(devices)?;
        let uses = plugins::claim_uses(claims, pod.config.namespace())?;
        for (resource, count) in counts {
            self.devices()?.check_stock(&resource, count).await?;
        }
        for used in uses {
            self.claims()?.check_driver(&used.claim).await?;
        }
        Ok(())
    }

    fn devices(&self) -> Result<&Devices, Refusal> {
        (self.devices.as_ref()).ok_or_else(|| not_hosted(DEVICES_ANNOTATION, "device_plugin_dir"))
    }

    fn claims(&self) -> Result<&Claims, Refusal> {
        (self.claims.as_deref()).ok_or_else(|| not_hosted(CLAIMS_ANNOTATION, "dra_registry_dir"))
    }

    async fn grant_to(
        &self,
        user: &User,
        pod: Pod<'_>,
        [devices, claims]: [&str; 2],
        reservation: &mut Reservation,
    ) -> Result<Grant, Refusal> {
        let counts = plugins::device_counts(devices)?;
        let uses = plugins::claim_uses(claims, pod.config.namespace())?;
        let mut grant = Grant::default();
        // Devices first: a shortage is quick to find, and a prepare slow to undo.
        if !counts.is_empty() {
            let allocated = self.devices()?.allocate(user, &counts, reservation);
            grant = waiting_for(format!("the device plugins for {devices}"), allocated).await?;
        }
        for used in &uses {
            let host = self.claims()?;
            let driver = format!("the DRA driver {}", used.claim.driver);
            let prepared = waiting_for(driver, host.prepare(user, used, reservation)).await;
            grant.add_cdi_devices(prepared.map_err(|refusal| refusal.about(&used.claim))?);
        }
        reservation.user = Some(user.clone());
        Ok(grant)
    }

    /// Records that the container exists, so that it keeps what it has through its restarts.
    pub(crate) async fn confirm(&self, reservation: &Reservation) -> Result<(), Refusal> {
        let Some(user) = &reservation.user else {
            return Ok(());
        };
        if let Some(devices) = &self.devices {
            devices.confirm(user).await?;
        }
        if let Some(claims) = &self.claims {
            claims.confirm(user, &reservation.claims).await?;
        }
        Ok(())
    }

    /// Frees what stopped pods and failed creates had. It waits for no plugin or driver.
    pub(crate) async fn reconcile(&self) -> Result<(), Refusal> {
        let mut result = Ok(());
        if let Some(devices) = &self.devices {
            result = devices.reconcile().await;
        }
        if let Some(claims) = &self.claims {
            result = result.and(claims.reconcile().await);
        }
        result
    }
}

/// That of `[cdi]`, without which a granted device might not arrive.
fn mode(policy: &Config) -> Mode {
    policy.mode_of(policy.cdi.mode)
}

fn requests(container: &ContainerConfig) -> [&str; 2] {
    [DEVICES_ANNOTATION, CLAIMS_ANNOTATION].map(|key| {
        container
            .annotations
            .get(key)
            .map_or("", |text| text.trim())
    })
}

fn not_hosted(annotation: &str, key: &str) -> Refusal {
    Refusal::Unmet(format!(
        "{annotation} needs [hosting] {key} in the shim's configuration"
    ))
}

impl From<RequestError> for Refusal {
    fn from(error: RequestError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<PluginError> for Refusal {
    fn from(error: PluginError) -> Self {
        Self::Unmet(error.to_string())
    }
}
