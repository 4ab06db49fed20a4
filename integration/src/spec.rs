//! Pod and container configs, in the JSON that crictl reads.

use std::path::Path;

use serde_json::{Value, json};

/// `NamespaceMode` values.
const POD: u8 = 0;
const CONTAINER: u8 = 1;

/// A pod sandbox as a kubelet would ask for it, with a PID namespace for each container.
#[derive(Clone)]
pub struct Pod {
    config: Value,
    /// The handler to pass as `crictl runp --runtime`; empty means the default.
    pub handler: String,
}

impl Pod {
    pub fn new(name: &str) -> Self {
        let config = json!({
            "metadata": {"name": name, "namespace": "default"},
            "hostname": name,
            "linux": {"security_context": {"namespace_options": {"pid": CONTAINER}}},
        });
        Self {
            config,
            handler: String::new(),
        }
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.config["annotations"][key] = value.into();
        self
    }

    /// Leaves the host name as it is. A pod in the node's network must have none.
    pub fn name(mut self, name: &str) -> Self {
        self.config["metadata"]["name"] = name.into();
        self
    }

    /// What all of its containers may use together.
    pub fn whole_cpus(mut self, count: u32) -> Self {
        self.config["linux"]["resources"] =
            json!({"cpu_shares": count * 1024, "cpu_quota": count * 100_000});
        self
    }

    pub fn namespace(mut self, namespace: &str) -> Self {
        self.config["metadata"]["namespace"] = namespace.into();
        self
    }

    /// Sets a field of `LinuxSandboxSecurityContext`, such as `privileged`.
    pub fn security(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["linux"]["security_context"][field] = value.into();
        self
    }

    /// In place of the node's choice. The shim reads the QoS class from it.
    pub fn cgroup_parent(mut self, parent: &str) -> Self {
        self.config["linux"]["cgroup_parent"] = parent.into();
        self
    }

    /// That of its object on an API server.
    pub fn uid(mut self, uid: &str) -> Self {
        self.config["metadata"]["uid"] = uid.into();
        self
    }

    pub fn sysctl(mut self, name: &str, value: &str) -> Self {
        self.config["linux"]["sysctls"][name] = value.into();
        self
    }

    pub fn handler(mut self, handler: &str) -> Self {
        self.handler = handler.to_owned();
        self
    }

    /// Asks for a user namespace as a kubelet does for `hostUsers: false`.
    pub fn user_namespace(mut self, first_host_id: u32) -> Self {
        set_user_namespace(&mut self.config, first_host_id);
        self
    }

    /// The config, completed with what depends on the node.
    pub fn json(&self, uid: &str, cgroup_parent: &str, log_directory: &Path) -> Value {
        let mut config = self.config.clone();
        if config["metadata"]["uid"].is_null() {
            config["metadata"]["uid"] = uid.into();
        }
        if config["linux"]["cgroup_parent"].is_null() {
            config["linux"]["cgroup_parent"] = cgroup_parent.into();
        }
        config["log_directory"] = json!(log_directory.to_string_lossy());
        config
    }
}

/// A container that idles unless it is given a script.
#[derive(Clone)]
pub struct Container {
    config: Value,
}

impl Container {
    pub fn new(name: &str) -> Self {
        let config = json!({
            "metadata": {"name": name},
            "log_path": format!("{name}.log"),
            "linux": {"security_context": {"namespace_options": {"pid": CONTAINER}}},
        });
        Self { config }
    }

    /// In place of busybox.
    pub fn image(mut self, reference: &str) -> Self {
        self.config["image"] = json!({"image": reference});
        self
    }

    /// Runs `script` in a shell as the main process.
    pub fn script(mut self, script: &str) -> Self {
        self.config["command"] = json!(["/bin/sh", "-c", script]);
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.config["annotations"][key] = value.into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.config["labels"][key] = value.into();
        self
    }

    pub fn cdi_device(self, name: &str) -> Self {
        self.append("CDI_devices", json!({"name": name}))
    }

    pub fn mount(self, host: &Path, container: &str) -> Self {
        let mount = json!({"host_path": host.to_string_lossy(), "container_path": container});
        self.append("mounts", mount)
    }

    pub fn device(self, host: &Path, container: &str) -> Self {
        let device = json!({"host_path": host.to_string_lossy(), "container_path": container, "permissions": "mrw"});
        self.append("devices", device)
    }

    pub fn image_volume(self, image: &str, container: &str) -> Self {
        self.append(
            "mounts",
            json!({"image": {"image": image, "user_specified_image": image}, "container_path": container, "readonly": true}),
        )
    }

    /// Sets a field of the last mount, such as `readonly`.
    pub fn mount_option(mut self, field: &str, value: impl Into<Value>) -> Self {
        if let Some(mount) = self.config["mounts"]
            .as_array_mut()
            .and_then(|m| m.last_mut())
        {
            mount[field] = value.into();
        }
        self
    }

    /// Sets a field of `LinuxContainerSecurityContext`, such as `run_as_user`.
    pub fn security(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["linux"]["security_context"][field] = value.into();
        self
    }

    /// Sets a field of `LinuxContainerResources`, such as `memory_limit_in_bytes`.
    pub fn resource(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["linux"]["resources"][field] = value.into();
        self
    }

    /// Requests, and is limited to, `count` CPUs.
    pub fn whole_cpus(self, count: u32) -> Self {
        self.resource("cpu_shares", count * 1024)
            .resource("cpu_period", 100_000)
            .resource("cpu_quota", count * 100_000)
    }

    /// Its first act is to write the CPUs of the node's process `pid` to the file `/neighbour`.
    pub fn watching_cpus_of(self, pid: u64) -> Self {
        let look = format!("grep Cpus_allowed_list /node/{pid}/status | cut -f2 >/neighbour");
        self.mount(Path::new("/proc"), "/node")
            .script(&format!("{look}; {}", crate::image::IDLE))
    }

    /// Joins the user namespace of a [`Pod::user_namespace`].
    pub fn user_namespace(mut self, first_host_id: u32) -> Self {
        set_user_namespace(&mut self.config, first_host_id);
        self
    }

    /// The same with one volume at `/data`, id-mapped as a kubelet asks for it.
    pub fn user_namespace_with_volume(self, first_host_id: u32, volume: &Path) -> Self {
        self.user_namespace(first_host_id)
            .mount(volume, "/data")
            .mount_option("uidMappings", id_mappings(first_host_id))
            .mount_option("gidMappings", id_mappings(first_host_id))
    }

    /// The config, completed with what depends on the node.
    pub fn json(&self, image: &str) -> Value {
        let mut config = self.config.clone();
        if config["image"].is_null() {
            config["image"] = json!({"image": image});
        }
        config
    }

    fn append(mut self, list: &str, item: Value) -> Self {
        match &mut self.config[list] {
            Value::Array(items) => items.push(item),
            absent => *absent = json!([item]),
        }
        self
    }
}

fn id_mappings(first_host_id: u32) -> Value {
    json!([{"host_id": first_host_id, "container_id": 0, "length": 65536}])
}

fn set_user_namespace(config: &mut Value, first_host_id: u32) {
    let ids = id_mappings(first_host_id);
    config["linux"]["security_context"]["namespace_options"]["userns_options"] =
        json!({"mode": POD, "uids": ids, "gids": ids});
}
