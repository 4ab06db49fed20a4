//! What the node says of itself.

mod mounts;

pub use self::mounts::{Finding, Origin, PROBE_TIMEOUT, Verdict};
