//! The runtime handlers in the configuration files of containerd and CRI-O.
//!
//! A handler is edited in the last file that defines it. A file of our own would not do: under
//! containerd 1.x it would replace the whole CRI section, and under CRI-O the whole handler.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cri_shim_agent::runtime::Family;
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::kinds::rancher::Rancher;
use super::text;
use super::tree::Tree;
use super::unit::{self, Unit};

pub(super) const CONTAINERD_FILE: &str = "/etc/containerd/config.toml";
pub(super) const CRI_O_DIR: &str = "/etc/crio";
const V2_PLUGIN: &str = "io.containerd.grpc.v1.cri";
const V3_PLUGIN: &str = "io.containerd.cri.v1.runtime";
/// The shim's own file, where the main one is written anew at every start.
const DROP_IN: &str = "90-cri-shim.toml";
const RUNC_TYPE: &str = "io.containerd.runc.v2";

type Source = (PathBuf, DocumentMut);

pub(super) struct Handler {
    pub(super) name: String,
    /// `None` where the handler does not call an OCI runtime directly, as with Kata and gVisor.
    pub(super) binary: Option<PathBuf>,
    file: PathBuf,
    table: Vec<&'static str>,
    family: Family,
    /// containerd's own default, which no file mentions yet.
    built_in: bool,
    /// A file that is still to be made gets this version.
    version: i64,
}

/// The handlers to edit. `is_2x` is known only of a containerd that runs.
pub(super) fn read(tree: &Tree, family: Family, is_2x: Option<bool>) -> Result<Vec<Handler>> {
    let mut files = files(tree, family)?;
    if family != Family::Containerd {
        return Ok(cri_o(&files));
    }
    let main_version = main_version(&files)?;
    files
        .iter()
        .try_for_each(|file| check_tables(file, main_version))?;
    // NVIDIA's installer writes its file anew from the others, so the edit must be in those too.
    let in_force = containerd(&files, main_version, is_2x);
    let is_nvidias = |file: &Path| {
        file.file_name()
            .is_some_and(|name| name.to_string_lossy().contains("nvidia"))
    };
    let main = files.remove(0);
    files.retain(|(file, _)| !is_nvidias(file));
    files.insert(0, main);
    let mut beneath = containerd(&files, main_version, is_2x);
    beneath.retain(|handler| {
        in_force.iter().any(|own| {
            own.name == handler.name && own.file != handler.file && own.binary == handler.binary
        })
    });
    Ok(beneath.into_iter().chain(in_force).collect())
}

/// The main file of k3s's or RKE2's own containerd.
pub(super) fn embedded_file(tree: &Tree) -> Result<Option<PathBuf>> {
    Rancher::find(tree)?.map_or(Ok(None), |rancher| rancher.containerd_file(tree))
}

/// Where the shim may put a file that this main file imports.
pub(super) fn drop_in(tree: &Tree, main: &Path) -> Result<Option<PathBuf>> {
    let document = parse(tree, main)?;
    Ok(imports(main, &document)
        .find(|pattern| pattern.ends_with("*.toml"))
        .map(|pattern| pattern.with_file_name(DROP_IN)))
}

/// A containerd without its CRI plugin, as Docker's package sets it up, serves no kubelet.
pub(super) fn require_cri(tree: &Tree) -> Result<()> {
    for (file, document) in files(tree, Family::Containerd).unwrap_or_default() {
        let disabled = document
            .get("disabled_plugins")
            .and_then(Item::as_array)
            .into_iter()
            .flatten();
        let is_cri = |name: &&str| {
            ["cri", V2_PLUGIN].contains(name) || name.starts_with("io.containerd.cri.")
        };
        if let Some(name) = disabled.filter_map(|name| name.as_str()).find(is_cri) {
            bail!(
                "containerd's CRI plugin is disabled; take {name:?} out of disabled_plugins in {}, and restart containerd",
                file.display()
            );
        }
    }
    Ok(())
}

