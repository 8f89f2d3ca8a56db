//! A profile's file formats.

mod chrome_trace;
mod finished;
mod hatchet;
mod lanes;

use std::{io, path::Path};

pub use finished::Finished;

use super::config::OutputFormat;
use crate::{Result, output};

impl Finished {
    pub fn write(&self, path: &Path) -> Result<()> {
        output::write_whole(path, |out| match self.format {
            OutputFormat::Hatchet => {
                Ok(serde_json::to_writer_pretty(out, &hatchet::document(self))?)
            }
            OutputFormat::HatchetMsgpack => {
                rmp_serde::encode::write_named(out, &hatchet::document(self))
                    .map_err(io::Error::other)
            }
            OutputFormat::ChromeTrace => chrome_trace::write(self, out),
        })
    }
}
