//! A pod under the policy is root on its own volumes and on nothing else, and what it may only read
//! stays read-only.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Route, Volume, Volumes};
use crate::Refusal;
use crate::facts::{Decided, Facts};
use crate::plan::UserNamespace;
use crate::userns::host_paths::{Access, HostMount, HostPaths, Origin, Source, Tenant};

impl Volumes<'_> {
    /// Takes the node's own files out of the id-mapped volumes, and refuses those that the pod may
    /// not have.
    pub(super) fn unmap_node_paths(&mut self, plan: &mut UserNamespace) -> Decided<()> {
        let mut real_globs = None;
        for index in 0..self.all.len() {
            let volume = &self.all[index];
            let sent = &volume.mount.host_path;
            let source = volume.found.source.as_ref().map_err(|reason| {
                Refusal::failed_precondition(format!(
                    "cannot tell where its volume {} ({sent}) leads: {reason}",
                    volume.path()
                ))
            })?;
            // The runtime gets the path that was judged, so a link cannot be turned meanwhile.
            if source.real != Path::new(sent) {
                let real = source.real.display().to_string();
                plan.real_paths.insert(sent.clone(), real);
            }
            if self.access(volume, source, &mut real_globs)? == Access::Unmapped {
                self.keep_read_only(volume, plan)?;
                self.all[index].route = Route::Unmapped;
            }
        }
        // All of the pod's containers need the lock, since one with SYS_ADMIN can enter the others.
        plan.host_mounts.locks_read_only = self.pod.has_wrapper;
        Ok(())
    }

    /// It asks for the costlier facts only where the cheaper ones do not make the volume the pod's.
    fn access(
        &self,
        volume: &Volume<'_>,
        source: &Source,
        real_globs: &mut Option<HostPaths>,
    ) -> Decided<Access> {
        let pod = self.pod;
        let tenant = Tenant {
            namespace: pod.config.namespace(),
            pod_uid: pod.config.uid(),
        };
        let mut asked = HostMount {
            container_path: volume.path(),
            host_path: Path::new(&volume.mount.host_path),
            is_read_only: volume.mount.readonly,
            propagates: volume.propagates(),
            origin: match pod.manifest_of(self.container) {
                Some(manifest) if manifest.has_claim_at(volume.path()) => Origin::Claim,
                Some(_) => Origin::Manifest,
                None => Origin::Unknown,
            },
            kernel_filesystem: volume.kernel_filesystem(),
        };
        let globs = &pod.policy.userns.host_paths;
        if asked.access(source, tenant, globs) == Ok(Access::IdMapped) {
            return Ok(Access::IdMapped);
        }
        let real_globs = match real_globs {
            Some(known) => known,
            None => real_globs.insert(follow_links(globs, self.facts)?),
        };
        let is_refused = asked.access(source, tenant, real_globs).is_err();
        if is_refused && asked.origin == Origin::Unknown && self.had_earlier(source)? {
            asked.origin = Origin::EarlierContainer;
        }
        Ok(asked.access(source, tenant, real_globs)?)
    }

    /// Whether an earlier container of the sandbox had this path. A running pod then keeps its
    /// volume through an upgrade, and while the API server is away.
    fn had_earlier(&self, source: &Source) -> Decided<bool> {
        let sandbox = &self.pod.sandbox;
        // A subPath's bind mount can be made anew from another volume, so its path proves nothing.
        if !sandbox.exists() || source.bound_from.is_some() {
            return Ok(false);
        }
        let earlier = self.facts.earlier_mounts(&sandbox.id)?;
        Ok(earlier.contains(&source.real))
    }

    /// A read-only bind mount alone leaves the filesystems below it writable.
    fn keep_read_only(&self, volume: &Volume<'_>, plan: &mut UserNamespace) -> Result<(), Refusal> {
        let runtime = &self.pod.runtime;
        let path = volume.path();
        if self.pod.has_wrapper {
            return Ok(());
        }
        if runtime.recursive_read_only {
            plan.host_mounts.recursive_read_only.push(path.clone());
        } else if let Some((below, _)) = volume.found.submounts.first() {
            return Err(Refusal::failed_precondition(format!(
                "its read-only volume {path} would let it write to the node's {}, which {} cannot \
                 prevent",
                below.display(),
                runtime.name
            ))
            .way_out("install cri-shim-oci and re-create the pod"));
        }
        Ok(())
    }
}

