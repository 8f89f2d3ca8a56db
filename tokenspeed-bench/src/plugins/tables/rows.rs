//! A row of figures per case.

use crate::{
    Bound, CaseResult, Outcome,
    table::{Table, figure},
};

const FIGURES: [&str; 8] = [
    "p50 (us)",
    "p90 (us)",
    "p99 (us)",
    "TFLOPs",
    "GB/s",
    "vs baseline",
    "Of limit",
    "Verdict",
];

fn bound_name(bound: Bound) -> &'static str {
    if bound == Bound::Memory {
        "memory"
    } else {
        "arithmetic"
    }
}

/// The three percentiles, TFLOPs and GB/s.
fn speeds(result: &CaseResult) -> [Option<f64>; 5] {
    let latency = result.ranked_latency();
    [
        latency.map(|it| it.p50),
        latency.map(|it| it.p90),
        latency.map(|it| it.p99),
        result.tflops(),
        result.gb_per_s(),
    ]
}

fn speedup(result: &CaseResult, rivals: &[CaseResult]) -> Option<f64> {
    Some(rivals.iter().find(|rival| rival.is_baseline)?.median_us()? / result.median_us()?)
}

/// The rivals on one problem.
pub fn shape_table(results: &[CaseResult]) -> Table {
    let mut table = Table::new(&[&["Kernel"][..], &FIGURES].concat());
    for result in results
        .iter()
        .filter(|result| result.outcome != Outcome::Skipped)
    {
        let figures = speeds(result);
        let ratio = speedup(result, results).map_or("-".into(), |ratio| format!("{ratio:.2}x"));
        let limit = result
            .share_of_limit()
            .map_or("-".into(), |(share, bound)| {
                format!("{:>3.0}% {}", 100.0 * share, bound_name(bound))
            });
        let verdict = result.verdict_label();
        let name = format!(
            "{}{}",
            result.kernel,
            if result.is_baseline && results.len() > 1 {
                " (baseline)"
            } else {
                ""
            }
        );
        table.push(
            [name]
                .into_iter()
                .chain(figures.map(|value| figure(value, 2)))
                .chain([ratio, limit, verdict]),
        );
    }
    table
}

/// Whether two results are of rivals on one problem.
fn share_problem(a: &CaseResult, b: &CaseResult) -> bool {
    (
        &a.family,
        &a.mode,
        &a.dtype,
        &a.shape,
        &a.environment.device,
    ) == (
        &b.family,
        &b.mode,
        &b.dtype,
        &b.shape,
        &b.environment.device,
    )
}

/// One row per case, with unrounded figures.
pub fn flat_table(results: &[CaseResult]) -> Table {
    let mut table = Table::new(&[
        "op",
        "dtype",
        "shape",
        "kernel",
        "solution",
        "outcome",
        "p50_us",
        "p90_us",
        "p99_us",
        "tflops",
        "gb_s",
        "vs_baseline",
        "share_of_limit",
        "bound",
        "timer",
        "cache",
        "device",
        "reason",
        "tolerance",
    ]);
    for rivals in results.chunk_by(share_problem) {
        for result in rivals {
            let (limit, timing) = (result.share_of_limit(), result.timing.as_ref());
            let names = [
                result.op(),
                result.short_dtype().into(),
                result.shape.to_string(),
                result.kernel.clone(),
                result.solution.clone(),
                result.outcome.label().into(),
            ];
            let figures = speeds(result)
                .into_iter()
                .chain([speedup(result, rivals), limit.map(|it| it.0)]);
            let rest = [
                limit.map(|it| bound_name(it.1).into()),
                timing.map(|it| it.timer.to_string()),
                timing.map(|it| it.cache.to_string()),
                result.environment.device.clone(),
                result.reason.clone(),
                result
                    .tolerance()
                    .map(|it| format!("{it:?}").to_lowercase()),
            ];
            table.push(
                names
                    .into_iter()
                    .chain(
                        figures
                            .map(|value| value.map(|value| value.to_string()).unwrap_or_default()),
                    )
                    .chain(rest.map(Option::unwrap_or_default)),
            );
        }
    }
    table
}
