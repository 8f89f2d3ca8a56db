//! Captures or profiles, reduced to distinct problems and what each kernel spent on them.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{OpTable, Problem};

use super::{
    losses::ProblemKey,
    problems::{Cells, Found, Notes, problem_of},
};
use crate::{
    Result,
    files::{
        Input, Kind,
        capture::{self, Record},
        profile::{Call, Entry, Profile},
        shapes::{Cell, cells_of_object},
    },
};

/// Far more than could ever be benchmarked, and within 200 MiB.
const MAX_PROBLEMS: usize = 100_000;
/// Spellings are only a shortcut, so they are forgotten rather than limited.
const MAX_SPELLINGS: usize = 100_000;
const MAX_REASONS: usize = 1000;

/// Some calls of a workload.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    pub calls: u64,
    /// Their time in the workload. A capture has none.
    pub time_ns: Option<f64>,
    /// The GPU's idle time that they ended, and the part of their time that overlaps earlier work.
    /// The profile says whether it knows these.
    pub idle_ns: f64,
    pub overlap_ns: f64,
}

impl Spent {
    pub fn add(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        if let Some(time_ns) = other.time_ns {
            *self.time_ns.get_or_insert(0.0) += time_ns;
        }
        self.idle_ns += other.idle_ns;
        self.overlap_ns += other.overlap_ns;
    }
}

/// How a workload used one problem.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// By the kernel that the capture or profile names.
    pub kernels: Vec<(String, Spent)>,
    /// Whether a size is only the maximum that the capture gave.
    pub is_bound: bool,
}

impl Usage {
    pub fn total(&self) -> Spent {
        let mut total = Spent::default();
        for (_, spent) in &self.kernels {
            total.add(*spent);
        }
        total
    }
}

/// Where the calls of one spelling are counted.
#[derive(Clone)]
enum Tally {
    Problem { index: usize, kernel: usize },
    Unrunnable { op: String, reason: String },
}

/// With a profile, the times of `problems` and `unrunnable` add up to its total.
#[derive(Default)]
pub struct Traffic {
    /// Planning moves each of these to a task or to `unrunnable`, unless `--top` leaves it out.
    pub problems: Vec<(&'static OpTable, Problem, Usage)>,
    /// By op and reason. Device work outside any op has its own name for the op.
    pub unrunnable: BTreeMap<(String, String), Spent>,
    /// Why planning gave these problems no task.
    pub left_out: HashMap<ProblemKey, String>,
    pub calls: u64,
    /// All the files, if they are profiles.
    pub profile: Option<Profile>,
    pub notes: Notes,
    positions: HashMap<(String, Problem), usize>,
    spellings: HashMap<String, Tally>,
}

impl Traffic {
    /// Reads either captures or profiles. Those of one run would count each call twice.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut traffic = Self::default();
        let mut profile = None::<Profile>;
        for (index, path) in paths.iter().enumerate() {
            let input = Input::open(path)?;
            let is_profile = Kind::of(&input)?.is_profile();
            if index > 0 && is_profile != profile.is_some() {
                return Err(input.error(
                    "captures and profiles cannot be added up; a profile alone has the shapes too",
                ));
            } else if is_profile {
                profile.get_or_insert_default().read(&input)?;
            } else {
                traffic.add_capture(&input)?;
            }
        }
        if let Some(profile) = profile {
            traffic.add_profile(&profile)?;
            traffic.profile = Some(profile);
        }
        Ok(traffic)
    }

    fn add_capture(&mut self, input: &Input) -> Result<()> {
        let ops = tokenspeed_kernel::registry()?.ops();
        let mut spelling = String::new();
        let find_op = |family: &str, mode: &str| {
            let mut ops = ops.iter().copied();
            ops.find(|op| op.is_called(family, mode))
        };
        capture::read(input, |record| {
            // The replay of its caller has its work.
            let caller = record.inside.as_ref().and_then(|op| op.split_once('.'));
            if caller.is_some_and(|(family, mode)| find_op(family, mode).is_some()) {
                return Ok(());
            }
            let op = find_op(&record.family, &record.mode);
            spelling.clear();
            spelling.extend([&record.family, "\0", &record.mode]);
            // The shapes of an op that cannot run do not matter, however many there are.
            if op.is_some() {
                spelling.extend(["\0", &record.kernel_name, "\0", &record.dtype, "\0"]);
                spelling += record.shape_params.get();
            }
            if !self.spellings.contains_key(&spelling) {
                let tally = self.tally_of_record(op, record)?;
                if self.spellings.len() == MAX_SPELLINGS {
                    self.spellings.clear();
                }
                self.spellings.insert(spelling.clone(), tally);
            }
            let spent = Spent {
                calls: record.count.unwrap_or(1),
                ..Spent::default()
            };
            self.count(self.spellings[&spelling].clone(), spent)
        })
    }

    fn tally_of_record(
        &mut self,
        op: Option<&'static OpTable>,
        record: &Record<'_>,
    ) -> Result<Tally, String> {
        let cells = cells_of_object(record.shape_params)
            .map_err(|cause| format!("shape_params: {cause}"))?;
        let found = op.ok_or(NO_SUCH_OP.into()).and_then(|op| {
            problem_of(
                op,
                &record.kernel_name,
                &record.dtype,
                cells,
                &mut self.notes,
            )
        });
        let name = format!("{}.{}", record.family, record.mode);
        self.tally(name, &record.kernel_name, found)
    }