/// A provisioner's directory may be a link to another disk, or a bind mount from there.
fn follow_links(globs: &HostPaths, facts: &Facts) -> Decided<HostPaths> {
    let bases = globs.bases();
    let mut sources = BTreeMap::new();
    for (base, found) in bases.iter().zip(facts.mounts(&bases)?) {
        let source = found.source.as_ref().map_err(|reason| {
            Refusal::failed_precondition(format!(
                "cannot tell whether its volumes reach into the node's {}: {reason}",
                base.display()
            ))
            .way_out("repair that path")
        })?;
        sources.insert(*base, source);
    }
    Ok(globs.with_real_bases(|base| sources.get(base).copied()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::facts::Verdict;
    use crate::testing::{Case, OWN_VOLUME, manifest};

    const LOCAL_PATH: &str = "/opt/local-path-provisioner";
    const PV: &str = "pvc-0b7a3c1e-58d2-4f6a-9c3b-7d1e2f4a5b6c";

    #[test]
    fn a_nodes_path_is_unmapped_and_read_only_at_every_depth() {
        let mut case = Case::isolated();
        case.mount("/usr", "/host");
        case.refused_for("would let it write to the node's /usr");
        case.container.mounts[0].readonly = true;
        let planned = case.namespace();
        assert_eq!(planned.unmapped, ["/host"]);
        assert_eq!(planned.host_mounts.recursive_read_only, ["/host"]);
        assert!(planned.mounts.is_empty());

        let mut case = case.on("containerd", "1.7.24");
        let submounts = &mut case.node.finding("/usr").submounts;
        submounts.push(("/usr/local".into(), Verdict::Mappable));
        case.refused_for("would let it write to the node's /usr/local");
        assert!(case.with_wrapper().namespace().host_mounts.locks_read_only);
    }

    #[test]
    fn a_link_is_judged_by_where_it_leads_and_replaced_by_that() {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "/data");
        case.node.source(OWN_VOLUME).real = "/etc".into();
        case.refused_for("would let it write to the node's /etc");
        case.container.mounts[0].readonly = true;
        assert_eq!(case.namespace().real_paths[OWN_VOLUME], "/etc");

        case.node.finding(OWN_VOLUME).source = Err("a loop".into());
        case.refused_for("leads: a loop");
    }

    #[test]
    fn a_provisioners_directory_may_be_a_link() {
        let mut case = Case::isolated();
        let sent = format!("{LOCAL_PATH}/{PV}_tenant_data");
        case.mount(&sent, "/data");
        case.node.source(&sent).real = format!("/disk/{PV}_tenant_data").into();
        case.refused_for("would let it write to the node's /disk");
        case.node.source(LOCAL_PATH).real = "/disk".into();
        assert_eq!(case.namespace().mounts.len(), 1);
    }

    #[test]
    fn an_ambiguous_name_takes_a_claim_or_an_earlier_container() {
        let path = format!("/var/snap/microk8s/common/default-storage/tenant-a-data-{PV}");
        let mut case = Case::isolated();
        case.mount(&path, "/data");
        case.refused_for("whose name does not prove");

        case.node.earlier_mounts.push(path.into());
        assert_eq!(case.namespace().mounts.len(), 1);
        case.pod.sandbox.id.clear();
        case.refused_for("whose name does not prove");

        let mut manifest = manifest();
        manifest.containers[0].claims.push("/data".into());
        case.pod.manifest = Some(Arc::new(manifest));
        assert_eq!(case.namespace().mounts.len(), 1);
    }
}
