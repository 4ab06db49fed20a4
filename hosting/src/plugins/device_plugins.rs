//! Registers device plugins, follows their devices' health, and calls them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use cri_shim_agent::devices::{DeviceList, Grant, is_resource_name};
use cri_shim_oci::{StateError, state_file};
use cri_shim_proto::device_plugin::device_plugin_client::DevicePluginClient;
use cri_shim_proto::device_plugin::registration_server::Registration;
use cri_shim_proto::device_plugin::{self as api, Empty};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::channel::{Call, Channel, origin};
use super::{PluginError, excerpt};

/// The first two are the kubelet's limits. It gives the other calls none.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const PRE_START_LIMIT: Duration = Duration::from_secs(30);
const ALLOCATE_LIMIT: Duration = Duration::from_secs(120);
const DIAL_PAUSE: Duration = Duration::from_millis(100);
/// A subdirectory with a file for each socket that has registered.
const MARKS: &str = ".registered";

/// The plugins of one directory, by resource. Serve it as [`Registration`] on `kubelet.sock` there.
pub(crate) struct DevicePlugins {
    dir: PathBuf,
    plugins: Mutex<BTreeMap<String, Arc<Plugin>>>,
}

/// One registration. A plugin that restarts gets a new one.
pub(crate) struct Plugin {
    who: String,
    client: DevicePluginClient<Channel>,
    options: api::DevicePluginOptions,
    list: watch::Receiver<DeviceList>,
}

impl DevicePlugins {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            plugins: Mutex::default(),
        }
    }

    /// Deletes the sockets of the plugins that registered in an earlier life, which is the
    /// protocol's sign to register again. No other socket is touched, whatever the directory.
    pub(crate) fn recall(&self) -> Result<(), StateError> {
        for mark in state_file::list(&self.dir.join(MARKS))? {
            state_file::remove(&self.dir.join(mark.file_name().unwrap_or_default()))?;
            state_file::remove(&mark)?;
        }
        Ok(())
    }

    pub(crate) async fn get(&self, resource: &str) -> Result<Arc<Plugin>, PluginError> {
        let plugins = self.plugins.lock().await;
        let unknown = || PluginError::unknown("device plugin", resource, plugins.keys());
        let plugin = plugins.get(resource).cloned().ok_or_else(unknown)?;
        drop(plugins);
        // Its first list follows the registration. The version of this copy is never marked seen.
        let _ = timeout(CONNECT_LIMIT, plugin.list.clone().changed()).await;
        Ok(plugin)
    }

    /// How many devices each resource has, healthy or not.
    pub(crate) async fn counts(&self) -> BTreeMap<String, usize> {
        let count = |plugin: &Plugin| plugin.list.borrow().devices.len();
        let plugins = self.plugins.lock().await;
        plugins
            .iter()
            .map(|(resource, plugin)| (resource.clone(), count(plugin)))
            .collect()
    }

    async fn admit(&self, request: &api::RegisterRequest) -> Result<(), Status> {
        check(request).map_err(Status::invalid_argument)?;
        let resource = &request.resource_name;
        let socket = self.dir.join(&request.endpoint);
        let channel = dial(&socket).await.map_err(|error| {
            let socket = excerpt(&socket.to_string_lossy());
            Status::unavailable(format!("cannot connect to {socket:?}: {error}"))
        })?;
        let mut client = DevicePluginClient::with_origin(channel, origin());
        let who = format!("the plugin of {resource}");
        let call = Call {
            who: &who,
            name: "GetDevicePluginOptions",
            limit: CONNECT_LIMIT,
        };
        let options = call.answer(client.get_device_plugin_options(Empty {}));
        let options = (options.await).map_err(|error| Status::unavailable(error.to_string()))?;

        let marks = self.dir.join(MARKS);
        let marked = fs::create_dir_all(&marks)
            .and_then(|()| fs::write(marks.join(&request.endpoint), resource));
        marked.map_err(|error| Status::internal(format!("cannot write in {marks:?}: {error}")))?;

        let (sender, list) = watch::channel(DeviceList {
            resource: resource.clone(),
            ..DeviceList::default()
        });
        tokio::spawn(follow(client.clone(), sender));
        let plugin = Arc::new(Plugin {
            who,
            client,
            options,
            list,
        });
        self.plugins.lock().await.insert(resource.clone(), plugin);
        Ok(())
    }
}

#[tonic::async_trait]
impl Registration for DevicePlugins {
    async fn register(
        &self,
        request: Request<api::RegisterRequest>,
    ) -> Result<Response<Empty>, Status> {
        let request = request.into_inner();
        let resource = excerpt(&request.resource_name);
        if let Err(status) = self.admit(&request).await {
            let reason = status.message();
            warn!(resource, reason, "refused a device plugin");
            return Err(Status::new(status.code(), format!("cri-shim: {reason}")));
        }
        info!(resource, "a device plugin registered");
        Ok(Response::new(Empty {}))
    }
}

