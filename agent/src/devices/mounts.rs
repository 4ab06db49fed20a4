//! How a CDI device's bind mount reaches a container in a user namespace.

use crate::userns::high_ids::Ownership;

/// What the kernel says of a mount's source, and what the spec asks.
#[derive(Clone, Copy)]
pub(super) struct MountFacts {
    pub(super) is_mappable: bool,
    /// It is not, and a FUSE layer can serve it.
    pub(super) takes_a_layer: bool,
    pub(super) is_read_only: bool,
    pub(super) owner: Ownership,
}

/// Who decides whether a mount is id-mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mapper {
    /// Through the wrapper, or through the request's own mounts.
    Shim,
    RuntimeMapsAll,
    RuntimeMapsNone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    IdMapped,
    Layer,
    /// All users may do with it what the container is to do.
    Unmapped,
    /// All users may read it, but the container loses this, as in "writing to".
    Reduced(&'static str),
    /// The container could not read it.
    Closed,
    /// The runtime would fail to id-map it.
    Unmappable,
}

impl MountFacts {
    pub(super) fn route(self, mapper: Mapper) -> Route {
        let owner = self.owner;
        let loses_writing = !self.is_read_only && !owner.all_may_write();
        match mapper {
            Mapper::Shim | Mapper::RuntimeMapsAll if self.is_mappable => Route::IdMapped,
            Mapper::RuntimeMapsAll => Route::Unmappable,
            // A driver has dozens of libraries, and a layer is a process for each.
            _ if owner.all_may_read() && !loses_writing && !owner.is_directory() => Route::Unmapped,
            Mapper::Shim
                if self.takes_a_layer && (owner.is_directory() || owner.is_regular_file()) =>
            {
                Route::Layer
            }
            _ if !owner.all_may_read() => Route::Closed,
            _ if loses_writing => Route::Reduced("writing to"),
            _ => Route::Reduced("any files that not all users may read in"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Mapper::{RuntimeMapsAll, RuntimeMapsNone, Shim};
    use super::*;

    #[test]
    fn a_mount_takes_the_cheapest_route_that_loses_nothing() {
        let file = 0o100_000;
        let dir = 0o040_000;
        let socket = 0o140_000;
        for (filesystem, mode, is_read_only, mapper, route) in [
            ("ext4", dir | 0o750, true, Shim, Route::IdMapped),
            ("ext4", dir | 0o750, true, RuntimeMapsAll, Route::IdMapped),
            ("ext4", dir | 0o750, true, RuntimeMapsNone, Route::Closed),
            ("ext4", file | 0o644, true, RuntimeMapsNone, Route::Unmapped),
            ("overlay", file | 0o755, true, Shim, Route::Unmapped),
            (
                "overlay",
                file | 0o755,
                true,
                RuntimeMapsAll,
                Route::Unmappable,
            ),
            ("overlay", file | 0o744, true, Shim, Route::Layer),
            ("overlay", file | 0o644, false, Shim, Route::Layer),
            ("overlay", dir | 0o755, true, Shim, Route::Layer),
            ("overlay", socket | 0o777, false, Shim, Route::Unmapped),
            ("overlay", socket | 0o700, false, Shim, Route::Closed),
            (
                "devtmpfs",
                dir | 0o755,
                false,
                Shim,
                Route::Reduced("writing to"),
            ),
            ("sysfs", dir | 0o700, true, Shim, Route::Closed),
        ] {
            let facts = MountFacts {
                is_mappable: filesystem == "ext4",
                takes_a_layer: filesystem == "overlay",
                is_read_only,
                owner: Ownership {
                    uid: 0,
                    gid: 0,
                    mode,
                },
            };
            assert_eq!(
                facts.route(mapper),
                route,
                "{filesystem} {mode:o} {mapper:?}"
            );
        }
    }
}
