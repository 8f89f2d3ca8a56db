//! Judging a kernel against its op's reference.

mod values;
mod verdict;
mod workbench;

pub use verdict::{Mismatch, Verdict};
pub use workbench::Workbench;
