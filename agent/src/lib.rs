//! The shim's decisions: facts and time go in, and a part of a plan or a refusal comes out.
//!
//! Nothing here does I/O or is async. Enforcing, audit mode and `explain` all run this same code.
//! Begin with [`decide`], which calls every rule, and [`facts`], which is how a rule asks the node.

mod annotations;
pub mod cpu;
pub mod decide;
pub mod devices;
pub mod drift;
pub mod facts;
pub mod gc;
pub mod mountinfo;
pub mod plan;
pub mod pod;
pub mod pods;
pub mod policy;
pub mod pull;
pub mod qos;
pub mod quantity;
pub mod refusal;
pub mod runtime;
pub mod sandbox;
pub mod swap;
#[cfg(test)]
mod testing;
pub mod text;
pub mod userns;

pub use refusal::Refusal;

/// Labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;
