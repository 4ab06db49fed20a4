//! A node with every feature switched on: the policy, a device plugin, and a DRA driver.

use std::fs;

use anyhow::Result;
use cri_shim_integration::host::fixtures::{POOL_START, RANGE};
use cri_shim_integration::host::{Node, Service, api_server};

/// The device of each claim. Pods share claims, as Kubernetes lets them.
pub(super) const CLAIMED: [&str; 2] = ["claimed0", "claimed1"];
/// A killed shim's successor keeps the ranges of pods that have gone for five minutes, and the
/// kills come faster than that.
pub(super) const POOL_RANGES: u32 = 256;

pub(super) struct Equipment {
    /// As `cri-shim/claims` names them.
    pub(super) claims: Vec<String>,
    driver: Service,
    _plugin: Service,
    _control_plane: [Service; 2],
}

impl Equipment {
    pub(super) fn install(node: &mut Node) -> Result<Self> {
        let [plugin_dir, registry, volumes] =
            ["plugins", "registry", "volume-*"].map(|dir| node.path(dir));
        node.set_policy(&format!(
            "[userns]\npool = '{POOL_START}:{}'\nauto_namespaces = ['tenant-*']\n\
             host_paths = [{volumes:?}]\n\
             [hosting]\ndevice_plugin_dir = {plugin_dir:?}\ndra_registry_dir = {registry:?}\n\
             [cpu]\npolicy = 'static'\n",
            POOL_RANGES * RANGE,
        ))?;
        fs::create_dir(node.path("gpu"))?;
        fs::create_dir(node.path("driver"))?;

        let control_plane = api_server::start(node)?;
        let claims = CLAIMED.map(|name| api_server::allocate(node, name, &[("only", name)]));
        Ok(Self {
            claims: claims.into_iter().collect::<Result<_>>()?,
            _plugin: node.start_device_plugin()?,
            driver: node.start_dra_driver("v1")?,
            _control_plane: control_plane,
        })
    }

    /// By the driver's own account.
    pub(super) fn is_prepared(&self, claim: &str) -> bool {
        let output = self.driver.output();
        let last = output
            .lines()
            .rfind(|line| line.ends_with(&format!("prepare {claim}")));
        last.is_some_and(|line| line.starts_with("prepare"))
    }
}
