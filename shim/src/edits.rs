//! The three steps of an edit: gather, decide and act.
//!
//! [`gather`] answers the questions of the rules in `agent`, through the trait [`Node`], none of
//! whose methods changes anything. [`Edits`] then reserves and starts what the decision names, and
//! [`rewrite`] puts the plan into the request. Audit mode, `explain` and `status` have only a
//! [`Node`].

mod act;
pub mod audit;
pub mod gather;
mod host;
pub mod rewrite;
mod this_node;

pub use self::act::{Edits, owner_of};
pub use self::gather::Node;
pub use self::host::Host;
pub(crate) use self::this_node::ThisNode;
