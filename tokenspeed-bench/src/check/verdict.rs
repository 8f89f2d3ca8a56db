//! Comparing every element of an output.

use std::ops::Range;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{DType, Expected, OperandSpec, Tensor};

const WORST_KEPT: usize = 5;
const BLOCK: usize = 1 << 14;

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
    /// The largest difference over its tolerance: at most 1 for a right kernel.
    pub tolerance_used: f64,
    /// The seed of the inputs.
    pub seed: u64,
    /// Which check gave this verdict.
    pub check: String,
}

impl Verdict {
    /// Whether nothing was wrong.
    pub fn passed(&self) -> bool {
        self.mismatches == 0 && self.faults.is_empty()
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

    pub(super) fn merge(mut self, other: Self) -> Self {
        let elements = self.elements + other.elements;
        self.mean_abs_diff += (other.mean_abs_diff - self.mean_abs_diff)
            * (other.elements as f64 / elements.max(1) as f64);
        self.elements = elements;
        self.mismatches += other.mismatches;
        self.max_abs_diff = self.max_abs_diff.max(other.max_abs_diff);
        self.max_rel_diff = self.max_rel_diff.max(other.max_rel_diff);
        self.tolerance_used = self.tolerance_used.max(other.tolerance_used);
        self.worst.extend(other.worst);
        self.worst.sort_by(|a, b| b.excess.total_cmp(&a.excess));
        self.worst.truncate(WORST_KEPT);
        self
    }
}

/// `actual` must hold as many elements as `expected`.
pub(super) fn compare(spec: &OperandSpec, actual: &[u8], expected: &Expected) -> Verdict {
    let len = expected.values.len();
    let blocks = (0..len).into_par_iter().step_by(BLOCK);
    let verdicts =
        blocks.map(|first| compare_block(spec, actual, expected, first..len.min(first + BLOCK)));
    verdicts.reduce(Verdict::default, Verdict::merge)
}

fn compare_block(
    spec: &OperandSpec,
    bytes: &[u8],
    expected: &Expected,
    indices: Range<usize>,
) -> Verdict {
    let dtype = spec.dtype;
    let mut verdict = Verdict {
        elements: indices.len() as u64,
        ..Verdict::default()
    };
    let mut wrong = Vec::new();
    for index in indices {
        let actual = dtype.decode_at(bytes, index);
        let exact = expected.values[index];
        let arithmetic = f64::from(expected.arithmetic_errors[index]);
        let tolerance = arithmetic + dtype.rounding_error(exact.abs() + arithmetic);
        let difference = (actual - exact).abs();
        let used = if difference == 0.0 {
            0.0
        } else {
            (difference / tolerance).min(f64::MAX)
        };

        let is_right = if difference.is_finite() {
            verdict.max_abs_diff = verdict.max_abs_diff.max(difference);
            verdict.max_rel_diff = verdict.max_rel_diff.max(difference / (exact.abs() + 1e-12));
            verdict.mean_abs_diff += difference;
            verdict.tolerance_used = verdict.tolerance_used.max(used);
            difference <= tolerance
        } else {
            !is_unwritten(dtype, bytes, index) && is_right_non_finite(dtype, actual, exact)
        };
        if !is_right {
            wrong.push((used, index));
        }
    }
    verdict.mismatches = wrong.len() as u64;
    verdict.mean_abs_diff /= verdict.elements as f64;

    wrong.sort_by(|a, b| b.0.total_cmp(&a.0));
    let show = |value: f64| {
        if dtype.is_integer() {
            value.to_string()
        } else {
            (value as f32).to_string()
        }
    };
    verdict.worst.extend(
        wrong
            .into_iter()
            .take(WORST_KEPT)
            .map(|(excess, index)| Mismatch {
                role: spec.role.into(),
                coordinates: coordinates(index, &spec.dims),
                actual: match is_unwritten(dtype, bytes, index) {
                    true => "unwritten".into(),
                    false => show(dtype.decode_at(bytes, index)),
                },
                expected: show(expected.values[index]),
                excess,
            }),
    );
    verdict
}

/// Only a dtype with NaN can tell poison from a result.
fn is_unwritten(dtype: DType, bytes: &[u8], index: usize) -> bool {
    let element = || &bytes[dtype.bytes_of(index)..][..dtype.size()];
    dtype.has_nan() && element().iter().all(|&byte| byte == Tensor::POISON)
}

/// An infinity is right where the exact value rounds to it, and a NaN where the reference has one.
fn is_right_non_finite(dtype: DType, actual: f64, exact: f64) -> bool {
    if exact.is_nan() {
        return actual.is_nan();
    }
    let mut rounded = [0; size_of::<u64>()];
    dtype.encode_at(exact, &mut rounded, 0);
    actual == dtype.decode_at(&rounded, 0)
}

pub(super) fn coordinates(mut index: usize, dims: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; dims.len()];
    for (coordinate, &dim) in coordinates.iter_mut().zip(dims).rev() {
        (*coordinate, index) = (index % dim, index / dim);
    }
    coordinates
}

#[cfg(test)]
mod tests {
    use tokenspeed_kernel::f16;

    use super::*;

    fn judge(actual: f16, exact: f64) -> Verdict {
        let expected = Expected::new("out", vec![0.0, exact], vec![0.0; 2]);
        compare(
            &OperandSpec::output("out", DType::F16, &[1, 2]),
            bytemuck::cast_slice(&[f16::ZERO, actual]),
            &expected,
        )
    }

    #[test]
    fn only_the_nearest_value_passes_when_the_arithmetic_is_exact() {
        assert!(judge(f16::from_f32(1025.0), 1025.4).passed());
        let verdict = judge(f16::from_f32(1026.0), 1025.4);
        assert_eq!(
            verdict.findings(),
            [
                "1 of 2 elements are wrong",
                "out[0, 1] is 1026, expected 1025.4"
            ]
        );
    }

    #[test]
    fn values_that_are_not_finite_pass_only_where_the_reference_has_them() {
        assert!(judge(f16::INFINITY, 1e6).passed() && judge(f16::NAN, f64::NAN).passed());
        for (actual, exact) in [
            (f16::INFINITY, 1.0),
            (f16::NAN, 1.0),
            (f16::ONE, f64::NAN),
            (f16::ONE, f64::INFINITY),
        ] {
            assert!(!judge(actual, exact).passed(), "{actual} for {exact}");
        }
        assert_eq!(
            judge(f16::from_bits(0xffff), f64::NAN).worst[0].actual,
            "unwritten"
        );
    }
}
