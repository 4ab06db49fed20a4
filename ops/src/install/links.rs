//! The links through which handlers call the wrapper.
//!
//! A container keeps the path of its OCI runtime for life, and NVIDIA's installer copies that path
//! into files of its own. So a link that may have been used is never removed. It is *released*:
//! pointed at the real runtime.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cri_shim_oci::wrapper::{self, Settings};
use serde_json::json;

use super::CONFIG_DIR;
use super::text::plain;
use super::tree::{Entry, Tree};

fn settings_file(link: &Path) -> PathBuf {
    link.with_added_extension("json")
}

pub(crate) fn is_wrapper(tree: &Tree, binary: &Path) -> bool {
    (tree.resolve(binary)).is_ok_and(|target| target.ends_with(wrapper::NAME))
}

/// The link has the runtime's own file name, since crun changes its ways by the name it is given.
pub(super) fn path(handler: &str, runtime: &Path) -> Result<PathBuf> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(
        handler.bytes().all(is_plain) && !handler.trim_matches('.').is_empty(),
        "the handler's name {handler:?} cannot be a directory's; rename it, or use --no-wrapper"
    );
    let directory = Path::new(CONFIG_DIR).join("handlers").join(handler);
    Ok(directory.join(runtime.file_name().unwrap_or_default()))
}

pub(super) fn make(
    tree: &mut Tree,
    link: &Path,
    wrapper: &Path,
    settings: &Settings,
) -> Result<()> {
    let text = json!({"runtime": settings.runtime, "run_dir": settings.run_dir});
    tree.write(settings_file(link), format!("{text:#}\n"))?;
    tree.put(link, Entry::Link(wrapper.into()))
}

pub(super) fn settings(tree: &Tree, link: &Path) -> Result<Settings> {
    let file = settings_file(link);
    let settings = tree
        .read(&file)?
        .map(|text| serde_json::from_str(&plain(&text)));
    let settings = settings.transpose();
    let settings = settings.with_context(|| format!("cannot use {}", file.display()))?;
    Ok(settings.unwrap_or_default())
}

/// Those in our own directory, made by `install` or by hand.
pub(super) fn to_wrapper(tree: &Tree) -> Result<Vec<PathBuf>> {
    let mut links = tree.walk(CONFIG_DIR)?;
    links.retain(|link| tree.is_link(link) && is_wrapper(tree, link));
    Ok(links)
}

pub(super) fn release(tree: &mut Tree, link: &Path, runtime: &Path) -> Result<()> {
    tree.put(link, Entry::Link(runtime.into()))?;
    tree.put(settings_file(link), Entry::Absent)
}
