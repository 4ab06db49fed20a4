//! Short cuts to deeply nested optional fields.

use crate::cri::{
    Capability, ContainerConfig, LinuxContainerResources, NamespaceMode, NamespaceOption,
    PodSandboxConfig, PodSandboxStatus, UserNamespace,
};

impl PodSandboxConfig {
    /// `namespace/name`.
    pub fn pod_name(&self) -> String {
        let name = self.metadata.as_ref().map_or("", |metadata| &metadata.name);
        format!("{}/{name}", self.namespace())
    }

    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        let context = self.linux.as_ref()?.security_context.as_ref()?;
        context.namespace_options.as_ref()
    }

    pub fn is_privileged(&self) -> bool {
        let context = self
            .linux
            .as_ref()
            .and_then(|l| l.security_context.as_ref());
        context.is_some_and(|context| context.privileged)
    }

    pub fn namespace(&self) -> &str {
        self.metadata
            .as_ref()
            .map_or("", |metadata| &metadata.namespace)
    }

    pub fn uid(&self) -> &str {
        self.metadata.as_ref().map_or("", |metadata| &metadata.uid)
    }

    /// What all of the pod's containers may use together.
    pub fn resources(&self) -> Option<&LinuxContainerResources> {
        self.linux.as_ref()?.resources.as_ref()
    }

    pub fn sysctl(&self, name: &str) -> Option<&str> {
        self.linux.as_ref()?.sysctls.get(name).map(String::as_str)
    }

    pub fn cgroup_parent(&self) -> &str {
        self.linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
    }
}

impl PodSandboxStatus {
    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        self.linux.as_ref()?.namespaces.as_ref()?.options.as_ref()
    }
}

impl ContainerConfig {
    pub fn name(&self) -> &str {
        self.metadata.as_ref().map_or("", |metadata| &metadata.name)
    }

    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        let context = self.linux.as_ref()?.security_context.as_ref()?;
        context.namespace_options.as_ref()
    }

    pub fn is_privileged(&self) -> bool {
        let context = self
            .linux
            .as_ref()
            .and_then(|l| l.security_context.as_ref());
        context.is_some_and(|context| context.privileged)
    }

    pub fn capabilities(&self) -> Option<&Capability> {
        self.linux
            .as_ref()?
            .security_context
            .as_ref()?
            .capabilities
            .as_ref()
    }

    pub fn resources(&self) -> Option<&LinuxContainerResources> {
        self.linux.as_ref()?.resources.as_ref()
    }
}

impl LinuxContainerResources {
    /// In microseconds; the kernel's default if none is sent.
    pub fn cpu_period(&self) -> i64 {
        Some(self.cpu_period)
            .filter(|&period| period > 0)
            .unwrap_or(100_000)
    }

    pub fn memory_limit(&self) -> Option<u64> {
        let limit = u64::try_from(self.memory_limit_in_bytes).ok();
        limit.filter(|&limit| limit > 0)
    }
}

impl NamespaceOption {
    /// The user namespace asked for. Runtimes read an absent one as the node's.
    pub fn user_namespace(&self) -> Option<&UserNamespace> {
        let options = self.userns_options.as_ref();
        options.filter(|options| options.mode() == NamespaceMode::Pod)
    }

    /// The namespaces that are the node's.
    pub fn shared_with_node(&self) -> impl Iterator<Item = &'static str> {
        [
            (self.network(), "network"),
            (self.pid(), "PID"),
            (self.ipc(), "IPC"),
        ]
        .into_iter()
        .filter_map(|(mode, name)| (mode == NamespaceMode::Node).then_some(name))
    }
}
