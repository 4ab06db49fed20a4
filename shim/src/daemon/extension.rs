//! The one place where another crate takes part in the daemon's work.

use std::sync::Arc;

use crate::cri::Lookup;
use crate::cri::layers::Method;
use crate::enforce::Background;
use crate::state::collector::Collector;

/// A layer in front of the methods that make containers. What it gives them, it also collects.
pub trait Extension: Collector {
    fn around_create(self: Arc<Self>, inner: Method) -> Method;

    fn around_restore(self: Arc<Self>, inner: Method) -> Method;
}

/// The daemon calls this once, on its executor, before it serves.
pub(crate) type StartExtension = fn(Arc<Lookup>, Background) -> Arc<dyn Extension>;
