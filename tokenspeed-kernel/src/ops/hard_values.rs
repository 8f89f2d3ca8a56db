//! What the regimes of the built-in ops share.

use std::ops::RangeInclusive;

use crate::{DType, Draft, Error, Result};

/// Powers of two by which normal draws stay finite in `dtype`, and products of two normal in fp32.
pub fn exponents_of(dtype: DType) -> RangeInclusive<i32> {
    match dtype {
        DType::F8E4M3 => -4..=6,
        DType::F16 => -14..=12,
        _ => -40..=40,
    }
}

/// The largest power of two that a float dtype holds.
pub fn largest_power(dtype: DType) -> f64 {
    match dtype {
        DType::F8E4M3 => 256.0,
        DType::F16 => 32768.0,
        _ => 2f64.powi(127),
    }
}

/// A power of two for each row. The first is the highest and the second the lowest, so that a few
/// rows already span the range.
pub fn row_factors(draft: &mut Draft<'_>, rows: usize, exponents: RangeInclusive<i32>) -> Vec<f64> {
    let (lowest, highest) = exponents.into_inner();
    let exponent = |row| match row {
        0 => highest,
        1 => lowest,
        _ => lowest + draft.below((highest - lowest + 1) as usize) as i32,
    };
    (0..rows).map(exponent).map(|it| 2f64.powi(it)).collect()
}

/// Cuts an operand into as many equal parts as there are factors, and multiplies each by its own.
pub fn multiply_rows(draft: &mut Draft<'_>, role: &str, factors: &[f64]) -> Result<()> {
    let values = draft.values(role)?;
    let width = values.len() / factors.len();
    for (row, factor) in values.chunks_exact_mut(width).zip(factors) {
        for value in row {
            *value *= factor;
        }
    }
    Ok(())
}

/// Gives each of an operand's `rows` a size of its own.
pub fn spread_rows(
    draft: &mut Draft<'_>,
    role: &str,
    rows: usize,
    exponents: RangeInclusive<i32>,
) -> Result<()> {
    let factors = row_factors(draft, rows, exponents);
    multiply_rows(draft, role, &factors)
}

/// Every third row is NaN, as a padding token's may be. That must not reach its neighbours.
pub fn make_nan_rows(draft: &mut Draft<'_>, role: &str, rows: usize) -> Result<()> {
    require(rows > 1)?;
    let factor = |row| if row % 3 == 1 { f64::NAN } else { 1.0 };
    multiply_rows(draft, role, &Vec::from_iter((0..rows).map(factor)))
}

/// An `eps` of real models.
pub fn usual_eps(draft: &mut Draft<'_>) -> f32 {
    [1e-5, 1e-6, 1e-8][draft.below(3)]
}

/// A random order of the first `count` integers.
pub fn shuffled(draft: &mut Draft<'_>, count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    for last in (1..count).rev() {
        order.swap(last, draft.below(last + 1));
    }
    order
}

/// Leaves the regime out for a problem that it has nothing to add to.
pub fn require(condition: bool) -> Result<()> {
    match condition {
        true => Ok(()),
        false => Err(Error::unsupported("the regime adds nothing here")),
    }
}