/// Some releases ignore such a table and some convert it, so no edit is right for all.
fn check_tables((file, document): &Source, main_version: i64) -> Result<()> {
    ensure!(
        version(document).unwrap_or(main_version.min(2)) != 3
            || has_handlers(document, V3_PLUGIN)
            || !has_handlers(document, V2_PLUGIN),
        "{} has `version = 3` but defines its handlers under {V2_PLUGIN}; move them to {V3_PLUGIN}, or use --no-wrapper",
        file.display()
    );
    Ok(())
}

fn has_handlers(document: &DocumentMut, plugin: &str) -> bool {
    lookup(document.as_item(), &table(plugin)).is_some()
}

fn table(plugin: &str) -> [&str; 4] {
    ["plugins", plugin, "containerd", "runtimes"]
}

/// The flags that tell the runtime's own program where its files are.
pub(super) fn file_flags(tree: &Tree, family: Family) -> Result<Vec<String>> {
    let args = Unit::read(tree, super::runtime_unit(family))?.args;
    let named =
        |names: [&str; 2]| unit::flag(&args, &names).map(|value| format!("{}={value}", names[0]));
    Ok([["--config", "-c"], ["--config-dir", "-d"]]
        .into_iter()
        .filter_map(named)
        .collect())
}

/// Includes the handlers that a later file overrides, since other installers may have copied a link
/// into them.
pub(super) fn every_definition(tree: &Tree, family: Family) -> Result<Vec<Handler>> {
    let files = files(tree, family)?;
    let mut handlers = Vec::new();
    for file in files.chunks(1) {
        handlers.extend(match family {
            Family::Containerd => containerd(file, main_version(&files).unwrap_or(2), None),
            _ => cri_o(file),
        });
    }
    Ok(handlers)
}

fn files(tree: &Tree, family: Family) -> Result<Vec<Source>> {
    let args = Unit::read(tree, super::runtime_unit(family))?.args;
    let named = |names, usual: &str| PathBuf::from(unit::flag(&args, names).unwrap_or(usual));
    match family {
        Family::Containerd => with_imports(
            tree,
            embedded_file(tree)?.unwrap_or_else(|| named(&["--config", "-c"], CONTAINERD_FILE)),
        ),
        Family::CriO => {
            let main = named(&["--config", "-c"], "/etc/crio/crio.conf");
            let drop_ins = tree.walk(named(&["--config-dir", "-d"], "/etc/crio/crio.conf.d"))?;
            let files = [main].into_iter().chain(drop_ins);
            (files.map(|file| Ok((file.clone(), parse(tree, &file)?)))).collect()
        }
        Family::Other => Ok(Vec::new()),
    }
}

fn parse(tree: &Tree, file: &Path) -> Result<DocumentMut> {
    let document = text::toml(&tree.read(file)?.unwrap_or_default());
    document.with_context(|| format!("cannot parse {}", file.display()))
}

fn lookup<'a>(item: &'a Item, path: &[&str]) -> Option<&'a Item> {
    path.iter().try_fold(item, |item, key| item.get(key))
}

fn string<'a>(item: &'a Item, path: &[&str]) -> Option<&'a str> {
    lookup(item, path)?.as_str()
}

fn entries<'a>(document: &'a DocumentMut, path: &[&str]) -> Vec<(&'a str, &'a Item)> {
    let table = lookup(document.as_item(), path).and_then(Item::as_table_like);
    table.into_iter().flat_map(TableLike::iter).collect()
}

/// The main file and all that it imports, in the order in which containerd loads them.
fn with_imports(tree: &Tree, main: PathBuf) -> Result<Vec<Source>> {
    let mut loaded = Vec::<Source>::new();
    let mut pending = VecDeque::from([main]);
    while let Some(file) = pending.pop_front() {
        if loaded.iter().any(|(seen, _)| tree.same(seen, &file)) {
            continue;
        }
        let document = parse(tree, &file)?;
        for pattern in imports(&file, &document) {
            pending.extend(expand(tree, &pattern)?);
        }
        loaded.push((file, document));
    }
    Ok(loaded)
}

