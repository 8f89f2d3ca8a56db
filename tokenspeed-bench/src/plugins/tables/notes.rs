//! What a table cannot say: why a case failed, and what qualifies its figures.

use tokenspeed_kernel::DeviceInfo;

use crate::{CaseResult, Clocks};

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
        if let Some(timing) = result
            .timing
            .as_ref()
            .filter(|_| result.median_us().is_some())
        {
            notes.extend(timing.notes.iter().map(|note| format!("{name}: {note}")));
            let throttling = timing.clocks.as_ref().and_then(throttling);
            notes.extend(throttling.map(|note| format!("{name}: {note}")));
        }
        if result.is_above_limit() {
            notes.push(format!(
                "{name}: faster than the hardware allows on a cold cache; it skips work, or the op's cost is wrong"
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
    let (kernel, config) = result
        .kernel
        .split_once('@')
        .map_or((result.kernel.as_str(), ""), |(kernel, _)| {
            (kernel, " --configs")
        });
    // A kernel that goes wrong only after many calls needs the timed run to show it.
    let command = if result.timing.is_some() && verdict.check.contains("later") {
        ""
    } else {
        " verify"
    };
    let program = std::env::args_os().next().unwrap_or_default();
    let (shape, seed) = (result.shape.to_string().replace(' ', ""), verdict.seed);
    let rerun = format!(
        "{}{command} {kernel}{config} --device {} --dtype {} --shapes {shape} --seed {seed}",
        program.display(),
        device.id,
        result.short_dtype()
    );
    verdict
        .findings()
        .into_iter()
        .chain([format!("seed {seed}; reproduce with: {rerun}")])
        .map(|line| format!("  {line}"))
        .collect()
}
