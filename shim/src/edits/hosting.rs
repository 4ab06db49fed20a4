//! Stands in for a kubelet's device and DRA managers, on a node that has none.
//!
//! It runs before the planning and adds to the request what a kubelet would have, so the other
//! edits treat a hosted device like any other.

mod claims;
mod devices;
mod registration;

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::{
    CLAIMS_ANNOTATION, DEVICES_ANNOTATION, Grant, RequestError, claim_uses, device_counts,
};
use cri_shim_cdi::{ContainerEdits, DeviceNode};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{CdiDevice, ContainerConfig};
use tonic::async_trait;
use tracing::info;

use self::claims::Claims;
use self::devices::Devices;
use super::cdi::cri_fields::{self, variable};
use super::edit::Edited;
use super::{Edit, Pod, audit};
use crate::activity::waiting_for;
use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::node::plugins::PluginError;
use crate::node::runtime::Runtime;
use crate::state::pending::Reservation;
use crate::state::pool::Pool;

pub struct Hosting {
    devices: Option<Devices>,
    claims: Option<Arc<Claims>>,
}

impl Hosting {
    pub(super) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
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
    pub fn start(&self) {
        self.devices.iter().for_each(Devices::start);
        self.claims.iter().for_each(Claims::start);
    }

    /// Whether [`Self::grant`] would have work to do.
    pub fn is_asked_by(policy: &Config, container: &ContainerConfig) -> bool {
        policy.mode_of(policy.cdi.mode) == Mode::Enforce && requests(container) != ["", ""]
    }

    /// Allocates and prepares what the container asks for.
    pub async fn grant(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Option<Grant>, CallError> {
        let about =
            |refusal: CallError| refusal.about(format_args!("container {}", container.name()));
        let [devices, claims] = requests(container);
        if Self::is_asked_by(&pod.policy, container) {
            return Ok(Some(
                self.allocate(pod, container, reservation)
                    .await
                    .map_err(about)?,
            ));
        }
        if pod.mode_of(pod.policy.cdi.mode) == Mode::Audit && [devices, claims] != ["", ""] {
            info!(
                pod = pod.name(),
                container = container.name(),
                devices,
                claims,
                "audit: would allocate"
            );
            if let Err(refusal) = self.check(pod, container).await {
                audit::report_refusal(pod, container.name(), &about(refusal));
            }
        }
        Ok(None)
    }

    /// What can be known without having a plugin allocate or a driver prepare.
    async fn check(&self, pod: &Pod, container: &ContainerConfig) -> Result<(), CallError> {
        let [devices, claims] = requests(container);
        let (counts, uses) = (
            device_counts(devices)?,
            claim_uses(claims, pod.config.namespace())?,
        );
        for (resource, count) in counts {
            self.devices()?.check_free(&resource, count).await?;
        }
        for used in uses {
            self.claims()?.check_driver(&used.claim).await?;
        }
        Ok(())
    }

    async fn allocate(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Grant, CallError> {
        let (owner, [devices, claims]) = (pod.owner(container)?, requests(container));
        let (counts, uses) = (
            device_counts(devices)?,
            claim_uses(claims, pod.config.namespace())?,
        );
        let mut grant = Grant::default();
        // Devices first: a shortage is quick to find, and a prepare slow to undo.
        if !counts.is_empty() {
            let allocated = self.devices()?.allocate(&owner, &counts, reservation);
            grant = waiting_for(format!("the device plugins for {devices}"), allocated).await?;
        }
        for used in &uses {
            let driver = format!("the DRA driver {}", used.claim.driver);
            let prepared =
                waiting_for(driver, self.claims()?.prepare(&owner, used, reservation)).await;
            grant.add_cdi_devices(prepared.map_err(|refusal| refusal.about(&used.claim))?);
        }
        Ok(grant)
    }

    fn devices(&self) -> Result<&Devices, CallError> {
        (self.devices.as_ref()).ok_or_else(|| not_hosted(DEVICES_ANNOTATION, "device_plugin_dir"))
    }

    fn claims(&self) -> Result<&Claims, CallError> {
        (self.claims.as_deref()).ok_or_else(|| not_hosted(CLAIMS_ANNOTATION, "dra_registry_dir"))
    }

    /// Adds what hosted plugins and drivers gave. As in CDI, it wins over the container's own.
    pub fn add_grant(config: &mut Editor<ContainerConfig>, grant: Grant) -> Edited {
        for (key, value) in &grant.annotations {
            config.insert(ContainerConfig::ANNOTATIONS, key, value)?;
        }
        config.remove_items(ContainerConfig::CDI_DEVICES, |device| {
            grant.cdi_devices.contains(&device.name)
        })?;
        let names = grant.cdi_devices.into_iter();
        config.extend(
            ContainerConfig::CDI_DEVICES,
            names.map(|name| CdiDevice { name }),
        );

        let node = |(path, (host_path, permissions))| DeviceNode {
            path,
            host_path: Some(host_path),
            permissions: Some(permissions),
            ..DeviceNode::default()
        };
        let mount = |(container_path, (host_path, read_only))| cri_shim_cdi::Mount {
            container_path,
            host_path,
            options: vec![if read_only { "ro" } else { "rw" }.to_owned()],
            kind: None,
        };
        config.extend(
            ContainerConfig::ENVS,
            grant.env.iter().map(|(key, value)| variable(key, value)),
        );
        let edits = ContainerEdits {
            device_nodes: grant.devices.into_iter().map(node).collect(),
            mounts: grant.mounts.into_iter().map(mount).collect(),
            ..ContainerEdits::default()
        };
        cri_fields::rewrite(config, &edits)
    }
}

#[async_trait]
impl Edit for Hosting {
    fn name(&self) -> &'static str {
        "hosting"
    }

    /// That of `[cdi]`, without which a granted device might not arrive.
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.cdi.mode
    }

    fn annotations(&self) -> &'static [&'static str] {
        &[DEVICES_ANNOTATION, CLAIMS_ANNOTATION]
    }

    /// It waits for no plugin or driver.
    async fn collect(&self, _: &Config) -> Result<(), CallError> {
        let devices = async {
            if let Some(devices) = &self.devices {
                devices.collect().await
            } else {
                Ok(())
            }
        };
        let claims = async {
            if let Some(claims) = &self.claims {
                claims.collect().await
            } else {
                Ok(())
            }
        };
        let (devices, claims) = tokio::join!(devices, claims);
        devices.and(claims)
    }

    async fn pools(&self, _: &Config) -> Vec<Pool> {
        match &self.devices {
            Some(devices) => devices
                .pools()
                .await
                .unwrap_or_else(|refusal| vec![Pool::named("devices", Err(refusal))]),
            None => Vec::new(),
        }
    }
}

fn requests(container: &ContainerConfig) -> [&str; 2] {
    [DEVICES_ANNOTATION, CLAIMS_ANNOTATION].map(|key| {
        container
            .annotations
            .get(key)
            .map_or("", |text| text.trim())
    })
}

fn not_hosted(annotation: &str, key: &str) -> CallError {
    Refusal::failed_precondition(format!(
        "{annotation} needs [hosting] {key} in the shim's configuration"
    ))
    .into()
}

impl From<RequestError> for CallError {
    fn from(error: RequestError) -> Self {
        Refusal::invalid_argument(error).into()
    }
}

impl From<PluginError> for CallError {
    fn from(error: PluginError) -> Self {
        Refusal::failed_precondition(error).into()
    }
}
