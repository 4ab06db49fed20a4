//! What the layer does for each of the kernel's requests.

pub(crate) mod attributes;
pub(crate) mod io;
pub(crate) mod locks;
mod mapped_locks;
pub(crate) mod names;
pub(crate) mod opens;
mod page_cache;
