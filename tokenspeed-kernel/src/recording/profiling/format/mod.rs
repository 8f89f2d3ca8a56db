//! A finished profile, and its file formats.

mod chrome_trace;
mod hatchet;

use std::path::{Path, PathBuf};

use super::{Backend, OutputFormat, recording::Part, tree::Node};
use crate::{Result, output};

/// The version that our files state beside Proton's own keys.
const VERSION: u32 = 1;

/// One file's worth of a profile, kept until it is written.
pub struct Finished {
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

    pub fn write(&self, path: &Path) -> Result<()> {
        output::write_whole(path, |out| match self.format {
            OutputFormat::Hatchet => {
                Ok(serde_json::to_writer_pretty(out, &hatchet::document(self))?)
            }
            OutputFormat::HatchetMsgpack => {
                rmp_serde::encode::write_named(out, &hatchet::document(self))
                    .map_err(std::io::Error::other)
            }
            OutputFormat::ChromeTrace => chrome_trace::write(self, out),
        })
    }
}

/// Whole numbers are written without a fraction, as Proton writes them.
fn number(value: f64) -> serde_json::Value {
    let value = value.clamp(f64::MIN, f64::MAX);
    if value.fract() == 0.0 && value.abs() < 2f64.powi(63) {
        (value as i64).into()
    } else {
        value.into()
    }
}
