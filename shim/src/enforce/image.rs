//! Whether a container's image works in its user namespace.
//!
//! The request does not tell: only the runtime resolves a named `USER`, and knows the image's files.
//! So this is checked between the create and the start.

use std::io;
use std::path::Path;

use cri_shim_agent::refusal::{Kind, Refusal};
use cri_shim_agent::text::excerpt;
use cri_shim_agent::userns::high_ids::{Account, IdCheck, Use};
use cri_shim_agent::userns::{IdMapping, start_failure};
use cri_shim_oci::Plan;
use cri_shim_oci::image::{Layers, lost_privileges};
use cri_shim_proto::cri::ContainerConfig;
use serde_json::Value;
use tracing::warn;

use crate::edits::{Pod, report_audited_refusal};
use crate::error::CallError;
use crate::node::runtime::{Family, Rootfs, Runtime};

pub struct ImageCheck<'a> {
    runtime: &'a Runtime,
    pod: &'a Pod,
    container: &'a ContainerConfig,
    mapping: &'a IdMapping,
}

/// What a container's first process runs as, and where.
struct Process {
    account: Account,
    working_directory: String,
    has_read_only_root: bool,
    /// The image's `VOLUME`s, which get the owners of its directories.
    volumes: Vec<String>,
}

impl<'a> ImageCheck<'a> {
    /// `None` for a pod that gets what the runtime gives it.
    pub fn new(
        runtime: &'a Runtime,
        pod: &'a Pod,
        container: &'a ContainerConfig,
        plan: &'a Plan,
    ) -> Option<Self> {
        let mapping = &plan.user_namespace.as_ref()?.mapping;
        pod.is_isolated_by_shim().then_some(Self {
            runtime,
            pod,
            container,
            mapping,
        })
    }

    /// In audit mode, reports a created container that isolation would refuse for its image's ids.
    pub async fn audit(runtime: &Runtime, pod: &Pod, container: &ContainerConfig, id: &str) {
        let Some(pod) = pod.if_isolation_were_enforced() else {
            return;
        };
        let (Some(range), Ok(Some((_, info)))) = (pod.sandbox.range, runtime.inspect(id).await)
        else {
            return;
        };
        let check = ImageCheck {
            runtime,
            pod: &pod,
            container,
            mapping: &range.mapping(),
        };
        let rootfs = runtime.rootfs(pod.runtime.family, &info, None).await;
        let rootfs = rootfs.unwrap_or(Rootfs::Other);
        let mut process = Process::of_spec(&info["runtimeSpec"], id);
        process.forget_ids_named_in(container);
        if let Err(refusal) = check.check_ids(&process, rootfs.layers())
            && refusal.is(Kind::InvalidArgument)
        {
            report_audited_refusal(&pod, container.name(), &check.about(refusal));
        }
    }

    /// Returns what the container loses. One that is refused is removed.
    pub async fn of_created(&self, id: &str) -> Result<Vec<String>, CallError> {
        let checked = self.inspect(id).await;
        if checked.is_err()
            && let Err(status) = self.runtime.remove(id).await
        {
            warn!(id, reason = status.message(), "cannot remove a container");
        }
        checked.map_err(|refusal| self.about(refusal))
    }

    /// CRI-O runs the OCI runtime within the create, and keeps nothing of a container that fails
    /// there. So the image is read instead, to see whether an id is to blame.
    pub async fn of_failed(&self, error: &str) -> Result<(), CallError> {
        if self.pod.runtime.family != Family::CriO || !start_failure::may_lack_an_id(error) {
            return Ok(());
        }
        let image = self.container.image.clone();
        let Some((settings, layers)) = self.runtime.cri_o_image(image).await else {
            return Ok(());
        };
        let process = Process::of_image(self.container, &settings, &layers);
        match self.check_ids(&process, Some(&layers)) {
            Err(refusal) if refusal.is(Kind::InvalidArgument) => Err(self.about(refusal)),
            _ => Ok(()),
        }
    }

    fn about(&self, refusal: CallError) -> CallError {
        refusal.about(format_args!("container {}", self.container.name()))
    }

    async fn inspect(&self, id: &str) -> Result<Vec<String>, CallError> {
        let Some((_, info)) = self.runtime.inspect(id).await? else {
            return Ok(Vec::new());
        };
        let process = Process::of_spec(&info["runtimeSpec"], id);
        let family = self.pod.runtime.family;
        let rootfs = self
            .runtime
            .rootfs(family, &info, Some(self.mapping))
            .await?;
        let mut losses = self.check_ids(&process, rootfs.layers())?;
        match &rootfs {
            Rootfs::Copy { copy, layers } if !self.pod.has_wrapper => {
                if let Some(file) = lost_privileges(copy, layers).map_err(unreadable)?.first() {
                    return Err(Refusal::failed_precondition(format!("for a user namespace {} copies its image, and the copy lacks the setuid bit, \
                 setgid bit or capabilities of /{}", self.pod.runtime.name, excerpt(&file.path.to_string_lossy()))).way_out("install cri-shim-oci, which restores them, and re-create the pod").into());
                }
            }
            Rootfs::OpaqueCopy { snapshotter } => losses.push(format!(
                "any file capabilities of its image, and on containerd 1.7 any setuid programs, \
                 because the snapshotter {snapshotter} cannot id-map it"
            )),
            _ => {}
        }
        Ok(losses)
    }

