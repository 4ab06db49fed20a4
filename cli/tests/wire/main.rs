//! The real proxy between a scripted caller and a scripted runtime, both speaking bare HTTP/2.
//!
//! These tests show what crosses the wire. What a container gets is shown under `integration/`.
#![cfg(test)]

mod authority;
mod edits;
mod format_1;
mod format_2;
mod forwarding;
mod hangs;
mod hosting;
mod id_pool;
mod last_good;
mod limits;
mod modes;
mod namespace_labels;
mod observing;
mod pod_watch;
mod policy;
mod process;
mod proportion;
mod pulls;
mod reload;
mod rig;
mod transport;
mod unknowns;
mod userns;
mod verification;
