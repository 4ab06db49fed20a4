//! A FUSE layer that shifts the ids of a volume which the kernel cannot id-map, such as one on NFS.
//!
//! The pod's processes have host ids, and the filesystem below must see the ids that they have in
//! the pod. So each request is carried out by a thread that has taken on those ids, and the
//! filesystem below decides what is allowed. The layer itself grants nothing.
//!
//! It caches no names and no attributes, since only the client below knows when another pod has
//! changed them. One open above is one open below, and its reads, writes and locks go through that.

mod below;
mod caller;
mod description;
mod handles;
mod ids;
mod kernel;
mod leases;
mod listing;
mod lock_table;
mod mount;
mod node;
mod nodes;
mod open_file;
mod originals;
mod protocol;
mod requests;
mod retries;
mod rights;
mod server;
mod shifted;
mod sweeps;
mod system_call;
mod volume;
mod waiters;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::mount::{CAPABILITIES, DEVICE, mount, unmount};
pub use self::server::{Mounted, Settings};

type Result<T> = rustix::io::Result<T>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn from_nix(errno: nix::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(errno as i32)
}
