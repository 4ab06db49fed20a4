//! Copies of the last configuration that was in force.
//!
//! One is in its `state_dir`, and one in its `run_dir` for when that disk is full. A file that has
//! been emptied no longer says where those are, so unless `state_dir` is the default there is a
//! third, which the file's path alone leads to.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};

use super::{Config, DEFAULT_FILE};

const NAME: &str = "last-good-config.json";
/// An empty file in `state_dir`, which is there while no isolation policy is enforced. The
/// kubelet's drop-in looks for it if the program is gone. Even a full disk lets it be removed.
pub const NOT_ENFORCED_MARK: &str = "isolation-not-enforced";

#[derive(PartialEq, Serialize, Deserialize)]
struct Copy {
    /// It never stands in for another file.
    of: PathBuf,
    text: String,
}

impl StateFile for Copy {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

fn absolute(file: &Path) -> PathBuf {
    std::path::absolute(file).unwrap_or_else(|_| file.to_owned())
}

fn in_own_dirs(config: &Config) -> [PathBuf; 2] {
    [&config.state_dir, &config.run_dir].map(|dir| dir.join(NAME))
}

/// The places that need no key of the file to be found, the better one first.
fn by_path(file: &Path) -> Vec<PathBuf> {
    let name = file.file_name().unwrap_or_default().display();
    let beside = file.with_file_name(format!(".{name}.last-good"));
    let beside = (file != DEFAULT_FILE).then_some(beside);
    beside
        .into_iter()
        .chain([Config::default().state_dir.join(NAME)])
        .collect()
}

/// Fails unless the copies that a reboot needs were written.
pub(super) fn keep(file: &Path, text: &str, config: &Config) -> Result<(), StateError> {
    let of = absolute(file);
    let text = text.to_owned();
    let copy = Copy { of, text };
    let [in_state_dir, in_run_dir] = in_own_dirs(config);
    let kept = write(&in_state_dir, &copy);
    if matches!(kept, Err(StateError::Io { .. })) {
        // Even a full disk takes an empty file, which keeps an older copy from coming back.
        let _ = if config.has_policy() {
            File::create(&in_state_dir).map(drop)
        } else {
            fs::remove_file(&in_state_dir)
        };
    }
    let mark = config.state_dir.join(NOT_ENFORCED_MARK);
    let marked = if config.enforces_isolation() {
        state_file::remove(&mark)
    } else {
        // Without it the kubelet is held back, which is the safe side.
        let _ = File::create(mark);
        Ok(())
    };
    let mut others = Vec::from_iter(write(&in_run_dir, &copy).ok().map(|()| in_run_dir));
    let mut findable = Ok(());
    if config.state_dir != Config::default().state_dir {
        for path in by_path(&copy.of) {
            findable = write(&path, &copy).map(|()| others.push(path));
            if findable.is_ok() {
                break;
            }
        }
    }
    if kept.is_err() {
        for path in others {
            let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        }
    }
    kept.and(marked).and(findable.or_else(|error| {
        if config.has_policy() {
            Err(error)
        } else {
            Ok(())
        }
    }))
}

fn write(path: &Path, copy: &Copy) -> Result<(), StateError> {
    match state_file::read::<Copy>(path) {
        Ok(Some(kept)) if kept == *copy => Ok(()),
        Err(error @ StateError::OtherVersion { .. }) => Err(error),
        _ => {
            path.parent().map(state_file::create_dir).transpose()?;
            state_file::write(path, copy)
        }
    }
}

/// The text of the newest copy. Fails if that one cannot be read, since an older one may be stale.
///
/// A directory's own key may be the typo, so every path that the `bad` text assigns is tried.
pub(super) fn find(file: &Path, bad: &str) -> Result<Option<String>, StateError> {
    let file = absolute(file);
    let read = |path: &PathBuf| {
        let written = path.metadata().and_then(|file| file.modified()).ok()?;
        match state_file::read::<Copy>(path) {
            Ok(copy) => Some((written, Ok(copy.filter(|copy| copy.of == file)?.text))),
            Err(error) => Some((written, Err(error))),
        }
    };
    let assignments = bad.lines().map(toml::from_str::<BTreeMap<String, PathBuf>>);
    let named = assignments.flatten().flat_map(BTreeMap::into_values);
    let named = named
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join(NAME));
    let places = named
        .chain(by_path(&file))
        .chain(in_own_dirs(&Config::default()));
    let mut copies = Vec::from_iter(places.filter_map(|path| read(&path)));

    let configs = copies
        .iter()
        .filter_map(|(_, text)| toml::from_str(text.as_ref().ok()?).ok());
    let their_places = Vec::from_iter(configs.flat_map(|config| in_own_dirs(&config)));
    copies.extend(their_places.iter().filter_map(read));
    let newest = copies
        .into_iter()
        .max_by_key(|(written, text)| (*written, text.is_ok()));
    newest.map(|(_, text)| text).transpose()
}
