//! The patterns of `[userns] host_paths`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use super::provisioners::{Naming, Owner, PROVISIONERS};
use super::{Origin, Source};

/// Stands for the pod's Kubernetes namespace.
const NAMESPACE: &str = "{namespace}";
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// `[userns] host_paths`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct HostPaths {
    listed: Vec<Glob>,
    /// The volumes that each belong to one namespace. The provisioners' count even if they are not
    /// listed, so that a shorter list never opens them to reading.
    tenants_volumes: Vec<Glob>,
}

#[derive(Clone, Debug, PartialEq)]
struct Glob {
    /// The components before the first wildcard or `{namespace}`.
    base: PathBuf,
    rest: String,
    /// It is set if the glob covers all of a provisioner's volumes, of which a pod gets only some.
    naming: Option<Naming>,
}

#[derive(Debug, thiserror::Error)]
#[error("{glob:?} in host_paths {fault}; write a path such as \"/srv/volumes/{{namespace}}/*\"")]
pub struct BadGlob {
    glob: String,
    fault: String,
}

/// Whether the list gives a path to a pod. The best answer of any pattern counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grant {
    Denied,
    /// It is a provisioner's volume, which may or may not be that of the pod's namespace.
    Unproven,
    Allowed,
}

impl HostPaths {
    /// The directories in which the globs begin.
    pub fn bases(&self) -> BTreeSet<&Path> {
        let globs = self.listed.iter().chain(&self.tenants_volumes);
        globs.map(|glob| glob.base.as_path()).collect()
    }

    /// The same globs, and again for the other paths of each of [`Self::bases`].
    pub fn with_real_bases<'a>(&self, source_of: impl Fn(&Path) -> Option<&'a Source>) -> Self {
        let mut paths = self.clone();
        for glob in &self.listed {
            let real = source_of(&glob.base).map(|source| &source.real);
            paths.listed.extend(real.map(|base| glob.at(base)));
        }
        for glob in &self.tenants_volumes {
            if let Some(source) = source_of(&glob.base) {
                let bases = source.aliases.iter().chain([&source.real]);
                paths
                    .tenants_volumes
                    .extend(bases.map(|base| glob.at(base)));
            }
        }
        paths
    }

    /// A subPath may lie anywhere in an allowed volume, since the kubelet has pinned it. A hostPath
    /// may not: a tenant could swap it for a link between this check and the container's start.
    pub(super) fn grant(&self, source: &Source, namespace: &str, origin: Origin) -> Grant {
        let volumes = source.bound_from.iter().flatten();
        let volumes = volumes.flat_map(|path| path.ancestors());
        let grants = volumes
            .chain([source.real.as_path()])
            .map(|path| self.grant_path(path, namespace, origin));
        grants.max().unwrap_or(Grant::Denied)
    }

    fn grant_path(&self, path: &Path, namespace: &str, origin: Origin) -> Grant {
        let grants = (self.listed.iter()).map(|glob| glob.grant(path, namespace, origin));
        grants.max().unwrap_or(Grant::Denied)
    }

    /// The allowed volume of which `source` is only a part.
    pub(super) fn volume_around<'a>(
        &self,
        source: &'a Source,
        namespace: &str,
        origin: Origin,
    ) -> Option<&'a Path> {
        let mut around = source.real.ancestors().skip(1);
        around.find(|dir| self.grant_path(dir, namespace, origin) == Grant::Allowed)
    }

    /// The directory of the tenants' volumes that `source` is one of, lies within, or holds.
    pub(super) fn tenants_dir_reached_by(&self, source: &Source) -> Option<&Path> {
        let is_reached = |glob: &&Glob| source.origins().any(|path| glob.overlaps(path));
        Some(&self.tenants_volumes.iter().find(is_reached)?.base)
    }
}

