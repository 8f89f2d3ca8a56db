//! How far two times may differ without a cause.

use crate::{CaseResult, Timer, stats};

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
/// A kernel that beats a rival by less than this and their samples' noise may only have been lucky.
const LEAST_GAIN: f64 = 0.02;

/// Whether one of two rivals in a run may be the faster only by luck.
pub fn may_be_luck(speedup: f64, [first_noise, second_noise]: [f64; 2]) -> bool {
    speedup < stats::doubt(&[LEAST_GAIN, first_noise, second_noise])
}

/// An export does not name its timer, and gets the one that Python uses.
pub fn timer(result: &CaseResult) -> Timer {
    match &result.timing {
        Some(timing) => timing.timer,
        None if result.environment.is_cpu() => Timer::Wall,
        None => Timer::Events,
    }
}

/// By what share of itself the median may differ in another run.
pub fn drift(result: &CaseResult, median_us: f64) -> f64 {
    let step = STEP_US.iter().find(|(known, _)| *known == timer(result));
    match step {
        Some((_, step_us)) => DRIFT_ON_DEVICE_CLOCK.max(step_us / median_us),
        None => DRIFT_ON_HOST_CLOCK,
    }
}

/// The ratio of the medians of two runs, and the factor by which it may be off either way.
pub fn ratio(old: &CaseResult, new: &CaseResult) -> Option<(f64, f64)> {
    let before = old.ranked_latency()?;
    let after = new.ranked_latency()?;
    let ratio = after.p50 / before.p50;
    let drift = drift(old, before.p50).max(drift(new, after.p50));

    // A host's noise only adds time. If the fastest calls moved as well, it does not explain the change.
    let fastest_moved = (after.min / before.min).ln() * ratio.ln().signum() > drift.ln_1p();
    let doubt = if drift == DRIFT_ON_HOST_CLOCK && fastest_moved {
        stats::doubt(&[drift])
    } else {
        stats::doubt(&[drift, old.noise()?, new.noise()?])
    };
    Some((ratio, doubt))
}
