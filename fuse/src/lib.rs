//! A FUSE layer that shifts the ids of a volume which the kernel cannot id-map, such as one on NFS.
//!
//! The pod's processes have host ids, and the filesystem below must see the ids that they have in
//! the pod. So each request is carried out by a thread that has taken on those ids, and the
//! filesystem below decides what is allowed. The layer itself grants nothing.

mod attributes;
mod caller;
mod closing;
mod files;
mod ids;
mod listing;
mod locks;
mod mount;
mod names;
mod node;
mod nodes;
mod protocol;
mod volume;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::mount::{CAPABILITIES, DEVICE, Mounted, Settings, mount, unmount};

type Result<T> = rustix::io::Result<T>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn from_nix(errno: nix::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(errno as i32)
}
