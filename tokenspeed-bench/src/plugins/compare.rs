//! `compare`: did a change make a kernel faster, slower or wrong?

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use serde::Serialize;
use tokenspeed_kernel::Shape;

use super::tables::FormatFlag;
use crate::{
    App, CaseResult, Error, Outcome, Result,
    files::{self, Input},
    flag_values::percent,
    noise,
    table::{Format, Table, figure},
    terminal,
};

/// The default of `--threshold`, as a share of 1.
pub(super) const DEFAULT_THRESHOLD: f64 = 0.03;

#[derive(clap::Args)]
struct Flags {
    /// The save or export from before the change
    old: PathBuf,
    /// The one from after it
    new: PathBuf,
    /// The smallest change that matters, in percent
    #[arg(long, value_name = "PCT", default_value = "3", value_parser = percent, allow_negative_numbers = true)]
    threshold: f64,
    #[command(flatten)]
    output: FormatFlag,
}

/// Adds the command `compare`.
pub fn compare(app: &mut App) {
    app.add_command(
        "compare",
        "Judge each case of two saves or exports: faster, slower, same or unclear",
        run,
    );
}

/// The verdict on each case of two runs.
pub(super) struct Changes<'a> {
    cases: Vec<Comparison<'a>>,
    /// How many cases both runs have.
    pub common: usize,
    /// What differs in the conditions of those.
    pub warnings: BTreeSet<String>,
}

#[derive(Serialize)]
struct Comparison<'a> {
    op: String,
    dtype: &'a str,
    shape: &'a Shape,
    kernel: &'a str,
    old_us: Option<f64>,
    new_us: Option<f64>,
    /// The change in time in percent, then the ends of its interval.
    change_pct: Option<f64>,
    interval_pct: Option<[f64; 2]>,
    verdict: &'static str,
}

const FAILING: [&str; 3] = ["slower", "now wrong", "now fails"];
const QUIET: [&str; 5] = ["same", "unclear", "not timed", "only in old", "only in new"];

/// A change counts if it is above the threshold and its interval leaves out "no change".
fn judge((ratio, doubt): (f64, f64), threshold: f64) -> &'static str {
    let (low, high) = (ratio / doubt, ratio * doubt);
    match () {
        () if ratio > 1.0 + threshold && low > 1.0 => "slower",
        () if ratio < 1.0 - threshold && high < 1.0 => "faster",
        () if low >= 1.0 - threshold && high <= 1.0 + threshold => "same",
        () => "unclear",
    }
}

fn comparison<'a>(
    case: &'a CaseResult,
    old: Option<&CaseResult>,
    new: Option<&CaseResult>,
    threshold: f64,
) -> Comparison<'a> {
    let change = old.zip(new).and_then(|(old, new)| noise::ratio(old, new));
    let verdict = match (old.map(|old| old.outcome), new.map(|new| new.outcome)) {
        (Some(Outcome::Wrong), Some(Outcome::Wrong)) => "still wrong",
        (Some(Outcome::Error), Some(Outcome::Error)) => "still fails",
        (_, Some(Outcome::Wrong)) => "now wrong",
        (_, Some(Outcome::Error)) => "now fails",
        _ if new.is_some_and(CaseResult::is_above_limit) => "above limit",
        (_, None) => "only in old",
        (None, _) => "only in new",
        (Some(Outcome::Wrong), Some(Outcome::Unverified)) => "was wrong, not checked",
        (Some(Outcome::Wrong | Outcome::Error), _) => "fixed",
        _ => change.map_or("not timed", |change| judge(change, threshold)),
    };
    let percent = |ratio: f64| 100.0 * (ratio - 1.0);
    Comparison {
        op: case.op(),
        dtype: case.short_dtype(),
        shape: &case.shape,
        kernel: &case.kernel,
        old_us: old.and_then(CaseResult::median_us),
        new_us: new.and_then(CaseResult::median_us),
        change_pct: change.map(|(ratio, _)| percent(ratio)),
        interval_pct: change.map(|(ratio, doubt)| [percent(ratio / doubt), percent(ratio * doubt)]),
        verdict,
    }
}

/// Op, dtype, shape and kernel. A case that a file has twice is matched by its place among its repeats.
type Key<'a> = (String, &'a str, &'a Shape, &'a str, usize);

fn keyed(results: &[CaseResult]) -> Vec<(Key<'_>, &CaseResult)> {
    let mut repeats = HashMap::new();
    let key = |result| {
        let (op, dtype) = (CaseResult::op(result), CaseResult::short_dtype(result));
        let repeat = *repeats
            .entry((op.clone(), dtype, &result.shape, &result.kernel))
            .and_modify(|count| *count += 1)
            .or_insert(0);
        (
            (op, dtype, &result.shape, result.kernel.as_str(), repeat),
            result,
        )
    };
    results
        .iter()
        .filter(|result| result.outcome != Outcome::Skipped)
        .map(key)
        .collect()
}

