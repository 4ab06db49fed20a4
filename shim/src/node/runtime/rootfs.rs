//! Where a runtime keeps the files of a container's image. It only asks, and changes nothing.

use std::fs;
use std::path::{Path, PathBuf};

use cri_shim_agent::runtime::Family;
use cri_shim_agent::userns::IdMapping;
use cri_shim_oci::image::{Layers, Snapshot};
use cri_shim_proto::containerd::snapshots::v1::MountsRequest;
use cri_shim_proto::containerd::snapshots::v1::snapshots_client::SnapshotsClient;
use cri_shim_proto::cri::image_service_client::ImageServiceClient;
use cri_shim_proto::cri::{ImageFsInfoRequest, ImageSpec};
use http::Uri;
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use super::downloads::in_cri_namespace;
use super::{Runtime, if_known, info_document};

/// How a container gets its image.
pub(crate) enum Rootfs {
    /// As they are, or id-mapped.
    Layers(Layers),
    /// containerd has put a chowned `copy` on top of the image's layers.
    Copy { copy: PathBuf, layers: Layers },
    /// containerd has made a chowned copy, and the image's own files are not to be found.
    OpaqueCopy { snapshotter: String },
    /// The runtime shifts the owners in a way that loses nothing, or does not say how.
    Other,
}

impl Rootfs {
    /// With the owners that the image gives its files.
    pub(crate) fn layers(&self) -> Option<&Layers> {
        match self {
            Self::Layers(layers) | Self::Copy { layers, .. } => Some(layers),
            Self::OpaqueCopy { .. } | Self::Other => None,
        }
    }
}

/// An entry of `images.json` in CRI-O's store.
#[derive(Deserialize)]
struct StoredImage {
    id: String,
    #[serde(default)]
    layer: String,
}

impl Runtime {
    /// `info` is the document of a container's verbose status, and `mapping` its user namespace's.
    pub(crate) async fn rootfs(
        &self,
        family: Family,
        info: &Value,
        mapping: Option<&IdMapping>,
    ) -> Result<Rootfs, Status> {
        if family == Family::CriO {
            let merged = info["runtimeSpec"]["root"]["path"].as_str().map(Path::new);
            let layers = merged.and_then(|merged| layers_below(merged.parent()?));
            // Its own copies keep everything, and an image with an id above the range gets none.
            let layers = layers
                .map(Layers::new)
                .filter(|all| !mapping.is_some_and(|mapping| all.is_shifted(mapping)));
            return Ok(layers.map_or(Rootfs::Other, Rootfs::Layers));
        }
        let text = |key: &str| info[key].as_str().filter(|text| !text.is_empty());
        let Some((snapshotter, key)) = text("snapshotter").zip(text("snapshotKey")) else {
            return Ok(Rootfs::Other);
        };
        let origin = Uri::from_static("http://localhost");
        let mut client = SnapshotsClient::with_origin(self.upstream.clone(), origin);
        let request = in_cri_namespace(MountsRequest {
            snapshotter: snapshotter.into(),
            key: key.into(),
        });
        let mounts = if_known(client.mounts(request).await)?
            .unwrap_or_default()
            .mounts;
        let Some(mount) = mounts.last() else {
            return Ok(Rootfs::Other);
        };
        let options = || mount.options.iter().map(String::as_str);
        // The first is containerd's own option, and the second that of fuse-overlayfs.
        let is_mapped = options().any(|o| o.starts_with("uidmap=") || o.starts_with("uidmapping="));
        let snapshot = Snapshot::from_options(options());
        let Some(mapping) = mapping.filter(|_| !is_mapped) else {
            let layers = snapshot.and_then(Snapshot::layers);
            return Ok(layers.map_or(Rootfs::Other, Rootfs::Layers));
        };
        Ok(match snapshot.and_then(|found| found.split_copy(mapping)) {
            Some((copy, layers)) => Rootfs::Copy { copy, layers },
            None => Rootfs::OpaqueCopy {
                snapshotter: snapshotter.into(),
            },
        })
    }

    /// An image's settings, such as `User`, and its files. `None` if either is not to be had.
    pub(crate) async fn cri_o_image(&self, image: Option<ImageSpec>) -> Option<(Value, Layers)> {
        let status = self.image_status(image, true).await.ok()?;
        let settings = info_document(&status.info, "info")["imageSpec"]["config"].clone();
        let id = status.image?.id;

        let origin = Uri::from_static("http://localhost");
        let mut client = ImageServiceClient::with_origin(self.upstream.clone(), origin);
        let usage = client.image_fs_info(ImageFsInfoRequest {}).await.ok()?;
        let filesystem = usage.into_inner().image_filesystems.into_iter().next()?;
        let images_dir = PathBuf::from(filesystem.fs_id?.mountpoint);

        let list = fs::read(images_dir.join("images.json")).ok()?;
        let images: Vec<StoredImage> = serde_json::from_slice(&list).ok()?;
        let stored = images.into_iter().find(|stored| stored.id == id)?;
        let top = images_dir.with_file_name("overlay").join(stored.layer);
        let mut layers = vec![top.join("diff")];
        layers.extend(layers_below(&top).unwrap_or_default());
        Some((settings, Layers::new(layers)))
    }
}

/// CRI-O's overlay driver lists them in the file `lower` of each layer but an image's first.
fn layers_below(layer: &Path) -> Option<Vec<PathBuf>> {
    let links = fs::read_to_string(layer.join("lower")).ok()?;
    let store = layer.parent()?;
    let resolve = |link| store.join(link).canonicalize().ok();
    links.trim().split(':').map(resolve).collect()
}