    fn check_ids(
        &self,
        process: &Process,
        image: Option<&Layers>,
    ) -> Result<Vec<String>, CallError> {
        let mut check = IdCheck::new(self.mapping, self.pod.allocator());
        let account = &process.account;
        if let Some(id) = account.uid {
            check.user("image's user", id.into());
        }
        for &id in account.gid.iter().chain(&account.more_gids) {
            check.group("image's group", id.into());
        }
        let root_use = if process.has_read_only_root {
            Use::ReadOnly
        } else {
            Use::Writable
        };
        let volumes = process.volumes.iter();
        let directories = volumes
            .map(|path| ("image's VOLUME", path, Use::Writable))
            .chain([("working directory", &process.working_directory, root_use)]);
        for (what, path, used) in directories {
            let mut mounts = self.container.mounts.iter();
            let is_covered = mounts.any(|mount| Path::new(path).starts_with(&mount.container_path));
            if let Some(image) = image.filter(|_| !is_covered)
                && let Some(owner) = image.ownership(Path::new(path)).map_err(unreadable)?
            {
                check.directory(&format!("{what} {path}"), owner, used);
            }
        }
        Ok(check.finish()?)
    }
}

fn unreadable(error: io::Error) -> CallError {
    Refusal::internal(format!("cannot read its image's files: {error}")).into()
}

impl Process {
    fn of_spec(spec: &Value, container_id: &str) -> Self {
        let id = |value: &Value| value.as_u64().and_then(|id| id.try_into().ok());
        let user = &spec["process"]["user"];
        let more_gids = user["additionalGids"].as_array().into_iter().flatten();
        // containerd keeps an image's volumes there. CRI-O leaves them in the root filesystem.
        let volumes_dir = format!("/containers/{container_id}/volumes/");
        let mounts = spec["mounts"].as_array().into_iter().flatten();
        let volumes = mounts
            .filter(|mount| {
                mount["source"]
                    .as_str()
                    .is_some_and(|s| s.contains(&volumes_dir))
            })
            .filter_map(|mount| Some(mount["destination"].as_str()?.to_owned()));
        Self {
            account: Account {
                uid: id(&user["uid"]),
                gid: id(&user["gid"]),
                more_gids: more_gids.filter_map(id).collect(),
            },
            working_directory: spec["process"]["cwd"].as_str().unwrap_or("/").into(),
            has_read_only_root: spec["root"]["readonly"] == true,
            volumes: volumes.collect(),
        }
    }

    /// Audit mode has judged those already.
    fn forget_ids_named_in(&mut self, container: &ContainerConfig) {
        let linux = container.linux.as_ref();
        let Some(context) = linux.and_then(|linux| linux.security_context.as_ref()) else {
            return;
        };
        let mut named = context.supplemental_groups.clone();
        named.extend(context.run_as_group.map(|gid| gid.value));
        let is_images = |gid: &u32| !named.contains(&i64::from(*gid));
        let account = &mut self.account;
        account.uid = account.uid.filter(|_| context.run_as_user.is_none());
        account.gid = account.gid.filter(is_images);
        account.more_gids.retain(is_images);
    }

    /// As CRI-O would make it of the request and the image's `settings`.
    fn of_image(container: &ContainerConfig, settings: &Value, image: &Layers) -> Self {
        let linux = container.linux.as_ref();
        let context = linux.and_then(|linux| linux.security_context.clone());
        let context = context.unwrap_or_default();
        let or_images = |sent: &str, key: &str| match sent {
            "" => settings[key].as_str().unwrap_or_default().to_owned(),
            sent => sent.to_owned(),
        };
        let user = match context.run_as_user {
            Some(uid) => uid.value.to_string(),
            None => or_images(&context.run_as_username, "User"),
        };
        let read = |path: &str| image.read(Path::new(path)).unwrap_or_default();
        let mut account = Account::of(&user, &read("/etc/passwd"), &read("/etc/group"));
        if let Some(gid) = context.run_as_group {
            account.gid = gid.value.try_into().ok();
        }
        Self {
            account,
            working_directory: or_images(&container.working_dir, "WorkingDir"),
            // Only a directory that cannot be entered explains a failed create.
            has_read_only_root: true,
            volumes: Vec::new(),
        }
    }
}