fn imports<'a>(file: &'a Path, document: &'a DocumentMut) -> impl Iterator<Item = PathBuf> + 'a {
    let listed = document
        .get("imports")
        .and_then(Item::as_array)
        .into_iter()
        .flatten();
    listed.filter_map(|import| Some(file.parent()?.join(import.as_str()?)))
}

/// Only a path with a `*` is a pattern, and then as Go's `filepath.Glob` reads it.
fn expand(tree: &Tree, pattern: &Path) -> Result<Vec<PathBuf>> {
    if !pattern.to_string_lossy().contains('*') {
        return Ok(vec![pattern.into()]);
    }
    let mut matches = vec![PathBuf::from("/")];
    for name in pattern.iter().map(|name| name.to_string_lossy()) {
        let glob = glob::Pattern::new(&name.replace("**", "*").replace("[^", "[!"));
        let glob =
            glob.with_context(|| format!("the import {} is no pattern", pattern.display()))?;
        let fits =
            |path: &PathBuf| glob.matches(&path.file_name().unwrap_or_default().to_string_lossy());
        for dir in std::mem::take(&mut matches) {
            if name.contains(['*', '?', '[']) {
                matches.extend(tree.list(dir)?.into_iter().filter(fits));
            } else {
                matches.push(dir.join(&*name));
            }
        }
    }
    Ok(matches)
}

fn version(document: &DocumentMut) -> Option<i64> {
    document.get("version")?.as_integer()
}

fn main_version(files: &[Source]) -> Result<i64> {
    let (file, document) = &files[0];
    match version(document) {
        Some(version @ 2..) => Ok(version),
        None if document.is_empty() => Ok(2),
        None if document.contains_key("version") => {
            bail!("`version` in {} is not a number", file.display())
        }
        _ => bail!(
            "{} is in version 1 of containerd's format; convert it to version 2 or later, or leave \
             the wrapper out with --no-wrapper",
            file.display()
        ),
    }
}

fn containerd(files: &[Source], main_version: i64, is_2x: Option<bool>) -> Vec<Handler> {
    // 2.x converts each older file by itself, and a new table in it wins over an old one.
    let table_in = |document: &DocumentMut| {
        let is_new = match version(document) {
            Some(3..) => true,
            _ if is_2x == Some(false) => false,
            _ if has_handlers(document, V3_PLUGIN) => true,
            _ if has_handlers(document, V2_PLUGIN) => false,
            own => own.unwrap_or(main_version) > 2,
        };
        Vec::from(table(if is_new { V3_PLUGIN } else { V2_PLUGIN }))
    };
    // 2.x merges the files key by key. In 1.x the last file with a CRI section is all that counts.
    let has_section = |(_, file): &Source| lookup(file.as_item(), &table_in(file)[..2]).is_some();
    let last = files.iter().rposition(has_section).unwrap_or(0);
    // 1.x would not start if that file left its default handler out.
    let lacks_default = |(_, file): &Source| {
        let default = string(
            file.as_item(),
            &["plugins", V2_PLUGIN, "containerd", "default_runtime_name"],
        )
        .unwrap_or("runc");
        has_handlers(file, V2_PLUGIN)
            && !entries(file, &table(V2_PLUGIN))
                .iter()
                .any(|(name, _)| *name == default)
    };
    let has_new_table = |(_, file): &Source| table_in(file)[1] == V3_PLUGIN;
    let merges =
        is_2x.unwrap_or_else(|| files.iter().any(has_new_table) || lacks_default(&files[last]));
    let files = &files[if merges { 0 } else { last }..];

    let handler = |name: &str, (file, document): &Source, built_in| Handler {
        name: name.into(),
        binary: Some("runc".into()),
        file: file.clone(),
        table: table_in(document),
        family: Family::Containerd,
        built_in,
        version: version(document).unwrap_or(main_version),
    };
    let mut found = BTreeMap::<&str, (Handler, Option<&str>, Option<&str>)>::new();
    for source @ (_, document) in files {
        for (name, entry) in entries(document, &table_in(document)) {
            let (kind, binary) = found
                .remove(name)
                .map_or((None, None), |old| (old.1, old.2));
            let kind = string(entry, &["runtime_type"]).or(kind);
            let binary = string(entry, &["options", "BinaryName"]).or(binary);
            found.insert(name, (handler(name, source, false), kind, binary));
        }
    }
    if found.is_empty() || merges {
        let built_in = (handler("runc", &files[0], true), None, None);
        found.entry("runc").or_insert(built_in);
    }
    let handlers = found.into_values().map(|(mut handler, kind, binary)| {
        let kind = kind.or((handler.name == "runc").then_some(RUNC_TYPE));
        let binary = binary.filter(|binary| !binary.is_empty()).unwrap_or("runc");
        let is_runc = kind.is_some_and(|kind| kind.starts_with("io.containerd.runc."));
        handler.binary = is_runc.then(|| binary.into());
        handler
    });
    handlers.collect()
}

