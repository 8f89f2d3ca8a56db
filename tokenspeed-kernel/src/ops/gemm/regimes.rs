//! Hard inputs of the products.

use std::ops::RangeInclusive;

use crate::{
    DType, Draft, Regime, Result,
    ops::{
        define::LARGEST_FP8,
        hard_values::{exponents_of, make_nan_rows, spread_rows},
    },
};

const WIDE_RANGE: Regime = Regime::new("wide_range", wide_range);
const NAN_ROWS: Regime = Regime::new("nan_rows", nan_rows);

pub(super) const OF_BMM: &[Regime] = &[WIDE_RANGE, NAN_ROWS];
pub(super) const OF_MM: &[Regime] = &[
    WIDE_RANGE,
    NAN_ROWS,
    Regime::new("other_alpha", other_alpha),
];

/// The rows of a matrix, or of all matrices of a batch.
fn rows_of(draft: &Draft<'_>, size: &str) -> Result<usize> {
    Ok(draft.size("B").unwrap_or(1) * draft.size(size)?)
}

/// SwiGLU multiplies two products, and the result must fit fp32 too.
pub(super) fn exponents_of_factors(
    draft: &Draft<'_>,
    exponents: RangeInclusive<i32>,
) -> RangeInclusive<i32> {
    if draft.problem().shape.flag("swiglu") {
        exponents.start() / 2..=exponents.end() / 2
    } else {
        exponents
    }
}

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    let dtype = draft.problem().dtype;
    let of_a = exponents_of_factors(draft, exponents_of(dtype));
    let mut of_b = of_a.clone();
    if dtype == DType::F16 {
        // A sum of K products of normal draws stays below this, and the result must fit fp16.
        let largest_sum = 8.0 * (draft.size("K")? as f64).sqrt() + 24.0;
        let highest = f16_exponent_left(*of_a.end(), largest_sum);
        of_b = highest.min(*of_b.start())..=highest;
    }
    spread_rows(draft, "a", rows_of(draft, "M")?, of_a)?;
    spread_rows(draft, "b", rows_of(draft, "N")?, of_b)?;

    if dtype == DType::F8E4M3 {
        draft.values("a")?[0] = f64::from(LARGEST_FP8);
        draft.values("b")?[0] = -f64::from(LARGEST_FP8);
        for role in ["a_scales", "b_scales"] {
            let rows = draft.operand(role).map_or(1, |scales| scales.dims[0]);
            spread_rows(draft, role, rows, -20..=12)?;
        }
    }
    Ok(())
}

/// The highest power of two that may still multiply `value · 2^exponent` in fp16.
fn f16_exponent_left(exponent: i32, value: f64) -> i32 {
    crate::f16::MAX_EXP - 1 - exponent - value.log2().ceil() as i32
}

fn nan_rows(draft: &mut Draft<'_>) -> Result<()> {
    make_nan_rows(draft, "a", rows_of(draft, "M")?)
}

fn other_alpha(draft: &mut Draft<'_>) -> Result<()> {
    let alpha = draft.uniform(-4.0, -1.1);
    draft.set_scalar("alpha", alpha as f32)
}
