//! Profiles in the formats of Triton's Proton.

pub(super) mod backend;
pub(super) mod config;
pub(super) mod control;
pub(super) mod device_work;
mod entries;
mod format;
mod known_calls;
pub(super) mod operators;
pub(super) mod recording;
mod session;
mod start_up;
pub(super) mod thread;
pub(super) mod threads;
mod timeline;
pub(super) mod tracer;
mod tree;
