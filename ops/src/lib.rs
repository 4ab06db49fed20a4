//! The operator's tools: `install`, the fleet manager, and the commands that answer a question.

pub mod commands;
pub mod fleet;
mod install;
