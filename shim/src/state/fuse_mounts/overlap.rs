//! Keeps a pod's paths that show the same files on one layer.
//!
//! Which directory a layer serves for a hostPath depends on the mounts around it, and those come
//! and go. Two layers would share no socket, FIFO or mapped page.

use std::path::{Path, PathBuf};

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::layers::below::{MountBelow, is_replaced, pod_dir};

use super::{FuseMounts, Listed, Part, Spec, Wanted};
use crate::error::CallError;

/// A path of the node that a container has through a layer.
struct InUse {
    spec: Spec,
    path: PathBuf,
}

fn mounts(spec: &Spec) -> &[MountBelow] {
    spec.mounts.as_deref().unwrap_or_default()
}

fn joined(source: &Path, within: &Path) -> PathBuf {
    source.iter().chain(within).collect()
}

/// Whether the two are on one mount, and one holds the other.
fn are_nested(one: &Spec, other: &Spec) -> bool {
    let are_host_paths = pod_dir(&one.source).is_none() && pod_dir(&other.source).is_none();
    let is_related = if one.source == other.source {
        one.file == other.file
    } else {
        are_host_paths
            && (one.source.starts_with(&other.source) || other.source.starts_with(&one.source))
    };
    is_related && one.mapping == other.mapping && mounts(one).first() == mounts(other).first()
}

impl Wanted {
    fn path(&self) -> PathBuf {
        let within = self.part.as_ref().map(|part| part.within.as_path());
        joined(&self.spec.source, within.unwrap_or(Path::new("")))
    }

    /// Whether that layer shows at this path what a layer of its own would.
    fn fits(&self, layer: &Spec) -> bool {
        let path = self.path();
        are_nested(&self.spec, layer)
            && path.starts_with(&layer.source)
            && !is_replaced(mounts(layer), mounts(&self.spec), &path)
    }

    /// The layer must fit.
    fn move_to(&mut self, layer: &Spec) {
        let relative = |path: PathBuf| Some(path.strip_prefix(&layer.source).ok()?.to_owned());
        let within = relative(self.path()).unwrap_or_default();
        let source = &self.spec.source;
        let original = (self.part.take()).map_or_else(|| source.clone(), |part| part.original);
        let nested = self.nested.iter().map(|nested| joined(source, nested));
        self.nested = nested.filter_map(relative).collect();
        self.part = (original != layer.source).then_some(Part { original, within });
        self.spec = layer.clone();
    }
}

/// Moves each to a layer that is in use, or else to the widest that the container gets anyway.
fn share(wanted: &mut [Wanted], in_use: &[InUse]) -> Result<(), Refusal> {
    let own = Vec::from_iter(wanted.iter().map(|one| one.spec.clone()));
    for one in wanted {
        let used = in_use.iter().map(|used| (&used.spec, false));
        let layers = used.chain(own.iter().map(|spec| (spec, true)));
        let fitting = layers.filter(|(layer, _)| one.fits(layer));
        let best = fitting.min_by_key(|&(layer, is_new)| {
            (is_new, layer.source.iter().count(), *layer != one.spec)
        });
        if let Some((layer, _)) = best.filter(|(layer, _)| **layer != one.spec) {
            one.move_to(layer);
        }
        let path = one.path();
        let is_left_out = |used: &&InUse| {
            are_nested(&one.spec, &used.spec)
                && used.path.starts_with(&path)
                && !path.starts_with(&used.spec.source)
        };
        if let Some(used) = in_use.iter().find(is_left_out) {
            return Err(Refusal::failed_precondition(format!(
                "its volume {} holds {}, which another container of its pod has through a FUSE \
                 layer that cannot serve both",
                one.name,
                used.path.display()
            ))
            .way_out("mount the wider path in that container too, and re-create the pod"));
        }
    }
    Ok(())
}

impl FuseMounts {
    /// A layer that no container uses has nothing to share, and may be ended at any moment.
    pub(super) async fn share_overlapping(
        &self,
        sandbox_id: &str,
        own: &[Listed],
        wanted: &mut [Wanted],
    ) -> Result<(), CallError> {
        let related = own.iter().filter_map(|Listed { fuse_mount, spec }| {
            let spec = spec.as_deref()?;
            let is_related = wanted.iter().any(|one| are_nested(&one.spec, spec));
            is_related.then_some((fuse_mount, spec))
        });
        let mut related = Vec::from_iter(related);
        // As a rule a pod has only the layer that is wanted, and the runtime need not be asked.
        let is_rival = |spec: &Spec| {
            (wanted.iter()).any(|one| one.spec != *spec && are_nested(&one.spec, spec))
        };
        let mut in_use = Vec::new();
        if related.iter().any(|(_, spec)| is_rival(spec)) {
            related.retain(|(layer, _)| !layer.is_ending() && layer.is_serving().unwrap_or(true));
            let containers = self.containers(Some(sandbox_id)).await?;
            for mount in containers.iter().flat_map(|status| &status.mounts) {
                let mut layers = related.iter();
                if let Some(&(_, spec)) = layers.find(|(one, _)| one.serves(&mount.host_path)) {
                    let within = Part::at(Path::new(&mount.host_path)).map(|part| part.within);
                    in_use.push(InUse {
                        spec: spec.clone(),
                        path: joined(&spec.source, &within.unwrap_or_default()),
                    });
                }
            }
        }
        Ok(share(wanted, &in_use)?)
    }
}
