//! The output of `verify`.

use tokenspeed_kernel::{DeviceInfo, Tolerance};

use super::notes::{failure_details, reason_lines};
use crate::{CaseResult, Outcome, terminal};

/// Python tokenspeed's numerics lines. A case's number counts the shapes that its kernel has had.
pub fn verify_lines(
    results: &[CaseResult],
    earlier: &[CaseResult],
    device: &DeviceInfo,
    verbose: bool,
) -> String {
    let mut lines = Vec::new();
    for result in results {
        let number = earlier
            .iter()
            .filter(|other| (&other.kernel, &other.dtype) == (&result.kernel, &result.dtype))
            .count();
        let case = format!(
            "{}:{}:{}[{number}] {}",
            result.op(),
            result.dtype,
            result.kernel,
            result.shape
        );
        match (&result.reason, &result.verdict) {
            (Some(_), _) if result.outcome == Outcome::Skipped && !verbose => {}
            (Some(reason), _) => {
                let label = if result.outcome == Outcome::Skipped {
                    "SKIP"
                } else {
                    "ERROR"
                };
                lines.extend(reason_lines(&format!("[{label}] {case}"), reason));
            }
            (None, Some(verdict)) => {
                lines.push(format!("[{}] {case}", result.outcome.label()));
                let [max, relative, mean] = [
                    verdict.max_abs_diff,
                    verdict.max_rel_diff,
                    verdict.mean_abs_diff,
                ]
                .map(scientific);
                let (wrong, total) = (verdict.mismatches, verdict.elements);
                let share = 100.0 * wrong as f64 / total.max(1) as f64;
                let used = if verbose {
                    format!(" tolerance_used={:.3}", verdict.tolerance_used)
                } else {
                    String::new()
                };
                lines.push(format!("  max_abs_diff={max} max_rel_diff={relative} mean_abs_diff={mean} mismatches={wrong}/{total} ({share:.4}%){used}"));
                if verdict.tolerance == Tolerance::Common {
                    lines.push("  judged by the common tolerance".into());
                }
                if verbose && !verdict.regimes_run.is_empty() {
                    lines.push(format!("  regimes: {}", verdict.regimes_run.join(", ")));
                }
                let skipped = verdict.skipped_checks.iter();
                lines.extend(skipped.map(|check| format!("  {check}")));
                lines.extend((!verdict.passed()).then(|| format!("  on {}:", verdict.check)));
                lines.extend(failure_details(result, device));
            }
            (None, None) => {}
        }
    }
    lines
        .iter()
        .map(|line| terminal::plain(line) + "\n")
        .collect()
}

/// As C's `%.6e`.
fn scientific(value: f64) -> String {
    let text = format!("{value:.6e}");
    text.split_once('e')
        .and_then(|(digits, exponent)| {
            Some(format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?))
        })
        .unwrap_or(text)
}
