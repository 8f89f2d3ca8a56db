//! Shape capture: which kernel ran on which dtype and shape.

pub(super) mod calls;
pub(super) mod control;
pub(super) mod held;
pub(super) mod nesting;
pub(super) mod record;
pub(super) mod store;
pub(super) mod threads;
