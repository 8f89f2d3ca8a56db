//! Where a profile's time is lost: its time in each kernel, set against results on the same problems.

mod alone;
mod conclusion;
mod hardware;
mod notes;
mod parts;
mod tables;
mod workload;

use std::collections::HashMap;

use alone::{Alone, Bench};
pub use hardware::Hardware;
pub use parts::Part;
use parts::Parts;
pub use tables::{Column, Top};
use tokenspeed_kernel::{DType, Shape};
use workload::{Gap, Work, Workload};

use crate::{
    CaseResult, Result,
    files::profile::{Clock, Profile},
    groups::grouped,
    words::TimeUnit,
};

/// An op's name, a dtype and a shape.
pub type ProblemKey = (String, DType, Shape);

/// The results that profiles are set against.
pub struct Evidence<'a> {
    /// Oldest first.
    pub runs: &'a [&'a [CaseResult]],
    /// Why some problems have no result.
    pub left_out: &'a HashMap<ProblemKey, String>,
}

/// One kernel on one shape.
struct Row {
    work: Work,
    /// The error is the reason why it was not replayed.
    alone: Result<Alone, String>,
    parts: Parts,
}

/// All the time of some profiles, in parts.
pub struct Account {
    /// The most to be won first.
    rows: Vec<Row>,
    /// The longest first.
    gaps: Vec<Gap>,
    pub parts: Parts,
    /// What qualifies the conclusion, and what else is worth knowing.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    /// The device of the results.
    pub device: Option<String>,
    is_on_gpu: bool,
    /// False if a GPU's profile has neither idle time nor overlap.
    tells_gaps: bool,
}

impl Account {
    /// The profiles are added up.
    pub fn of(profiles: &[&Profile], evidence: &Evidence<'_>) -> Result<Self> {
        let hardware = Hardware::of(profiles);
        let bench = Bench::new(evidence, &hardware);
        let workload = Workload::of(profiles, |problem| bench.has(problem))?;

        let mut rows = Vec::new();
        for work in workload.work {
            let alone = bench.alone(&work);
            let parts = match &alone {
                Ok(alone) => alone.levels(&work).split(),
                Err(_) => Parts::only(Part::NotReplayed, work.time_ns()),
            };
            rows.push(Row { work, alone, parts });
        }
        rows.sort_by(|a, b| {
            let by_loss = b.parts.lost().total_cmp(&a.parts.lost());
            by_loss.then(b.parts.total().total_cmp(&a.parts.total()))
        });
        let mut gaps = workload.gaps;
        gaps.sort_by(|a, b| b.parts.total().total_cmp(&a.parts.total()));

        let mut parts = Parts::default();
        for row in &rows {
            parts += row.parts;
        }
        for gap in &gaps {
            parts += gap.parts;
        }
        let mut account = Self {
            rows,
            gaps,
            parts,
            warnings: Vec::new(),
            notes: Vec::new(),
            device: bench.device.map(|device| device.name().to_owned()),
            is_on_gpu: hardware.is_gpu(),
            tells_gaps: profiles
                .iter()
                .all(|it| it.clock == Clock::Host || it.idle_ns.is_some()),
        };
        account.warnings = notes::warnings(&account, profiles, &bench);
        account.notes = notes::notes(&account);
        if account.has_results() {
            for assumption in workload.assumptions {
                account.notes.push(format!("Assumed: {assumption}."));
            }
        }
        Ok(account)
    }

    /// The kernels' time as `summary` gives it, in which work that overlaps counts twice.
    pub fn kernel_ns(&self) -> f64 {
        self.rows.iter().map(|row| row.work.summed_ns()).sum()
    }

    fn overlap_ns(&self) -> f64 {
        self.rows.iter().map(|row| row.work.overlap_ns()).sum()
    }

    pub fn unit(&self) -> TimeUnit {
        TimeUnit::for_total(self.parts.total())
    }

    /// Whether any kernel has a time alone to compare with.
    pub fn has_results(&self) -> bool {
        self.replayed().next().is_some()
    }

    /// Whether any kernel's problem is known, so that it could be replayed.
    pub fn has_problems(&self) -> bool {
        self.rows.iter().any(|row| row.work.problem.is_ok())
    }

    /// Each kernel with its time over all shapes, the longest first.
    pub fn longest_kernels(&self) -> Vec<(&str, f64)> {
        let mut kernels = Vec::new();
        for rows in grouped(&self.rows, |&row| &row.work.name) {
            let time_ns: f64 = rows.iter().map(|row| row.work.summed_ns()).sum();
            kernels.push((rows[0].work.name.as_str(), time_ns));
        }
        kernels.sort_by(|a, b| b.1.total_cmp(&a.1));
        kernels
    }

    fn replayed(&self) -> impl Iterator<Item = (&Row, &Alone)> {
        let rows = self.rows.iter();
        rows.filter_map(|row| Some((row, row.alone.as_ref().ok()?)))
    }
}
