//! The result of one case, as it is shown, saved and compared.

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{Cost, DeviceInfo, Shape, Tolerance};

use crate::{Bound, Case, Roofline, Status, Task, Timing, Verdict, stats};

/// What became of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// It ran and was right.
    Passed,
    /// It ran and was not checked.
    Unverified,
    /// It ran and was wrong.
    Wrong,
    /// It returned an error, panicked, crashed or hung.
    Error,
    /// It cannot run the problem.
    Skipped,
}

impl Outcome {
    /// Its word in tables.
    pub fn label(self) -> &'static str {
        match self {
            Self::Passed => "PASS",
            Self::Unverified => "unverified",
            Self::Wrong => "FAIL",
            Self::Error => "ERROR",
            Self::Skipped => "skipped",
        }
    }

    /// Whether it makes the run fail.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Wrong | Self::Error)
    }
}

/// Where a case ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Environment {
    /// The card's or processor's name. Unknown in an export.
    pub device: Option<String>,
    /// Such as `nvidia:9.0`.
    pub platform: String,
    /// The GPU driver's version.
    pub driver: Option<String>,
}

impl Environment {
    pub(crate) fn of(device: &DeviceInfo, driver: Option<String>) -> Self {
        Self {
            device: Some(device.name.clone()),
            platform: device.platform(),
            driver,
        }
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.platform.starts_with("cpu")
    }

    /// The device, or the platform where that is all that is known.
    pub(crate) fn name(&self) -> &str {
        self.device.as_deref().unwrap_or(&self.platform)
    }
}

/// A case's times in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub min: f64,
    pub max: f64,
    pub count: usize,
}

/// Everything that is known about one case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The kernel's name, and `@config` if one was asked of it.
    pub kernel: String,
    /// The kernel's solution.
    pub solution: String,
    /// The op's family.
    pub family: String,
    /// The op's mode.
    pub mode: String,
    /// PyTorch's name for the problem's dtype.
    pub dtype: String,
    /// The problem's shape.
    pub shape: Shape,
    /// What became of the case.
    pub outcome: Outcome,
    /// Why it was skipped, or its error.
    pub reason: Option<String>,
    /// Whether its rivals are compared with it.
    pub is_baseline: bool,
    /// Where it ran.
    pub environment: Environment,
    /// When it finished, in ISO 8601.
    pub timestamp: String,
    /// The problem's operations and bytes.
    pub cost: Option<Cost>,
    /// The device's ceilings.
    pub roofline: Option<Roofline>,
    /// The check's findings.
    pub verdict: Option<Verdict>,
    /// An export has these and no samples.
    pub(crate) latency: Option<Latency>,
    /// Its samples. A wrong kernel has them too.
    pub timing: Option<Timing>,
}

impl CaseResult {
    /// The results of a finished task: fastest first, then those that are not ranked.
    ///
    /// The baseline is the ranked kernel with the tag `baseline`, or else that of lowest priority.
    pub fn of_task(task: &Task, device: &DeviceInfo) -> Vec<Self> {
        let mut results: Vec<_> = task
            .cases
            .iter()
            .map(|case| Self::of_case(task, case, device))
            .collect();
        let ranked = task
            .cases
            .iter()
            .zip(&mut results)
            .filter(|(case, result)| case.config.is_none() && result.median_us().is_some());
        if let Some((_, baseline)) = ranked.min_by_key(|(case, _)| {
            (
                !case.kernel.tags().contains(&"baseline"),
                case.kernel.priority(),
            )
        }) {
            baseline.is_baseline = true;
        }
        let time = |result: &Self| result.median_us().unwrap_or(f64::INFINITY);
        results.sort_by(|a, b| time(a).total_cmp(&time(b)).then(a.outcome.cmp(&b.outcome)));
        results
    }

    fn of_case(task: &Task, case: &Case, device: &DeviceInfo) -> Self {
        let verdict = case.components.try_get::<Verdict>();
        let timing = case.components.try_get::<Timing>();
        let (outcome, reason) = match (&case.status, &verdict, &timing) {
            (Status::Skipped(reason), ..) => (Outcome::Skipped, Some(reason.clone())),
            (Status::Failed(reason), ..) => (Outcome::Error, Some(reason.clone())),
            (_, Err(error), _) | (.., Err(error)) => (Outcome::Error, Some(error.to_string())),
            (_, Ok(Some(verdict)), _) if verdict.passed() => (Outcome::Passed, None),
            (_, Ok(Some(_)), _) => (Outcome::Wrong, None),
            (_, Ok(None), _) => (Outcome::Unverified, None),
        };
        let verdict = verdict.ok().flatten();
        let timing = timing.ok().flatten();
        let timing = timing.filter(|timing| reason.is_none() && !timing.samples_us.is_empty());
        let latency = timing.as_ref().map(|timing| {
            let [p50, p90, p99, min, max] =
                [50.0, 90.0, 99.0, 0.0, 100.0].map(|p| timing.percentile(p));
            Latency {
                p50,
                p90,
                p99,
                min,
                max,
                count: timing.samples_us.len(),
            }
        });
        Self {
            kernel: case.label(),
            solution: case.kernel.solution().into(),
            family: task.op.family().into(),
            mode: task.op.mode().into(),
            dtype: task.problem.dtype.torch_name().into(),
            shape: task.problem.shape.clone(),
            outcome,
            reason,
            is_baseline: false,
            environment: task
                .components
                .get()
                .unwrap_or_else(|| Environment::of(device, None)),
            timestamp: humantime::format_rfc3339_micros(std::time::SystemTime::now())
                .to_string()
                .replace('Z', "+00:00"),
            cost: task
                .op
                .cost(&task.problem)
                .ok()
                .filter(|cost| (cost.flops + cost.bytes).is_finite()),
            roofline: task.components.get(),
            verdict,
            latency,
            timing,
        }
    }

