//! A FUSE layer that shifts the ids of a volume which the kernel cannot id-map, such as one on NFS.
//!
//! The pod's processes have host ids, and the filesystem below must see the ids that they have in
//! the pod. So each request is carried out by a thread that has taken on those ids, and the
//! filesystem below decides what is allowed. The layer itself grants nothing.
//!
//! It caches no names and no attributes, since only the client below knows when another pod has
//! changed them. One open above is one open below, and its reads, writes and locks go through that.
//!
//! Each module imports only those that are declared after it; `cli/tests/structure.rs` sees to that.

pub mod program;

mod fuse_mount;

mod part;

mod mount;

mod server;

mod protocol;

mod requests;

mod volume;

mod handles;
mod kernel;
mod listing;
mod nodes;
mod open_file;
mod rights;
mod sweeps;
mod waiters;

mod leases;
mod maps;
mod node;
mod shifted;
mod system_call;
mod workers;

mod caller;
mod lock_table;
mod originals;
mod retries;

mod description;

mod below;
mod ids;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::fuse_mount::{FuseMount, Process, SHARED_DIR, Spec};
pub use self::mount::{CAPABILITIES, DEVICE};
pub use self::part::Part;

type Result<T> = rustix::io::Result<T>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn from_nix(errno: nix::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(errno as i32)
}
