//! What programs call. It reads the environment first, then passes each call to the recorders that are on.

pub(super) mod bootstrap;
pub(super) mod capture;
pub(super) mod future;
pub(super) mod graph;
pub(super) mod nvtx;
pub(super) mod profile;
pub(super) mod record_request;
pub(super) mod recorded;
pub(super) mod scope;