fn check(request: &api::RegisterRequest) -> Result<(), String> {
    let api::RegisterRequest {
        version,
        endpoint,
        resource_name,
    } = request;
    if version != "v1beta1" {
        return Err(format!("the version {:?} is not v1beta1", excerpt(version)));
    }
    if !is_resource_name(resource_name) {
        return Err(format!(
            "{:?} is not a resource name such as example.com/gpu",
            excerpt(resource_name)
        ));
    }
    if Path::new(endpoint).file_name() != Some(endpoint.as_ref()) || endpoint == "kubelet.sock" {
        return Err(format!(
            "the endpoint {:?} is not the name of a socket beside kubelet.sock",
            excerpt(endpoint)
        ));
    }
    Ok(())
}

/// Some plugins register a moment before they listen. No wait repairs a path that is too long.
async fn dial(socket: &Path) -> io::Result<Channel> {
    let deadline = Instant::now() + CONNECT_LIMIT;
    loop {
        match Channel::connect(socket).await {
            Err(error)
                if error.kind() != io::ErrorKind::InvalidInput && Instant::now() < deadline =>
            {
                sleep(DIAL_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}

/// Keeps `list` current until the plugin hangs up or another takes its place.
async fn follow(mut client: DevicePluginClient<Channel>, list: watch::Sender<DeviceList>) {
    let lists = async {
        let mut lists = client.list_and_watch(Empty {}).await?.into_inner();
        while let Some(sent) = lists.message().await? {
            let devices = sent.devices.into_iter();
            let devices = devices.map(|device| (device.id, device.health == "Healthy"));
            list.send_modify(|list| list.devices = devices.collect());
        }
        Ok::<_, Status>(())
    };
    let ending = tokio::select! {
        ending = lists => ending,
        () = list.closed() => return,
    };
    list.send_modify(|list| list.is_disconnected = true);
    let reason = ending
        .as_ref()
        .map_or_else(Status::message, |()| "its list ended");
    warn!(
        resource = list.borrow().resource,
        reason, "a device plugin disconnected"
    );
}

impl Plugin {
    pub(crate) fn list(&self) -> DeviceList {
        self.list.borrow().clone()
    }

    pub(crate) fn needs_pre_start(&self) -> bool {
        self.options.pre_start_required
    }

    /// Those of the `free` devices that the plugin would give out; none if it has no opinion.
    pub(crate) async fn preferred(
        &self,
        free: Vec<String>,
        count: u16,
    ) -> Result<Vec<String>, PluginError> {
        if !self.options.get_preferred_allocation_available {
            return Ok(Vec::new());
        }
        let request = api::PreferredAllocationRequest {
            container_requests: vec![api::ContainerPreferredAllocationRequest {
                available_device_i_ds: free,
                allocation_size: count.into(),
            }],
        };
        let (mut client, call) = self.call("GetPreferredAllocation", ALLOCATE_LIMIT);
        let reply = call
            .answer(client.get_preferred_allocation(request))
            .await?;
        let first = reply.container_responses.into_iter().next();
        Ok(first.unwrap_or_default().device_i_ds)
    }

    pub(crate) async fn allocate(&self, devices_ids: Vec<String>) -> Result<Grant, PluginError> {
        let request = api::AllocateRequest {
            container_requests: vec![api::ContainerAllocateRequest { devices_ids }],
        };
        let (mut client, call) = self.call("Allocate", ALLOCATE_LIMIT);
        let reply = call.answer(client.allocate(request)).await?;
        let first = reply.container_responses.into_iter().next();
        first
            .map(grant)
            .ok_or_else(|| call.refused("its answer is empty"))
    }

    pub(crate) async fn pre_start(&self, devices_ids: Vec<String>) -> Result<(), PluginError> {
        let request = api::PreStartContainerRequest { devices_ids };
        let (mut client, call) = self.call("PreStartContainer", PRE_START_LIMIT);
        call.answer(client.pre_start_container(request)).await?;
        Ok(())
    }

    fn call(&self, name: &'static str, limit: Duration) -> (DevicePluginClient<Channel>, Call<'_>) {
        let who = &self.who;
        (self.client.clone(), Call { who, name, limit })
    }
}

fn grant(response: api::ContainerAllocateResponse) -> Grant {
    Grant {
        cdi_devices: response.cdi_devices.into_iter().map(|d| d.name).collect(),
        env: response.envs,
        annotations: response.annotations,
        mounts: (response.mounts.into_iter())
            .map(|m| (m.container_path, (m.host_path, m.read_only)))
            .collect(),
        devices: (response.devices.into_iter())
            .map(|d| (d.container_path, (d.host_path, d.permissions)))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registration_is_checked_before_anything_is_dialled() {
        let verdict = |version: &str, endpoint: &str, resource_name: &str| {
            check(&api::RegisterRequest {
                version: version.into(),
                endpoint: endpoint.into(),
                resource_name: resource_name.into(),
            })
        };
        assert_eq!(verdict("v1beta1", "a.sock", "a.io/gpu"), Ok(()));
        for (verdict, culprit) in [
            (verdict("v1alpha", "a.sock", "a.io/gpu"), "v1alpha"),
            (verdict("v1beta1", "a.sock", "gpu"), "\"gpu\""),
            (verdict("v1beta1", "../a.sock", "a.io/gpu"), "../a.sock"),
            (verdict("v1beta1", "", "a.io/gpu"), "endpoint"),
        ] {
            assert!(verdict.unwrap_err().contains(culprit), "{culprit}");
        }
    }
}
