//! Turns a privileged request into an ordinary one with every capability and no profile.

use cri_shim_agent::userns::privileged::is_cgroup_mount;
use cri_shim_proto::Editor;
use cri_shim_proto::cri::security_profile::ProfileType;
use cri_shim_proto::cri::{
    Capability, ContainerConfig, LinuxContainerConfig, LinuxContainerSecurityContext as Context,
    LinuxPodSandboxConfig, LinuxSandboxSecurityContext, PodSandboxConfig, SecurityProfile,
};

use super::Edited;

pub(super) fn sandbox(config: &mut Editor<PodSandboxConfig>) -> Edited {
    config.nested(PodSandboxConfig::LINUX, |linux| {
        linux.nested(LinuxPodSandboxConfig::SECURITY_CONTEXT, |context| {
            context.clear(LinuxSandboxSecurityContext::PRIVILEGED);
            Ok(())
        })
    })
}

pub(super) fn container(config: &mut Editor<ContainerConfig>) -> Edited {
    config.remove_items(ContainerConfig::MOUNTS, is_cgroup_mount)?;
    let all = Capability {
        add_capabilities: vec!["ALL".into()],
        drop_capabilities: Vec::new(),
    };
    let unconfined = SecurityProfile {
        profile_type: ProfileType::Unconfined.into(),
    };
    config.nested(ContainerConfig::LINUX, |linux| {
        linux.nested(LinuxContainerConfig::SECURITY_CONTEXT, |context| {
            context.clear(Context::PRIVILEGED);
            context.set(Context::CAPABILITIES, &all);
            context.set(Context::SECCOMP, &unconfined);
            context.clear(Context::SECCOMP_PROFILE_PATH);
            context.set(Context::APPARMOR, &unconfined);
            context.clear(Context::APPARMOR_PROFILE);
            context.clear(Context::MASKED_PATHS);
            context.clear(Context::READONLY_PATHS);
            Ok(())
        })
    })
}
