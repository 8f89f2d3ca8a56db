//! `--save`: our own record of a run, with samples and environment.

use serde::{Deserialize, Serialize};

use super::Input;
use crate::{CaseResult, Result};

const FORMAT: &str = "tokenspeed-bench";
const VERSION: u32 = 1;
pub const MAX_MIB: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub struct Save<Results> {
    format: String,
    version: u32,
    results: Results,
}

impl<'a> Save<&'a [CaseResult]> {
    pub fn of(results: &'a [CaseResult]) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            results,
        }
    }
}

pub fn read(input: &Input) -> Result<Vec<CaseResult>> {
    let bytes = input.bytes(MAX_MIB)?;
    let Save {
        format,
        version,
        results: serde::de::IgnoredAny,
    } = serde_json::from_slice(&bytes).map_err(|error| input.error(error))?;
    if (format.as_str(), version) != (FORMAT, VERSION) {
        return Err(input.error(format_args!(
            "this is {format:?} version {version}, but this release reads {FORMAT:?} version {VERSION}"
        )));
    }
    Ok(serde_json::from_slice::<Save<_>>(&bytes)
        .map_err(|error| input.error(error))?
        .results)
}