impl Glob {
    fn parse(glob: &str) -> Result<Self, String> {
        let path = Path::new(glob);
        if !path.is_absolute() {
            return Err("is not an absolute path".into());
        }
        if path.iter().any(|name| name == "..") {
            return Err("holds `..`".into());
        }
        let is_plain = |name: &&OsStr| {
            let name = name.to_string_lossy();
            !name.contains(WILDCARDS) && !name.contains(NAMESPACE)
        };
        let base: PathBuf = path.iter().take_while(is_plain).collect();
        let rest: PathBuf = path.iter().skip_while(is_plain).collect();
        let rest = rest.to_string_lossy().into_owned();
        Pattern::new(&rest).map_err(|error| format!("is not a glob ({})", error.msg))?;
        if !rest.split('/').all(names_one_namespace) {
            return Err(format!(
                "would give a namespace the volumes of others with a longer name, because only \
                 `/`, `_` or `.` can set {NAMESPACE} apart from a wildcard"
            ));
        }
        let covers_all = matches!(rest.as_str(), "*" | "**" | "*/*" | "*/**");
        let provisioner = PROVISIONERS.iter().find(|(dir, _)| base == Path::new(dir));
        let naming = provisioner
            .filter(|_| covers_all)
            .map(|(_, naming)| *naming);
        Ok(Self { base, rest, naming })
    }

    fn at(&self, base: &Path) -> Self {
        Self {
            base: base.into(),
            ..self.clone()
        }
    }

    fn grant(&self, path: &Path, namespace: &str, origin: Origin) -> Grant {
        let Ok(below) = path.strip_prefix(&self.base) else {
            return Grant::Denied;
        };
        let pattern = self.rest.replace(NAMESPACE, &Pattern::escape(namespace));
        // `*` would match the nothing that follows the base itself.
        if (below == "") != self.rest.is_empty() || !matches(&pattern, below) {
            return Grant::Denied;
        }
        let (Some(naming), Some(directory)) = (self.naming, below.iter().next()) else {
            return Grant::Allowed;
        };
        // A claim outranks the name, since a volume can be bound anew in another namespace.
        match (
            naming.owner(&directory.to_string_lossy(), namespace),
            origin,
        ) {
            (Owner::ThisNamespace, _)
            | (_, Origin::Claim)
            | (Owner::Unclear, Origin::EarlierContainer) => Grant::Allowed,
            (Owner::Unclear, _) => Grant::Unproven,
            (Owner::Another, _) => Grant::Denied,
        }
    }

    /// Whether `path` is at, above or below a path that the glob matches for any namespace.
    fn overlaps(&self, path: &Path) -> bool {
        let Ok(below) = path.strip_prefix(&self.base) else {
            return self.base.starts_with(path);
        };
        let patterns = self.rest.split('/').take_while(|pattern| *pattern != "**");
        patterns
            .zip(below)
            .all(|(pattern, name)| matches(&pattern.replace(NAMESPACE, "?*"), Path::new(name)))
    }
}

fn matches(pattern: &str, path: &Path) -> bool {
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_path_with(path, options))
}

/// `{namespace}-*` does not: for `shop` it would match the volumes of `shop-eu` too.
fn names_one_namespace(component: &str) -> bool {
    let separators = ['_', '.'];
    let mut words = component.split(separators);
    words.all(|word| !word.contains(NAMESPACE) || !word.contains(WILDCARDS))
}

fn provisioners_globs() -> impl Iterator<Item = Glob> {
    PROVISIONERS.into_iter().map(|(dir, naming)| Glob {
        base: dir.into(),
        rest: "*".into(),
        naming: Some(naming),
    })
}

impl FromIterator<Glob> for HostPaths {
    fn from_iter<Globs: IntoIterator<Item = Glob>>(globs: Globs) -> Self {
        let listed = Vec::from_iter(globs);
        let by_namespace = listed.iter().filter(|glob| glob.rest.contains(NAMESPACE));
        let tenants_volumes = provisioners_globs().chain(by_namespace.cloned()).collect();
        Self {
            listed,
            tenants_volumes,
        }
    }
}

impl Default for HostPaths {
    fn default() -> Self {
        provisioners_globs().collect()
    }
}

impl TryFrom<Vec<String>> for HostPaths {
    type Error = BadGlob;

    fn try_from(globs: Vec<String>) -> Result<Self, BadGlob> {
        let parse = |glob: String| Glob::parse(&glob).map_err(|fault| BadGlob { glob, fault });
        globs.into_iter().map(parse).collect()
    }
}

impl From<HostPaths> for Vec<String> {
    fn from(paths: HostPaths) -> Self {
        let text = |Glob { mut base, rest, .. }| {
            base.extend(Path::new(&rest));
            base.display().to_string()
        };
        paths.listed.into_iter().map(text).collect()
    }
}
