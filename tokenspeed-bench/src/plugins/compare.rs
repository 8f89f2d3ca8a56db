//! `compare`: did a change make a kernel faster, slower or wrong?

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use serde::Serialize;
use tokenspeed_kernel::Shape;

use super::tables::FormatFlag;
use crate::{
    App, CaseResult, Error, Outcome, Result, Timer,
    files::{self, Input},
    flag_values::percent,
    stats,
    table::{Format, Table, figure},
    terminal,
};

/// How far the medians of two runs of one build can differ although each run is steady in itself:
/// clocks, memory placement and neighbours change between runs.
const DRIFT_ON_DEVICE_CLOCK: f64 = 0.015;
const DRIFT_ON_HOST_CLOCK: f64 = 0.25;
/// The device's clock ticks every 32 ns, and an event pair's overhead wanders by more.
const STEP_US: [(Timer, f64); 3] = [
    (Timer::Cupti, 0.1),
    (Timer::Events, 0.3),
    (Timer::Graph, 0.3),
];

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

fn drift(result: &CaseResult, median_us: f64) -> f64 {
    let is_gpu = !result.environment.platform.starts_with("cpu");
    // An export does not name its timer.
    let timer = result
        .timing
        .as_ref()
        .map_or(if is_gpu { Timer::Events } else { Timer::Wall }, |timing| {
            timing.timer
        });
    STEP_US
        .iter()
        .find(|(known, _)| *known == timer)
        .map_or(DRIFT_ON_HOST_CLOCK, |(_, step)| {
            DRIFT_ON_DEVICE_CLOCK.max(step / median_us)
        })
}

/// The ratio of the medians, and the factor by which it may be off either way.
fn ratio(old: &CaseResult, new: &CaseResult) -> Option<(f64, f64)> {
    let (before, after) = (old.ranked_latency()?, new.ranked_latency()?);
    let (ratio, drift) = (
        after.p50 / before.p50,
        drift(old, before.p50).max(drift(new, after.p50)),
    );
    // A host's noise only adds time. If the fastest calls moved as well, it does not explain the change.
    let fastest_moved = (after.min / before.min).ln() * ratio.ln().signum() > drift.ln_1p();
    let noise = if drift == DRIFT_ON_HOST_CLOCK && fastest_moved {
        [0.0; 2]
    } else {
        [old.noise()?, new.noise()?]
    };
    Some((ratio, stats::doubt(&[drift, noise[0], noise[1]])))
}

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
    let change = old.zip(new).and_then(|(old, new)| ratio(old, new));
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

fn run(flags: Flags) -> Result<()> {
    let (old, new) = (
        files::read_results(&Input::open(&flags.old)?)?,
        files::read_results(&Input::open(&flags.new)?)?,
    );
    let (old, new) = (keyed(&old), keyed(&new));
    let (mut unmatched, mut warnings, mut comparisons): (HashMap<_, _>, _, _) =
        (old.iter().cloned().collect(), BTreeSet::new(), Vec::new());
    for (key, result) in &new {
        let before = unmatched.remove(key);
        warnings.extend(
            before
                .into_iter()
                .flat_map(|before| differences(before, result)),
        );
        comparisons.push(comparison(result, before, Some(result), flags.threshold));
    }
    let gone = old.iter().filter(|(key, _)| unmatched.contains_key(key));
    comparisons
        .extend(gone.map(|(_, result)| comparison(result, Some(result), None, flags.threshold)));
    warnings
        .iter()
        .for_each(|warning| terminal::remark("warning", warning));
    print(&comparisons, &warnings, &flags)?;

    match comparisons
        .iter()
        .filter(|comparison| FAILING.contains(&comparison.verdict))
        .count()
    {
        0 if unmatched.len() == old.len() => Err(Error::failure(
            "nothing matches: the two files have no case in common",
        )),
        0 => Ok(()),
        failing => Err(Error::failure(format!(
            "{failing} of {} cases are slower, or newly wrong or failing",
            comparisons.len()
        ))),
    }
}

fn print(comparisons: &[Comparison<'_>], warnings: &BTreeSet<String>, flags: &Flags) -> Result<()> {
    let mut table = Table::new(&[
        "Op", "Dtype", "Shape", "Kernel", "Old (us)", "New (us)", "Change", "From", "To", "Verdict",
    ]);
    for case in comparisons {
        let changes = [
            case.change_pct,
            case.interval_pct.map(|ends| ends[0]),
            case.interval_pct.map(|ends| ends[1]),
        ];
        let names = [
            case.op.clone(),
            case.dtype.into(),
            case.shape.to_string(),
            case.kernel.into(),
            figure(case.old_us, 2),
            figure(case.new_us, 2),
        ];
        table.push(
            names
                .into_iter()
                .chain(
                    changes
                        .map(|change| change.map_or("-".into(), |change| format!("{change:+.1}%"))),
                )
                .chain([case.verdict.into()]),
        );
    }
    match flags.output.format {
        Format::Json => files::print_json(
            &serde_json::json!({"threshold_pct": 100.0 * flags.threshold, "warnings": warnings, "cases": comparisons}),
        ),
        Format::Csv => terminal::print_exactly(&table.csv()),
        format => terminal::print_exactly(&table.for_people(format)),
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
