//! What a table cannot say: why a case failed, and what qualifies its figures.

use tokenspeed_kernel::{DeviceInfo, Tolerance};

use crate::{CaseResult, Clocks, Verdict, app::program_name, plugins::verify::large};

pub fn notes<'a>(
    results: impl IntoIterator<Item = &'a CaseResult>,
    device: &DeviceInfo,
) -> Vec<String> {
    let mut notes = Vec::new();
    for result in results {
        let name = &result.kernel;
        if let Some(reason) = &result.reason {
            notes.extend(reason_lines(
                &format!("{} {name}", result.outcome.label()),
                reason,
            ));
        }
        if let Some(verdict) = result.verdict.as_ref().filter(|verdict| !verdict.passed()) {
            notes.push(format!("FAIL {name}, on {}:", verdict.check));
            notes.extend(failure_details(result, device));
        }
        let skipped_checks = result.verdict.iter().flat_map(|it| &it.skipped_checks);
        notes.extend(skipped_checks.map(|check| format!("{name}: {check}")));
        if let Some(timing) = result
            .timing
            .as_ref()
            .filter(|_| result.median_us().is_some())
        {
            notes.extend(timing.notes.iter().map(|note| format!("{name}: {note}")));
            let throttling = timing.clocks.as_ref().and_then(throttling);
            notes.extend(throttling.map(|note| format!("{name}: {note}")));
        }
        if let Some(latency) = result.claimed_latency().filter(|_| result.is_above_limit()) {
            notes.push(format!(
                "{name}: {:.2} us is faster than the hardware allows on a cold cache, and is not ranked; it skips work, or the op's cost is wrong",
                latency.p50
            ));
        }
    }
    notes
}

fn throttling(clocks: &Clocks) -> Option<String> {
    let reasons = Vec::from_iter(clocks.throttling.iter().cloned()).join(", ");
    match clocks.lowest_sm_mhz {
        _ if reasons.is_empty() => None,
        Clocks::UNKNOWN_MHZ => Some(format!("the card throttled: {reasons}")),
        mhz => Some(format!("the card throttled, to {mhz} MHz: {reasons}")),
    }
}

/// A compiler's or an assertion's message keeps its lines. They are indented, so that none passes for a note of its own.
pub fn reason_lines(subject: &str, reason: &str) -> Vec<String> {
    let mut lines = reason
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| line.replace('\t', " "));
    let first = format!("{subject}: {}", lines.next().unwrap_or_default());
    [first]
        .into_iter()
        .chain(lines.map(|line| format!("  {line}")))
        .collect()
}

pub fn failure_details(result: &CaseResult, device: &DeviceInfo) -> Vec<String> {
    let Some(verdict) = result.verdict.as_ref().filter(|verdict| !verdict.passed()) else {
        return Vec::new();
    };
    let mut lines = verdict.findings();
    if verdict.may_be_chance() {
        lines.push(
            "one element missed narrowly, which rounding can cause by chance in so large an \
             output: try another --seed"
                .into(),
        );
    }
    if verdict.is_near_miss() {
        lines.push(
            "a near miss: if the kernel rounds an intermediate to the input's dtype, give \
             --tolerance common or declare `tolerance = \"common\"`"
                .into(),
        );
    }
    let rerun = rerun_command(result, verdict, device);
    lines.push(format!("seed {}; reproduce with: {rerun}", verdict.seed));
    lines.iter().map(|line| format!("  {line}")).collect()
}

fn rerun_command(result: &CaseResult, verdict: &Verdict, device: &DeviceInfo) -> String {
    let mut words = vec![program_name().display().to_string()];
    // A kernel that goes wrong only after many calls needs the timed run to show it.
    let came_late = verdict.check.contains("later") || verdict.check.contains("timed");
    if result.timing.is_none() || !came_late {
        words.push("verify".into());
    }
    words.push(match result.kernel.split_once('@') {
        Some((kernel, _)) => format!("{kernel} --configs"),
        None => result.kernel.clone(),
    });
    words.push(format!(
        "--device {} --dtype {}",
        device.id,
        result.short_dtype()
    ));
    let shape = result.shape.to_string().replace(' ', "");
    words.push(format!("--shapes {shape} --seed {}", verdict.seed));
    match verdict.regime.as_deref() {
        Some(large::REGIME) => words.push("--large".into()),
        Some(regime) => words.push(format!("--regimes {regime}")),
        None => {}
    }
    if verdict.tolerance == Tolerance::Common {
        words.push("--tolerance common".into());
    }
    words.join(" ")
}
