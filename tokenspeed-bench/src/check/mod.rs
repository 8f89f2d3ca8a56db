//! Checking a kernel's outputs against its op's reference.

mod comparison;
mod fresh;
mod large;
mod reference;
mod values;
mod verdict;
mod workbench;

pub(crate) use large::LargeWorkbench;
pub(crate) use reference::Outputs;
pub use verdict::{Mismatch, Verdict};
pub(crate) use workbench::CallSeeds;
pub use workbench::Workbench;
