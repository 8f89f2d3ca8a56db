//! Whether a kernel is right, and the evidence.

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::Tolerance;

pub(super) const WORST_KEPT: usize = 5;

/// One element that is outside its tolerance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// The output that it is in.
    pub role: String,
    /// Its index in each dimension.
    pub coordinates: Vec<usize>,
    /// What the kernel gave: a number, `NaN`, `inf` or `unwritten`.
    pub actual: String,
    /// What the reference gave.
    pub expected: String,
    /// Its error over its tolerance; `f64::MAX` if that is not finite.
    pub excess: f64,
}

/// Whether a kernel is right on one problem. The figures cover the finite elements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Elements compared.
    pub elements: u64,
    /// Those outside their tolerance.
    pub mismatches: u64,
    /// The worst few of them, worst first.
    pub worst: Vec<Mismatch>,
    /// What else the kernel did wrong, such as writing outside its output.
    pub faults: Vec<String>,
    /// The largest |actual − expected|.
    pub max_abs_diff: f64,
    /// The largest such difference over |expected| + 10⁻¹².
    pub max_rel_diff: f64,
    /// The mean difference.
    pub mean_abs_diff: f64,
    /// The largest difference over its tolerance, in any check: at most 1 for a right kernel.
    pub tolerance_used: f64,
    /// The seed of the inputs.
    pub seed: u64,
    /// Which check gave this verdict.
    pub check: String,
    /// The regime of that check's inputs; `None` for the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub regime: Option<String>,
    /// The regimes that were checked, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub regimes_run: Vec<String>,
    /// Each check that was asked for and could not be made, with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped_checks: Vec<String>,
    /// The tolerance that it was judged by.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tolerance: Tolerance,
    /// The mismatches that [`Tolerance::Common`] would admit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub near_misses: u64,
}

impl Verdict {
    /// Whether nothing was wrong.
    pub fn passed(&self) -> bool {
        self.mismatches == 0 && self.faults.is_empty()
    }

    /// Whether this check failed, and would have passed by [`Tolerance::Common`].
    pub fn is_near_miss(&self) -> bool {
        self.faults.is_empty() && self.mismatches > 0 && self.near_misses == self.mismatches
    }

    /// Whether one element among very many failed, and only just. A tolerance of six standard
    /// deviations does that to a right kernel about once in 10¹⁰ elements. It is still a failure.
    pub(crate) fn may_be_chance(&self) -> bool {
        const MIN_ELEMENTS: u64 = 1_000_000;
        /// Of normal errors beyond 6 deviations, about one in forty is beyond 6.6.
        const MAX_EXCESS: f64 = 1.1;
        let is_narrow = self.worst.iter().all(|worst| worst.excess <= MAX_EXCESS);
        let is_lone = self.faults.is_empty() && self.mismatches == 1;
        is_lone && is_narrow && self.elements >= MIN_ELEMENTS
    }

    /// What was wrong, one finding per line.
    pub fn findings(&self) -> Vec<String> {
        let count = format!(
            "{} of {} elements are wrong",
            self.mismatches, self.elements
        );
        let worst = self.worst.iter().map(
            |Mismatch {
                 role,
                 coordinates,
                 actual,
                 expected,
                 ..
             }| { format!("{role}{coordinates:?} is {actual}, expected {expected}") },
        );
        self.faults
            .iter()
            .cloned()
            .chain((self.mismatches > 0).then_some(count))
            .chain(worst)
            .collect()
    }

    /// The verdict after one more check: the first that failed, or else the closest to failing
    /// on the usual inputs. Differences in a regime say little, as its values may have any size.
    pub(crate) fn followed_by(self, later: Self) -> Self {
        let regimes_run = [&self.regimes_run[..], &later.regimes_run].concat();
        let skipped_checks = [&self.skipped_checks[..], &later.skipped_checks].concat();
        let tolerance_used = self.tolerance_used.max(later.tolerance_used);
        let is_closer = later.regime.is_none() && later.tolerance_used > self.tolerance_used;
        let is_worse = !later.passed() || is_closer;
        let kept = if self.passed() && is_worse {
            later
        } else {
            self
        };
        Self {
            regimes_run,
            skipped_checks,
            tolerance_used,
            ..kept
        }
    }

    /// The verdict of two parts of one call's outputs.
    pub(super) fn merge(mut self, other: Self) -> Self {
        let elements = self.elements + other.elements;
        self.mean_abs_diff += (other.mean_abs_diff - self.mean_abs_diff)
            * (other.elements as f64 / elements.max(1) as f64);
        self.elements = elements;
        self.mismatches += other.mismatches;
        self.near_misses += other.near_misses;
        self.max_abs_diff = self.max_abs_diff.max(other.max_abs_diff);
        self.max_rel_diff = self.max_rel_diff.max(other.max_rel_diff);
        self.tolerance_used = self.tolerance_used.max(other.tolerance_used);
        self.worst.extend(other.worst);
        self.worst.sort_by(|a, b| b.excess.total_cmp(&a.excess));
        self.worst.truncate(WORST_KEPT);
        self
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_excesses(elements: u64, excesses: &[f64]) -> Verdict {
        let mismatch = |&excess: &f64| Mismatch {
            role: "out".into(),
            coordinates: vec![0],
            actual: "1".into(),
            expected: "0".into(),
            excess,
        };
        Verdict {
            elements,
            mismatches: excesses.len() as u64,
            worst: excesses.iter().map(mismatch).collect(),
            ..Verdict::default()
        }
    }

    #[test]
    fn only_a_lone_narrow_miss_in_a_large_output_may_be_chance_and_it_still_fails() {
        const LARGE: u64 = 4587 * 4096;
        let by_chance = with_excesses(LARGE, &[1.005]);
        assert!(by_chance.may_be_chance() && !by_chance.passed());

        let with_fault = Verdict {
            faults: vec!["wrote past out".into()],
            ..by_chance
        };
        for verdict in [
            with_fault,
            with_excesses(LARGE, &[]),
            with_excesses(LARGE, &[1.005, 1.001]),
            with_excesses(LARGE, &[1.5]),
            with_excesses(4096, &[1.005]),
        ] {
            assert!(!verdict.may_be_chance(), "{verdict:?}");
        }
    }
}
