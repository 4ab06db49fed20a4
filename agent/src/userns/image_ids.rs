//! Whether the ids that an image needs are within its pod's user namespace.

use std::path::Path;

use super::high_ids::{Account, IdCheck, Ownership, Use};
use crate::Refusal;

/// What a container's first process runs as, and where.
#[derive(Default)]
pub struct Process {
    pub account: Account,
    pub working_directory: String,
    pub has_read_only_root: bool,
    /// The image's `VOLUME`s, which get the owners of its directories.
    pub volumes: Vec<String>,
}

/// A directory of the image that the process needs.
pub struct Directory<'a> {
    pub path: &'a str,
    role: &'static str,
    used: Use,
}

impl Process {
    /// Leaves out the ids that come from the request, so that the image is not blamed for them.
    pub fn forget_requested_ids(&mut self, has_run_as_user: bool, requested_gids: &[i64]) {
        let is_images = |gid: &u32| !requested_gids.contains(&i64::from(*gid));
        if has_run_as_user {
            self.account.uid = None;
        }
        self.account.gid = self.account.gid.filter(is_images);
        self.account.more_gids.retain(is_images);
    }

    /// The directories whose owners matter. A mount hides what the image has at its path.
    pub fn directories(&self, mount_points: &[&str]) -> Vec<Directory<'_>> {
        let volumes = self.volumes.iter().map(|path| Directory {
            path,
            role: "image's VOLUME",
            used: Use::Writable,
        });
        let working_directory = Directory {
            path: &self.working_directory,
            role: "working directory",
            used: if self.has_read_only_root {
                Use::ReadOnly
            } else {
                Use::Writable
            },
        };
        let is_visible = |directory: &Directory<'_>| {
            let path = Path::new(directory.path);
            !mount_points.iter().any(|mount| path.starts_with(mount))
        };
        volumes
            .chain([working_directory])
            .filter(is_visible)
            .collect()
    }

    /// Returns what the container loses, if it can run. `owners` are those of [`Self::directories`],
    /// as far as the image has them.
    pub fn check_ids(
        &self,
        mut check: IdCheck<'_>,
        owners: &[(Directory<'_>, Ownership)],
    ) -> Result<Vec<String>, Refusal> {
        if let Some(uid) = self.account.uid {
            check.user("image's user", uid.into());
        }
        for &gid in self.account.gid.iter().chain(&self.account.more_gids) {
            check.group("image's group", gid.into());
        }
        for (Directory { path, role, used }, owner) in owners {
            check.directory(&format!("{role} {path}"), *owner, *used);
        }
        check.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::userns::high_ids::Allocator;
    use crate::userns::id_range::IdRange;

    const HIGH: u32 = 100_000;

    /// Every directory of the image belongs to a user above the range, and all may read it.
    fn check(process: &Process, mount_points: &[&str]) -> Result<Vec<String>, String> {
        let mapping = IdRange::new(1_048_576, 65_536).unwrap().mapping();
        let owner = Ownership {
            uid: HIGH,
            gid: 0,
            mode: 0o040_755,
        };
        let directories = process.directories(mount_points).into_iter();
        let owners = Vec::from_iter(directories.map(|directory| (directory, owner)));
        let checked = process.check_ids(IdCheck::new(&mapping, Allocator::Kubelet), &owners);
        checked.map_err(|refusal| refusal.reason)
    }

    fn in_app() -> Process {
        Process {
            working_directory: "/app/bin".into(),
            ..Process::default()
        }
    }

    #[test]
    fn a_working_directory_above_the_range_is_refused_unless_it_is_read_only_or_hidden() {
        let mut process = in_app();
        let refusal = check(&process, &["/ap"]).unwrap_err();
        assert!(refusal.contains("working directory /app/bin"), "{refusal}");
        assert_eq!(check(&process, &["/app"]), Ok(Vec::new()));
        process.has_read_only_root = true;
        assert_eq!(check(&process, &[]).unwrap().len(), 1);
    }

    #[test]
    fn a_volume_is_writable_under_a_read_only_root() {
        let process = Process {
            has_read_only_root: true,
            volumes: vec!["/data".into()],
            ..in_app()
        };
        let refusal = check(&process, &[]).unwrap_err();
        assert!(refusal.contains("image's VOLUME /data"), "{refusal}");
    }

    #[test]
    fn the_images_ids_are_refused_and_the_requests_are_not() {
        let mut process = in_app();
        process.account = Account {
            uid: Some(HIGH + 2),
            gid: Some(HIGH + 1),
            more_gids: vec![HIGH],
        };
        let blames = |process: &Process, id| check(process, &["/"]).unwrap_err().contains(id);
        assert!(blames(&process, "image's user 100002"));
        process.forget_requested_ids(true, &[]);
        assert!(blames(&process, "image's group 100001"));
        process.forget_requested_ids(false, &[100_001]);
        assert!(blames(&process, "image's group 100000"));
        process.forget_requested_ids(false, &[100_000]);
        assert_eq!(check(&process, &["/"]), Ok(Vec::new()));
    }
}