    /// The outcome's label, with what qualifies it.
    pub(crate) fn verdict_label(&self) -> String {
        let mut label = self.outcome.label().to_owned();
        if self.outcome == Outcome::Passed && self.tolerance() == Some(Tolerance::Common) {
            label += ", common tolerance";
        }
        if self.is_above_limit() {
            label += ", above limit";
        }
        label
    }

    /// Why a kernel that ran is not ranked, as the words after its name.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        match self.outcome {
            Outcome::Wrong => Some("gives a wrong result"),
            Outcome::Error => Some("fails"),
            _ if self.is_above_limit() => Some("is faster than the hardware allows"),
            _ => None,
        }
    }

    pub(crate) fn tolerance(&self) -> Option<Tolerance> {
        self.verdict.as_ref().map(|verdict| verdict.tolerance)
    }

    /// `family.mode`.
    pub fn op(&self) -> String {
        format!("{}.{}", self.family, self.mode)
    }

    /// The short name of the dtype, where it has one.
    pub(crate) fn short_dtype(&self) -> &str {
        self.dtype
            .parse()
            .map_or(&self.dtype, |dtype: tokenspeed_kernel::DType| dtype.name())
    }

    /// `None` unless the case may be ranked.
    pub(crate) fn ranked_latency(&self) -> Option<Latency> {
        self.claimed_latency().filter(|_| !self.is_above_limit())
    }

    /// The times of a case that was not found wrong.
    pub(crate) fn claimed_latency(&self) -> Option<Latency> {
        self.latency
            .filter(|_| matches!(self.outcome, Outcome::Passed | Outcome::Unverified))
    }

    /// The median in microseconds. A kernel that is wrong or [above the limit](Self::is_above_limit)
    /// has none: it is not ranked.
    pub fn median_us(&self) -> Option<f64> {
        self.ranked_latency().map(|latency| latency.p50)
    }

    /// 10¹² FLOP/s at the median.
    pub fn tflops(&self) -> Option<f64> {
        Some(self.cost?.flops / self.median_us()? / 1e6)
            .filter(|rate| rate.is_finite() && *rate > 0.0)
    }

    /// 10⁹ bytes per second at the median.
    pub fn gb_per_s(&self) -> Option<f64> {
        Some(self.cost?.bytes / self.median_us()? / 1e3)
            .filter(|rate| rate.is_finite() && *rate > 0.0)
    }

    /// The share of the device's limit that it reaches, and which limit that is. `None` if the
    /// limit may be an arithmetic ceiling that is unknown.
    pub fn share_of_limit(&self) -> Option<(f64, Bound)> {
        let (limit_us, bound) = self.roofline?.known_limit(self.cost?)?;
        Some((limit_us / self.median_us()?, bound))
    }

    /// The problem's microseconds at the ceiling that bounds it, if that is known.
    pub(crate) fn floor_us(&self) -> Option<f64> {
        let (limit_us, _) = self.roofline?.known_limit(self.cost?)?;
        Some(limit_us).filter(|time| time.is_finite() && *time >= 0.0)
    }

    /// Whether it ran on a cold cache faster than the hardware allows.
    pub fn is_above_limit(&self) -> bool {
        let is_cold = self
            .timing
            .as_ref()
            .is_some_and(|timing| timing.cache == crate::Cache::Cold);
        is_cold
            && self
                .claimed_latency()
                .zip(self.roofline)
                .is_some_and(|(latency, roofline)| latency.p50 < roofline.impossible_below_us)
    }

    /// As [`Timing::noise`]. For an export the spread is taken from its 90th percentile.
    pub(crate) fn noise(&self) -> Option<f64> {
        let Latency {
            p50, p90, count, ..
        } = self.ranked_latency()?;
        let timing = self
            .timing
            .as_ref()
            .filter(|timing| !timing.samples_us.is_empty());
        Some(timing.map_or_else(
            || stats::median_noise(p50, (p90 - p50).max(0.0) / 1.282, count),
            Timing::noise,
        ))
    }
}
