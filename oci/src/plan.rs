//! How each part of a plan is written into OCI documents, and found again in the kernel.

mod adjustments;
mod cpus;
mod devices;
mod file;
mod part;
pub(crate) mod privileged;
mod runtime_files;
mod seccomp;
mod swap;
mod user_namespace;

use cri_shim_agent::plan::Plan;

pub(crate) use self::file::read;
pub(crate) use self::part::{Applied, Target};
pub use self::user_namespace::{LOST_USER_NAMESPACE, is_in_config};

/// The parts of a plan in the order in which they are shown. They are applied in the reverse order.
pub(crate) fn applied(plan: &Plan) -> impl DoubleEndedIterator<Item = &dyn Applied> {
    // Every field is named, so that a new part cannot be left unapplied and unverified.
    let Plan {
        devices,
        user_namespace,
        swap,
        cpus,
        pod: _,
        pod_uid: _,
        container: _,
        verifiable: _,
        unenforced: _,
    } = plan;
    let parts = [
        devices.as_ref().map(|part| part as &dyn Applied),
        user_namespace.as_ref().map(|part| part as _),
        swap.as_ref().map(|part| part as _),
        cpus.as_ref().map(|part| part as _),
    ];
    parts.into_iter().flatten()
}