/// CRI-O's built-in handler is not among these. Its settings vary by release, and a table with
/// the wrong `runtime_root` would hide every running container.
fn cri_o(files: &[Source]) -> Vec<Handler> {
    let table = vec!["crio", "runtime", "runtimes"];
    let mut found = BTreeMap::new();
    for (file, document) in files {
        for (name, entry) in entries(document, &table) {
            let by_platform = entry.get("platform_runtime_paths");
            let is_direct = matches!(string(entry, &["runtime_type"]), None | Some("" | "oci"))
                && (by_platform.and_then(Item::as_table_like)).is_none_or(TableLike::is_empty);
            let path = string(entry, &["runtime_path"]).filter(|path| !path.is_empty());
            let handler = Handler {
                name: name.into(),
                binary: is_direct.then(|| path.unwrap_or(name).into()),
                file: file.clone(),
                table: table.clone(),
                family: Family::CriO,
                built_in: false,
                version: 0,
            };
            // Such a handler gets whatever the default one has, the wrapper included.
            match entry.get("inherit_default_runtime").and_then(Item::as_bool) {
                Some(true) => found.remove(name),
                _ => found.insert(name.to_owned(), handler),
            };
        }
    }
    found.into_values().collect()
}

impl Handler {
    /// The same handler, to be set in another file.
    pub(super) fn in_file(self, file: &Path) -> Self {
        Self {
            file: file.into(),
            ..self
        }
    }

    pub(super) fn set_binary(&self, tree: &mut Tree, binary: &Path) -> Result<()> {
        let original = tree.read(&self.file)?.unwrap_or_default();
        let edited = self.edited(&original, binary);
        let edited = edited.with_context(|| format!("cannot edit {}", self.file.display()))?;
        tree.write(&self.file, text::saved_like(&original, &edited))
    }

    fn edited(&self, original: &str, binary: &Path) -> Result<String> {
        let binary = binary.to_str().context("the binary's path is not UTF-8")?;
        let mut document = text::toml(original)?;
        if document.is_empty() {
            document.insert("version", toml_edit::value(self.version));
        }
        let mut entry = document.as_item_mut();
        for key in self.table.iter().copied().chain([self.name.as_str()]) {
            entry = child(entry, key)?;
        }
        let mut set = |path: &[&str], key, value| -> Result<()> {
            let item = (path.iter()).try_fold(&mut *entry, |item, key| child(item, key))?;
            text::set_toml(item.as_table_like_mut().context("no table")?, key, value);
            Ok(())
        };
        if self.built_in {
            set(&[], "runtime_type", RUNC_TYPE)?;
        }
        match self.family {
            Family::CriO => set(&[], "runtime_path", binary)?,
            _ => set(&["options"], "BinaryName", binary)?,
        }
        Ok(document.to_string())
    }
}

/// The table `key` of `parent`, made if need be.
fn child<'a>(parent: &'a mut Item, key: &str) -> Result<&'a mut Item> {
    let mut table = Table::new();
    table.set_implicit(true);
    let new = if parent.is_inline_table() {
        toml_edit::value(table.into_inline_table())
    } else {
        Item::Table(table)
    };
    let parent = parent.as_table_like_mut().context("no table")?;
    let child = parent.entry(key).or_insert(new);
    ensure!(child.is_table_like(), "`{key}` is not a table");
    Ok(child)
}
