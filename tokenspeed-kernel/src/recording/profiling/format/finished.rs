//! What every format is written from.

use std::path::PathBuf;

use crate::{
    output,
    recording::profiling::{
        config::{Backend, OutputFormat},
        recording::Part,
        tree::Node,
    },
};

/// The version that our files state beside Proton's own keys.
pub const VERSION: u32 = 1;

/// One file's worth of a profile, kept until it is written.
pub struct Finished {
    pub session: u64,
    /// The file's path without `suffix`.
    pub output: PathBuf,
    /// `.<format>` or `.part_N.<format>`.
    pub suffix: String,
    pub format: OutputFormat,
    pub backend: Backend,
    pub wants_costs: bool,
    pub start_ns: u64,
    pub nodes: Vec<Node>,
    pub part: Part,
}

impl Finished {
    pub fn path(&self) -> PathBuf {
        output::with_suffix(&self.output, &self.suffix)
    }
}

/// Whole numbers are written without a fraction, as Proton writes them.
pub fn number(value: f64) -> serde_json::Value {
    let value = value.clamp(f64::MIN, f64::MAX);
    if value.fract() == 0.0 && value.abs() < 2f64.powi(63) {
        (value as i64).into()
    } else {
        value.into()
    }
}
