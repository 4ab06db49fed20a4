//! Short names for contents.

use ring::digest::{SHA256, digest};

const BYTES: usize = 8;

/// The first 16 digits of its SHA-256, as the chart's `sha256sum | trunc 16` gives them.
pub(super) fn of(content: impl AsRef<[u8]>) -> String {
    let whole = digest(&SHA256, content.as_ref());
    let bytes = whole.as_ref()[..BYTES].iter();
    bytes.map(|byte| format!("{byte:02x}")).collect()
}
