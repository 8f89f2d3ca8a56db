//! Captures reduced to distinct problems and how often each kernel ran them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{OpTable, Problem, Shape};

use crate::{
    Result,
    files::{
        Input,
        capture::{self, Record},
        shapes::{Cell, cells_of_object, find_key},
    },
};

/// Far more than could ever be benchmarked, and within 200 MiB.
const MAX_PROBLEMS: usize = 100_000;
/// Spellings are only a shortcut, so they are forgotten rather than limited.
const MAX_SPELLINGS: usize = 100_000;
const MAX_REASONS: usize = 1000;

/// How a workload used one problem.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Calls by the kernel that the capture names.
    pub calls: Vec<(String, u64)>,
    /// Whether a size is only the maximum that the capture gave.
    pub is_bound: bool,
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.calls
            .iter()
            .fold(0, |total, (_, calls)| total.saturating_add(*calls))
    }
}

/// Where the calls of one spelling are counted.
#[derive(Clone)]
enum Tally {
    Problem { index: usize, kernel: usize },
    Unrunnable(String, String),
}

#[derive(Default)]
pub struct Traffic {
    pub problems: Vec<(&'static OpTable, Problem, Usage)>,
    /// Calls by op and reason.
    pub unrunnable: BTreeMap<(String, String), u64>,
    /// Keys of captured shapes that their op does not have.
    pub ignored_keys: BTreeSet<String>,
    pub calls: u64,
    positions: HashMap<(String, Problem), usize>,
    spellings: HashMap<String, Tally>,
}

impl Traffic {
    pub fn read(&mut self, input: &Input) -> Result<()> {
        let (ops, mut spelling) = (tokenspeed_kernel::registry()?.ops(), String::new());
        capture::read(input, |record| {
            let op = ops
                .iter()
                .copied()
                .find(|op| op.is_called(&record.family, &record.mode));
            // The shapes of an op that cannot run do not matter, however many there are.
            let parts = [
                &record.family,
                &record.mode,
                &record.kernel_name,
                &record.dtype,
                record.shape_params.get(),
            ];
            spelling.clear();
            parts
                .iter()
                .take(if op.is_some() { 5 } else { 2 })
                .for_each(|part| spelling.extend([part, "\0"]));
            if !self.spellings.contains_key(&spelling) {
                let tally = self.resolve(op, record)?;
                if self.spellings.len() == MAX_SPELLINGS {
                    self.spellings.clear();
                }
                self.spellings.insert(spelling.clone(), tally);
            }
            let count = record.count.unwrap_or(1);
            self.calls = self
                .calls
                .checked_add(count)
                .ok_or("the counts add up to more than 2^64")?;
            match &self.spellings[&spelling] {
                &Tally::Problem { index, kernel } => {
                    self.problems[index].2.calls[kernel].1 += count
                }
                Tally::Unrunnable(op, reason) => {
                    self.add_unrunnable(op.clone(), reason.clone(), count)
                }
            }
            Ok(())
        })
    }

    pub fn add_unrunnable(&mut self, op: String, reason: String, calls: u64) {
        let key = Some((op, reason))
            .filter(|key| self.unrunnable.len() < MAX_REASONS || self.unrunnable.contains_key(key));
        *self
            .unrunnable
            .entry(key.unwrap_or(("other ops".into(), "various".into())))
            .or_default() += calls;
    }

    fn resolve(
        &mut self,
        op: Option<&'static OpTable>,
        record: &Record<'_>,
    ) -> Result<Tally, String> {
        let name = format!("{}.{}", record.family, record.mode);
        let cells = cells_of_object(record.shape_params)
            .map_err(|cause| format!("shape_params: {cause}"))?;
        let Some(op) = op else {
            return Ok(Tally::Unrunnable(
                name,
                "no kernel here takes this op".into(),
            ));
        };
        let (problem, is_bound) = match self.problem_of(op, &record.dtype, &cells) {
            Ok(found) => found,
            Err(reason) => return Ok(Tally::Unrunnable(name, reason)),
        };
        let index = *self
            .positions
            .entry((op.name(), problem.clone()))
            .or_insert(self.problems.len());
        if index == MAX_PROBLEMS {
            return Err(format!(
                "more than the limit of {MAX_PROBLEMS} distinct shapes"
            ));
        } else if index == self.problems.len() {
            self.problems.push((op, problem, Usage::default()));
        }
        let usage = &mut self.problems[index].2;
        usage.is_bound |= is_bound;
        let kernel = usage
            .calls
            .iter()
            .position(|(known, _)| *known == record.kernel_name)
            .unwrap_or_else(|| {
                usage.calls.push((record.kernel_name.to_string(), 0));
                usage.calls.len() - 1
            });
        Ok(Tally::Problem { index, kernel })
    }

    fn problem_of(
        &mut self,
        op: &OpTable,
        dtype: &str,
        cells: &[(String, Cell)],
    ) -> Result<(Problem, bool), String> {
        let dtype = dtype
            .parse()
            .map_err(|_| format!("no kernel here takes the dtype {dtype:.40}"))?;
        let mut keyed: Vec<_> = cells
            .iter()
            .filter(|(_, cell)| *cell != Cell::Empty)
            .map(|(name, cell)| (find_key(op, name), name, cell))
            .collect();
        // An exact length, where the capture has one, comes before its maximum.
        keyed.sort_by_key(|(key, ..)| key.is_some_and(|(_, is_maximum)| is_maximum));
        let (mut shape, mut is_bound) = (Shape::new(), false);
        for (key, name, cell) in keyed {
            match key {
                Some((key, _)) if shape.get(key.name).is_some() => {}
                Some((key, is_maximum)) => {
                    shape.set(key.name, cell.value_of(key)?);
                    is_bound |= is_maximum;
                }
                None if self.ignored_keys.len() < 20 => {
                    self.ignored_keys
                        .insert(format!("{name:.40} of {}", op.name()));
                }
                None => {}
            }
        }
        Ok((
            op.problem(dtype, &shape)
                .map_err(|error| error.to_string())?,
            is_bound,
        ))
    }
}
