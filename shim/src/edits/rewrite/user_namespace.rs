//! Writes a user namespace into a request.

use cri_shim_agent::plan;
use cri_shim_agent::userns::{self, IdSpan};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{
    ContainerConfig, IdMapping, LinuxContainerConfig, LinuxContainerSecurityContext,
    LinuxPodSandboxConfig, LinuxSandboxSecurityContext, Mount, NamespaceMode, NamespaceOption,
    PodSandboxConfig, UserNamespace,
};

use super::{Edited, bind_mount};

pub(super) fn sandbox(
    config: &mut Editor<PodSandboxConfig>,
    mapping: &userns::IdMapping,
) -> Edited {
    config.nested(PodSandboxConfig::LINUX, |linux| {
        linux.nested(LinuxPodSandboxConfig::SECURITY_CONTEXT, |context| {
            context.nested(LinuxSandboxSecurityContext::NAMESPACE_OPTIONS, |options| {
                set_user_namespace(options, mapping)
            })
        })
    })
}

pub(super) fn container(
    config: &mut Editor<ContainerConfig>,
    sent: &ContainerConfig,
    planned: &plan::UserNamespace,
) -> Edited {
    if planned.assigned {
        config.nested(ContainerConfig::LINUX, |linux| {
            linux.nested(LinuxContainerConfig::SECURITY_CONTEXT, |context| {
                context.nested(
                    LinuxContainerSecurityContext::NAMESPACE_OPTIONS,
                    |options| set_user_namespace(options, &planned.mapping),
                )
            })
        })?;
    } else if !planned.changes_request() {
        return Ok(());
    }
    if planned.adjustments.tun == Some(plan::Tun::Mounted) {
        config.extend(
            ContainerConfig::MOUNTS,
            [bind_mount(plan::TUN, plan::TUN, false)],
        );
    }
    config.each(ContainerConfig::MOUNTS, |index, mount| {
        let Some(sent) = sent.mounts.get(index) else {
            return Ok(());
        };
        if let Some(real) = planned.real_paths.get(&sent.host_path) {
            mount.set_text(Mount::HOST_PATH, real);
        }
        if (planned.host_mounts.recursive_read_only).contains(&sent.container_path) {
            mount.set_flag(Mount::RECURSIVE_READ_ONLY);
        }
        mount.clear(Mount::UID_MAPPINGS);
        mount.clear(Mount::GID_MAPPINGS);
        let mapped = planned
            .mounts
            .iter()
            .find(|m| m.path == sent.container_path);
        let by_runtime = mapped
            .filter(|_| !planned.mounts_by_wrapper)
            .map(|mapped| &mapped.mapping);
        let is_image = planned
            .adjustments
            .image_volumes
            .contains(&sent.container_path);
        if let Some(mapping) = by_runtime.or(is_image.then_some(&planned.mapping)) {
            mount.extend(Mount::UID_MAPPINGS, id_mappings(&mapping.uids));
            mount.extend(Mount::GID_MAPPINGS, id_mappings(&mapping.gids));
        }
        Ok(())
    })
}

fn set_user_namespace(
    options: &mut Editor<NamespaceOption>,
    mapping: &userns::IdMapping,
) -> Edited {
    options.nested(NamespaceOption::USERNS_OPTIONS, |userns| {
        const {
            assert!(
                NamespaceMode::Pod as i32 == 0,
                "an absent mode must mean POD"
            )
        };
        userns.clear(UserNamespace::MODE);
        userns.clear(UserNamespace::UIDS);
        userns.clear(UserNamespace::GIDS);
        userns.extend(UserNamespace::UIDS, id_mappings(&mapping.uids));
        userns.extend(UserNamespace::GIDS, id_mappings(&mapping.gids));
        Ok(())
    })
}

pub(super) fn id_mappings(spans: &[IdSpan]) -> impl Iterator<Item = IdMapping> {
    spans.iter().map(|span| IdMapping {
        host_id: span.host,
        container_id: span.container,
        length: span.count,
    })
}