    /// A call that can be replayed takes the time of the kernels inside it, so each counts once.
    fn add_profile(&mut self, profile: &Profile) -> Result<()> {
        let ops = tokenspeed_kernel::registry()?.ops();
        // A call from PyTorch that is none of our ops has its shapes only as text.
        let has_shapes = |entry: &Entry| {
            let call = entry.call.as_ref();
            call.is_some_and(|call| call.shape.is_some() || call.op.contains("::"))
        };
        if !profile.usage.is_empty() && !profile.usage.values().any(has_shapes) {
            return Err(crate::Error::usage(
                "the profile has no shapes; give torch.profiler record_shapes=True, or for Proton's profiles a shape capture",
            ));
        }
        let mut verdicts = HashMap::new();
        let entries = profile.outermost(|call| {
            let known = verdicts.get(call).copied();
            known.unwrap_or_else(|| {
                let can_run = problem_of_call(call, &ops, &mut Notes::default()).is_ok();
                verdicts.insert(call.clone(), can_run);
                can_run
            })
        });
        for ((name, _), Entry { usage, call }) in entries {
            let spent = Spent {
                calls: usage.calls,
                time_ns: Some(usage.time_ns),
                idle_ns: usage.idle_ns,
                overlap_ns: usage.overlap_ns,
            };
            let tally = match call {
                None => self.tally(name, "", Err(OUTSIDE_OPS.into())),
                Some(call) if spent.calls == 0 => self.tally(call.op, "", Err(NO_CALLS.into())),
                Some(call) => {
                    let found = problem_of_call(&call, &ops, &mut self.notes);
                    self.tally(call.op, &call.kernel, found)
                }
            };
            tally
                .and_then(|tally| self.count(tally, spent))
                .map_err(crate::Error::usage)?;
        }
        Ok(())
    }

    fn tally(
        &mut self,
        op_name: String,
        kernel: &str,
        found: Result<Found, String>,
    ) -> Result<Tally, String> {
        let found = match found {
            Ok(found) => found,
            Err(reason) => {
                // PyTorch's operators are no ops that a crate could register.
                if reason == NO_SUCH_OP && !op_name.contains("::") && op_name.contains('.') {
                    self.notes.add_missing_op(&op_name);
                }
                return Ok(Tally::Unrunnable {
                    op: op_name,
                    reason,
                });
            }
        };
        let key = (found.op.name(), found.problem.clone());
        let index = *self.positions.entry(key).or_insert(self.problems.len());
        if index == MAX_PROBLEMS {
            return Err(format!(
                "more than the limit of {MAX_PROBLEMS} distinct shapes"
            ));
        } else if index == self.problems.len() {
            self.problems
                .push((found.op, found.problem, Usage::default()));
        }
        let usage = &mut self.problems[index].2;
        usage.is_bound |= found.is_bound;
        let known = usage.kernels.iter().position(|(known, _)| known == kernel);
        let kernel = known.unwrap_or_else(|| {
            usage.kernels.push((kernel.into(), Spent::default()));
            usage.kernels.len() - 1
        });
        Ok(Tally::Problem { index, kernel })
    }

    fn count(&mut self, tally: Tally, spent: Spent) -> Result<(), String> {
        let calls = self.calls.checked_add(spent.calls);
        self.calls = calls.ok_or("the counts add up to more than 2^64")?;
        match tally {
            Tally::Problem { index, kernel } => self.problems[index].2.kernels[kernel].1.add(spent),
            Tally::Unrunnable { op, reason } => self.add_unrunnable(op, reason, spent),
        }
        Ok(())
    }

    pub fn add_unrunnable(&mut self, op: String, reason: String, spent: Spent) {
        let mut key = (op, reason);
        if self.unrunnable.len() >= MAX_REASONS && !self.unrunnable.contains_key(&key) {
            key = ("other ops".into(), "various".into());
        }
        self.unrunnable.entry(key).or_default().add(spent);
    }
}

const NO_SUCH_OP: &str = "no kernel here takes this op";
pub const OUTSIDE_OPS: &str = "the profile names no op for it";
pub const NO_CALLS: &str = "the profile has its time, but not its calls";

pub fn problem_of_call(
    call: &Call,
    ops: &[&'static OpTable],
    notes: &mut Notes,
) -> Result<Found, String> {
    if let Some(refusal) = call.refusal {
        return Err(refusal.into());
    }
    let (family, mode) = call.op.split_once('.').ok_or(NO_SUCH_OP)?;
    let op = ops.iter().find(|op| op.is_called(family, mode));
    let op = op.ok_or(NO_SUCH_OP)?;
    let shape = call.shape.as_ref().ok_or("the profile lacks its shapes")?;
    let dtype = call.dtype.ok_or("the profile lacks its dtype")?;
    let cell = |(key, value): (&str, _)| (key.to_owned(), Cell::Text(format!("{value}")));
    let cells: Cells = shape.iter().map(cell).collect();
    let found = problem_of(op, &call.kernel, dtype.torch_name(), cells, notes)?;
    notes.assumptions.extend(&call.assumptions);
    Ok(found)
}
