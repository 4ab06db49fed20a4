//! Whether a container's image works in its user namespace.
//!
//! The request does not tell: only the runtime resolves a named `USER`, and knows the image's files.
//! So this is checked between the create and the start.

use std::io;
use std::path::Path;

use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::refusal::{Kind, Refusal};
use cri_shim_agent::runtime::Family;
use cri_shim_agent::text::excerpt;
use cri_shim_agent::userns::high_ids::{Account, IdCheck};
use cri_shim_agent::userns::image_ids::Process;
use cri_shim_agent::userns::{IdMapping, start_failure};
use cri_shim_oci::image::{Layers, lost_privileges};
use cri_shim_proto::cri::ContainerConfig;
use serde_json::Value;
use tracing::warn;

use crate::edits::audit;
use crate::error::CallError;
use crate::node::runtime::{Rootfs, Runtime};

pub(crate) struct ImageCheck<'a> {
    runtime: &'a Runtime,
    pod: &'a Pod,
    container: &'a ContainerConfig,
    mapping: &'a IdMapping,
}

impl<'a> ImageCheck<'a> {
    /// Returns `None` for a pod that gets what the runtime gives it.
    pub(crate) fn new(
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
    pub(crate) async fn audit(runtime: &Runtime, pod: &Pod, container: &ContainerConfig, id: &str) {
        let Some(pod) = pod.if_isolation_were_enforced() else {
            return;
        };
        let Some(range) = pod.sandbox.range else {
            return;
        };
        let Ok(Some((_, info))) = runtime.inspect(id).await else {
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
        let mut process = process_of_spec(&info["runtimeSpec"], id);
        forget_requested_ids(&mut process, container);
        if let Err(refusal) = check.check_ids(&process, rootfs.layers())
            && refusal.is(Kind::InvalidArgument)
        {
            audit::report_refusal(&pod, container.name(), &check.about(refusal));
        }
    }

    /// Returns what the container loses. One that is refused is removed.
    pub(crate) async fn of_created(&self, id: &str) -> Result<Vec<String>, CallError> {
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
    pub(crate) async fn of_failed(&self, error: &str) -> Result<(), CallError> {
        if self.pod.runtime.family != Family::CriO || !start_failure::may_lack_an_id(error) {
            return Ok(());
        }
        let image = self.container.image.clone();
        let Some((settings, layers)) = self.runtime.cri_o_image(image).await else {
            return Ok(());
        };
        let process = process_of_image(self.container, &settings, &layers);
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
        let process = process_of_spec(&info["runtimeSpec"], id);
        let family = self.pod.runtime.family;
        let rootfs = self
            .runtime
            .rootfs(family, &info, Some(self.mapping))
            .await?;
        let mut losses = self.check_ids(&process, rootfs.layers())?;
        match &rootfs {
            Rootfs::Copy { copy, layers } if !self.pod.has_wrapper => {
                if let Some(file) = lost_privileges(copy, layers).map_err(unreadable)?.first() {
                    let runtime = &self.pod.runtime.name;
                    let path = file.path.to_string_lossy();
                    let reason = format!(
                        "for a user namespace {runtime} copies its image, and the copy lacks the \
                         setuid bit, setgid bit or capabilities of /{}",
                        excerpt(&path)
                    );
                    let way_out =
                        "install cri-shim-oci, which restores them, and re-create the pod";
                    return Err(Refusal::failed_precondition(reason).way_out(way_out).into());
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
        let mounts = self.container.mounts.iter();
        let mount_points = Vec::from_iter(mounts.map(|mount| mount.container_path.as_str()));
        let mut owners = Vec::new();
        for directory in process.directories(&mount_points) {
            let path = Path::new(directory.path);
            if let Some(image) = image
                && let Some(owner) = image.ownership(path).map_err(unreadable)?
            {
                owners.push((directory, owner));
            }
        }
        let check = IdCheck::new(self.mapping, self.pod.allocator());
        Ok(process.check_ids(check, &owners)?)
    }
}

fn unreadable(error: io::Error) -> CallError {
    Refusal::internal(format!("cannot read its image's files: {error}")).into()
}

fn process_of_spec(spec: &Value, container_id: &str) -> Process {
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
    Process {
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

/// Audit mode has checked the request's own ids already.
fn forget_requested_ids(process: &mut Process, container: &ContainerConfig) {
    let linux = container.linux.as_ref();
    if let Some(context) = linux.and_then(|linux| linux.security_context.as_ref()) {
        let mut gids = context.supplemental_groups.clone();
        gids.extend(context.run_as_group.map(|gid| gid.value));
        process.forget_requested_ids(context.run_as_user.is_some(), &gids);
    }
}

/// The process that CRI-O would make of the request and the image's `settings`.
fn process_of_image(container: &ContainerConfig, settings: &Value, image: &Layers) -> Process {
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
    Process {
        account,
        working_directory: or_images(&container.working_dir, "WorkingDir"),
        // Only a directory that cannot be entered explains a failed create.
        has_read_only_root: true,
        volumes: Vec::new(),
    }
}
