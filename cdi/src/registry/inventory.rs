//! All devices and spec files, described for an operator. The JSON forms are printed.

use std::path::Path;

use serde::Serialize;

use super::catalog::Catalog;
use crate::spec::{Spec, SpecError};

#[derive(Debug)]
pub struct Inventory {
    /// Those that resolve, by name.
    pub devices: Vec<DeviceReport>,
    /// By path, with the directories that cannot be read.
    pub files: Vec<FileReport>,
}

#[derive(Debug, Serialize)]
pub struct DeviceReport {
    pub name: String,
    pub cdi_version: String,
    /// The file whose definition counts.
    pub path: String,
}

#[derive(Debug, Serialize)]
pub struct FileReport {
    pub path: String,
    pub devices: usize,
    pub error: Option<String>,
}

impl FileReport {
    /// Judges one file by itself, wherever it is.
    pub fn read(path: &Path) -> Self {
        Self::new(path, &Spec::load(path))
    }

    fn new(path: &Path, spec: &Result<Spec, SpecError>) -> Self {
        Self {
            path: path.display().to_string(),
            devices: spec.as_ref().map_or(0, |spec| spec.devices.len()),
            error: spec.as_ref().err().map(SpecError::to_string),
        }
    }
}

impl Inventory {
    pub(super) fn of(catalog: &Catalog) -> Self {
        let device = |name| {
            let definition = catalog.find(name)?;
            Some(DeviceReport {
                name: name.to_string(),
                cdi_version: definition.spec.version.to_string(),
                path: definition.file.path.display().to_string(),
            })
        };
        let mut devices: Vec<_> = catalog.names().filter_map(device).collect();
        devices.sort_unstable_by(|a, b| a.name.cmp(&b.name));

        let mut files = Vec::new();
        for file in catalog.files() {
            let Ok(spec) = &file.spec else { continue };
            let dispute = spec.devices.keys().find_map(|name| {
                let (first, second) = catalog.dispute(name)?;
                Some(format!(
                    "{name} is defined in both {first:?} and {second:?}"
                ))
            });
            files.push(FileReport {
                error: dispute,
                ..FileReport::new(&file.path, &file.spec)
            });
        }
        files.extend(catalog.failures().map(|(path, reason)| FileReport {
            path: path.display().to_string(),
            devices: 0,
            error: Some(reason),
        }));
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Self { devices, files }
    }
}
