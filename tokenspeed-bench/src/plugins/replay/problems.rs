//! From a recorded call to the problem that replays it.

use std::collections::BTreeSet;

use tokenspeed_kernel::{DType, OpTable, Problem, Shape};

use super::python::Recorded;
use crate::{
    files::{
        profile::AMD_FP8,
        shapes::{Cell, find_key},
    },
    terminal,
};

const MAX_IGNORED_KEYS: usize = 20;
const MAX_MISSING_OPS: usize = 10;

/// A shape as it was recorded.
pub type Cells = Vec<(String, Cell)>;

pub struct Found {
    pub op: &'static OpTable,
    pub problem: Problem,
    /// Whether a size is only a maximum.
    pub is_bound: bool,
}

/// Where the problems may differ from what ran.
#[derive(Default)]
pub struct Notes {
    /// Recorded keys that their op does not have.
    ignored_keys: BTreeSet<String>,
    pub assumptions: BTreeSet<&'static str>,
    /// Ops that a crate of the user's might have kernels for.
    missing_ops: BTreeSet<String>,
}

impl Notes {
    pub fn add_missing_op(&mut self, op: &str) {
        if self.missing_ops.len() < MAX_MISSING_OPS {
            self.missing_ops.insert(format!("{op:.60}"));
        }
    }

    pub fn print(&self) {
        if !self.ignored_keys.is_empty() {
            let keys = Vec::from_iter(self.ignored_keys.iter().map(String::as_str)).join(", ");
            terminal::remark("note", format!("replayed without the captured keys {keys}"));
        }
        for assumption in &self.assumptions {
            terminal::remark("note", assumption);
        }
        if !self.missing_ops.is_empty() {
            let ops = Vec::from_iter(self.missing_ops.iter().map(String::as_str)).join(", ");
            let hint = "`cargo xtask bench --with PATH` links the kernels of another crate";
            terminal::remark(
                "note",
                format!("no kernel here takes some calls of {ops}; {hint}"),
            );
        }
    }
}

/// The error is the reason why the call cannot be replayed.
pub fn problem_of(
    op: &'static OpTable,
    kernel: &str,
    dtype: &str,
    cells: Cells,
    notes: &mut Notes,
) -> Result<Found, String> {
    let is_amd_fp8 = dtype.ends_with("float8_e4m3fnuz");
    let dtype = match is_amd_fp8 {
        true => Ok(DType::F8E4M3),
        false => dtype
            .parse()
            .map_err(|_| format!("no kernel here takes the dtype {dtype:.40}")),
    };
    let mut call = Recorded {
        dtype: dtype?,
        cells,
        assumptions: Vec::from_iter(is_amd_fp8.then_some(AMD_FP8)),
        is_bound: false,
    };
    call.translate(&op.name(), kernel)?;
    let given = call.cells.iter().filter(|(_, cell)| *cell != Cell::Empty);
    let mut keyed = Vec::from_iter(given.map(|(name, cell)| (find_key(op, name), name, cell)));
    // An exact length, where the capture has one, comes before its maximum.
    keyed.sort_by_key(|(key, ..)| key.is_some_and(|(_, is_maximum)| is_maximum));
    let mut shape = Shape::new();
    let mut is_bound = call.is_bound;
    for (key, name, cell) in keyed {
        match key {
            Some((key, _)) if shape.get(key.name).is_some() => {}
            Some((key, is_maximum)) => {
                shape.set(key.name, cell.value_of(key)?);
                is_bound |= is_maximum;
            }
            None if notes.ignored_keys.len() < MAX_IGNORED_KEYS => {
                notes
                    .ignored_keys
                    .insert(format!("{name:.40} of {}", op.name()));
            }
            None => {}
        }
    }
    let problem = op
        .problem(call.dtype, &shape)
        .map_err(|error| error.to_string())?;
    notes.assumptions.extend(call.assumptions);
    Ok(Found {
        op,
        problem,
        is_bound,
    })
}