fn differences(old: &CaseResult, new: &CaseResult) -> impl Iterator<Item = String> + use<> {
    let facts = |result: &CaseResult| {
        let (environment, timing) = (result.environment.clone(), result.timing.as_ref());
        [
            environment.device,
            Some(environment.platform),
            environment.driver,
            timing.map(|it| it.timer.to_string()),
            timing.map(|it| it.cache.to_string()),
        ]
    };
    let names = [
        "card or processor",
        "platform",
        "driver",
        "timer",
        "cache mode",
    ];
    names
        .into_iter()
        .zip(facts(old).into_iter().zip(facts(new)))
        .filter_map(|(name, pair)| match pair {
            (Some(old), Some(new)) if old != new => {
                Some(format!("the {name} differs: {old} before, {new} now"))
            }
            _ => None,
        })
}

impl<'a> Changes<'a> {
    pub fn between(old: &'a [CaseResult], new: &'a [CaseResult], threshold: f64) -> Self {
        let old = keyed(old);
        let mut unmatched: HashMap<_, _> = old.iter().cloned().collect();
        let mut warnings = BTreeSet::new();
        let mut cases = Vec::new();
        for (key, result) in keyed(new) {
            let before = unmatched.remove(&key);
            if let Some(before) = before {
                warnings.extend(differences(before, result));
            }
            cases.push(comparison(result, before, Some(result), threshold));
        }
        for (key, result) in &old {
            if unmatched.contains_key(key) {
                cases.push(comparison(result, Some(result), None, threshold));
            }
        }
        Self {
            cases,
            common: old.len() - unmatched.len(),
            warnings,
        }
    }

    /// How many cases are slower, or newly wrong or failing.
    pub fn failing(&self) -> usize {
        let is_failing = |case: &&Comparison<'_>| FAILING.contains(&case.verdict);
        self.cases.iter().filter(is_failing).count()
    }

    /// Puts the failing verdicts first, and the cases that did not change last.
    pub fn sort_by_urgency(&mut self) {
        self.cases.sort_by_key(|case| {
            let quietness = QUIET.iter().position(|verdict| *verdict == case.verdict);
            (!FAILING.contains(&case.verdict), quietness, case.verdict)
        });
    }

    /// Such as `2 slower, 5 same`, for cases that are [sorted](Self::sort_by_urgency).
    pub fn tally(&self) -> String {
        let alike = self.cases.chunk_by(|a, b| a.verdict == b.verdict);
        let counts = alike.map(|cases| format!("{} {}", cases.len(), cases[0].verdict));
        Vec::from_iter(counts).join(", ")
    }

    pub fn table(&self) -> Table {
        let mut table = Table::new(&[
            "Op", "Dtype", "Shape", "Kernel", "Old (us)", "New (us)", "Change", "From", "To",
            "Verdict",
        ]);
        let signed = |change: Option<f64>| change.map_or("-".into(), |pct| format!("{pct:+.1}%"));
        for case in &self.cases {
            table.push([
                case.op.clone(),
                case.dtype.into(),
                case.shape.to_string(),
                case.kernel.into(),
                figure(case.old_us, 2),
                figure(case.new_us, 2),
                signed(case.change_pct),
                signed(case.interval_pct.map(|[from, _]| from)),
                signed(case.interval_pct.map(|[_, to]| to)),
                case.verdict.into(),
            ]);
        }
        table
    }
}

fn run(flags: Flags) -> Result<()> {
    let old = files::read_results(&Input::open(&flags.old)?)?;
    let new = files::read_results(&Input::open(&flags.new)?)?;
    let changes = Changes::between(&old, &new, flags.threshold);
    for warning in &changes.warnings {
        terminal::remark("warning", warning);
    }
    print(&changes, &flags)?;

    match changes.failing() {
        0 if changes.common == 0 => Err(Error::failure(
            "nothing matches: the two files have no case in common",
        )),
        0 => Ok(()),
        failing => Err(Error::failure(format!(
            "{failing} of {} cases are slower, or newly wrong or failing",
            changes.cases.len()
        ))),
    }
}

fn print(changes: &Changes<'_>, flags: &Flags) -> Result<()> {
    match flags.output.format {
        Format::Json => files::print_json(&serde_json::json!({
            "threshold_pct": 100.0 * flags.threshold,
            "warnings": changes.warnings,
            "cases": changes.cases,
        })),
        Format::Csv => terminal::print_exactly(&changes.table().csv()),
        format => terminal::print_exactly(&changes.table().for_people(format)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_needs_both_size_and_certainty() {
        for (change, expected) in [
            ((1.05, 1.02), "slower"),
            ((1.05, 1.06), "unclear"),
            ((1.02, 1.005), "same"),
            ((1.0, 1.25), "unclear"),
            ((0.9, 1.02), "faster"),
        ] {
            assert_eq!(judge(change, 0.03), expected, "{change:?}");
        }
    }
}
