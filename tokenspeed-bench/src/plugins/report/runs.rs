//! The files of results, put in an order and given baselines that the command line's order cannot change.

use std::cmp::Reverse;

use tokenspeed_kernel::Shape;

use crate::{CaseResult, Result, groups::grouped};

/// One save or export.
pub struct Run {
    pub name: String,
    pub results: Vec<CaseResult>,
}

impl Run {
    /// When its first case finished, in ISO 8601.
    pub fn start(&self) -> &str {
        let times = self.results.iter().map(|result| result.timestamp.as_str());
        times.min().unwrap_or_default()
    }
}

pub fn sort_oldest_first(runs: &mut [Run]) {
    runs.sort_by_cached_key(|run| (run.start().to_owned(), run.name.clone()));
}

/// Op, dtype, shape and device: what rivals share.
fn problem_of(result: &CaseResult) -> (String, &str, &Shape, Option<&str>) {
    let device = result.environment.device.as_deref();
    (result.op(), &result.dtype, &result.shape, device)
}

/// A result, and the place of its run among the runs.
type Entry<'a> = (usize, &'a CaseResult);

/// The rivals on each problem, fastest first and with one baseline. The runs are sorted.
///
/// If two runs hold the same case, as before and after a change, each kernel is named with its run.
pub fn problems(runs: &[Run]) -> Result<Vec<Vec<CaseResult>>> {
    let entries = runs
        .iter()
        .enumerate()
        .flat_map(|(place, run)| run.results.iter().map(move |result| (place, result)));
    let groups = grouped(entries, |&(_, result)| problem_of(result));
    let has_repeats = groups.iter().any(|rivals| has_case_of_two_runs(rivals));

    let mut problems = Vec::new();
    for entries in groups {
        let baseline = baseline(&entries)?;
        let mut rivals = Vec::new();
        for (index, (place, result)) in entries.into_iter().enumerate() {
            let mut result = result.clone();
            result.is_baseline = baseline == Some(index);
            if has_repeats {
                result.kernel = format!("{} ({})", result.kernel, runs[place].name);
            }
            rivals.push(result);
        }
        let time = |result: &CaseResult| result.median_us().unwrap_or(f64::INFINITY);
        rivals.sort_by(|a, b| time(a).total_cmp(&time(b)));
        problems.push(rivals);
    }
    Ok(problems)
}

fn has_case_of_two_runs(rivals: &[Entry<'_>]) -> bool {
    let cases = grouped(rivals, |(_, result)| result.kernel.as_str());
    cases
        .iter()
        .any(|repeats| repeats.iter().any(|(place, _)| *place != repeats[0].0))
}

/// The index of the kernel with the tag `baseline`, or else of the baseline of the run that had
/// most rivals. Of equals, the oldest.
fn baseline(rivals: &[Entry<'_>]) -> Result<Option<usize>> {
    let registry = tokenspeed_kernel::registry()?;
    let is_tagged = |result: &CaseResult| {
        let kernel = registry.kernel(&result.kernel);
        kernel.is_ok_and(|kernel| kernel.tags().contains(&"baseline"))
    };
    let is_ranked = |result: &CaseResult| result.median_us().is_some();
    let ranked_in = |run: usize| {
        let of_run = rivals.iter().filter(|(place, _)| *place == run);
        of_run.filter(|(_, result)| is_ranked(result)).count()
    };
    let chosen = rivals
        .iter()
        .enumerate()
        .filter(|(_, (_, result))| is_ranked(result) && (result.is_baseline || is_tagged(result)))
        .min_by_key(|(_, (place, result))| match is_tagged(result) {
            true => (false, Reverse(0), *place),
            false => (true, Reverse(ranked_in(*place)), *place),
        });
    Ok(chosen.map(|(index, _)| index))
}
