//! The device manager and the DRA manager, each of which exists if `[hosting]` names its directory.

use std::collections::BTreeMap;
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::{
    CLAIMS_ANNOTATION, ClaimUse, DEVICES_ANNOTATION, Grant, HostedRequest, claim_uses,
    device_counts,
};
use cri_shim_agent::gc::Owner;
use cri_shim_daemon::activity::waiting_for;
use cri_shim_daemon::config::Config;
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::pending::Reservation;
use cri_shim_daemon::state::pool::Pool;

use crate::claims::Claims;
use crate::devices::Devices;

pub(crate) struct Managers {
    devices: Option<Devices>,
    claims: Option<Arc<Claims>>,
}

impl Managers {
    pub(crate) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        let hosted = config.hosting.clone();
        Self {
            devices: hosted
                .device_plugin_dir
                .map(|dir| Devices::new(dir, config, runtime)),
            claims: hosted
                .dra_registry_dir
                .map(|dir| Claims::new(dir, config, runtime)),
        }
    }

    /// Lets plugins and drivers register, in the background.
    pub(crate) fn start(&self) {
        self.devices.iter().for_each(Devices::start);
        self.claims.iter().for_each(Claims::start);
    }

    /// Finds the refusals that can be known without having a plugin allocate or a driver prepare.
    pub(crate) async fn check(
        &self,
        namespace: &str,
        asked: HostedRequest<'_>,
    ) -> Result<(), CallError> {
        let (counts, uses) = parse(asked, namespace)?;
        for (resource, count) in counts {
            self.devices()?.check_free(&resource, count).await?;
        }
        for used in uses {
            self.claims()?.check_driver(&used.claim).await?;
        }
        Ok(())
    }

    /// Allocates and prepares what a container asks for.
    pub(crate) async fn allocate(
        &self,
        owner: &Owner,
        namespace: &str,
        asked: HostedRequest<'_>,
        reservation: &mut Reservation,
    ) -> Result<Grant, CallError> {
        let (counts, uses) = parse(asked, namespace)?;
        let mut grant = Grant::default();
        // Devices come first, since a shortage is quick to find and a prepare is slow to undo.
        if !counts.is_empty() {
            let plugins = format!("the device plugins for {}", asked.devices);
            let allocating = self.devices()?.allocate(owner, &counts, reservation);
            grant = waiting_for(plugins, allocating).await?;
        }
        for used in &uses {
            let driver = format!("the DRA driver {}", used.claim.driver);
            let preparing = self.claims()?.prepare(owner, used, reservation);
            let prepared = waiting_for(driver, preparing).await;
            grant.add_cdi_devices(prepared.map_err(|refusal| refusal.about(&used.claim))?);
        }
        Ok(grant)
    }

    /// Frees what ended pods had. It waits for no plugin or driver.
    pub(crate) async fn collect(&self) -> Result<(), CallError> {
        let devices = async {
            match &self.devices {
                Some(devices) => devices.collect().await,
                None => Ok(()),
            }
        };
        let claims = async {
            match &self.claims {
                Some(claims) => claims.collect().await,
                None => Ok(()),
            }
        };
        let (devices, claims) = tokio::join!(devices, claims);
        devices.and(claims)
    }

    pub(crate) async fn pools(&self) -> Vec<Pool> {
        let Some(devices) = &self.devices else {
            return Vec::new();
        };
        let pools = devices.pools().await;
        pools.unwrap_or_else(|error| vec![Pool::named("devices", Err(error))])
    }

    fn devices(&self) -> Result<&Devices, Refusal> {
        let devices = self.devices.as_ref();
        devices.ok_or_else(|| not_hosted(DEVICES_ANNOTATION, "device_plugin_dir"))
    }

    fn claims(&self) -> Result<&Claims, Refusal> {
        let claims = self.claims.as_deref();
        claims.ok_or_else(|| not_hosted(CLAIMS_ANNOTATION, "dra_registry_dir"))
    }
}

/// Both annotations are read before anything is allocated.
fn parse(
    asked: HostedRequest<'_>,
    namespace: &str,
) -> Result<(BTreeMap<String, u16>, Vec<ClaimUse>), Refusal> {
    let counts = device_counts(asked.devices).map_err(Refusal::invalid_argument)?;
    let uses = claim_uses(asked.claims, namespace).map_err(Refusal::invalid_argument)?;
    Ok((counts, uses))
}

fn not_hosted(annotation: &str, key: &str) -> Refusal {
    Refusal::failed_precondition(format!(
        "{annotation} needs [hosting] {key} in the shim's configuration"
    ))
}
