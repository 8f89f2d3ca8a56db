//! Comparing every element of an output.

use std::ops::Range;

use rayon::prelude::*;
use tokenspeed_kernel::{DType, Expected, OperandSpec, Tensor, Tolerance};

use super::verdict::{Mismatch, Verdict, WORST_KEPT};

const BLOCK: usize = 1 << 14;

/// `actual` must hold as many elements as `expected`.
pub(super) fn compare(
    spec: &OperandSpec,
    actual: &[u8],
    expected: &Expected,
    tolerance: Tolerance,
) -> Verdict {
    let len = expected.values.len();
    let blocks = (0..len).into_par_iter().step_by(BLOCK);
    let verdicts = blocks.map(|first| {
        compare_block(
            spec,
            actual,
            expected,
            tolerance,
            first..len.min(first + BLOCK),
        )
    });
    verdicts.reduce(Verdict::default, Verdict::merge)
}

fn compare_block(
    spec: &OperandSpec,
    bytes: &[u8],
    expected: &Expected,
    asked: Tolerance,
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
        let intermediate = expected.intermediate_errors.get(index);
        let common = arithmetic + intermediate.map_or(0.0, |&error| error.into());
        let allowed = if asked == Tolerance::Common {
            common
        } else {
            arithmetic
        };
        let with_rounding = |error: f64| error + dtype.rounding_error(exact.abs() + error);
        let tolerance = with_rounding(allowed);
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
            !is_unwritten(dtype, bytes, index) && is_right_non_finite(dtype, actual, exact, allowed)
        };
        if !is_right {
            wrong.push((used, index));
            verdict.near_misses +=
                u64::from(difference.is_finite() && difference <= with_rounding(common));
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

/// An infinity is right where a value within `error` rounds to it, and a NaN where the reference has one.
fn is_right_non_finite(dtype: DType, actual: f64, exact: f64, error: f64) -> bool {
    if exact.is_nan() {
        return actual.is_nan();
    }
    let mut rounded = [0; size_of::<u64>()];
    let farthest = if exact.is_finite() {
        exact + error.copysign(exact)
    } else {
        exact
    };
    dtype.encode_at(farthest, &mut rounded, 0);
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
            Tolerance::Strict,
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
