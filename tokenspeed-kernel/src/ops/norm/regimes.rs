//! Hard inputs of `norm.rmsnorm`.

use std::ops::RangeInclusive;

use crate::{
    Draft, Regime, Result,
    ops::hard_values::{exponents_of, make_nan_rows, multiply_rows, row_factors, usual_eps},
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("wide_range", wide_range),
    Regime::new("small_eps", small_eps),
    Regime::new("nan_rows", nan_rows),
];

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    resize_rows(draft, exponents_of(draft.problem().dtype))
}

/// The mean squares lie around `eps`, so that its value and its place in the formula both matter.
fn small_eps(draft: &mut Draft<'_>) -> Result<()> {
    let eps = usual_eps(draft);
    draft.set_scalar("eps", eps)?;
    let root_exponent = eps.sqrt().log2() as i32;
    resize_rows(draft, root_exponent - 3..=root_exponent + 1)
}

/// The third row is zeros, as padding is.
fn resize_rows(draft: &mut Draft<'_>, exponents: RangeInclusive<i32>) -> Result<()> {
    let mut factors = row_factors(draft, draft.size("M")?, exponents);
    if let Some(third) = factors.get_mut(2) {
        *third = 0.0;
    }
    if draft.operand("residual").is_some() {
        multiply_rows(draft, "residual", &factors)?;
    }
    multiply_rows(draft, "x", &factors)
}

fn nan_rows(draft: &mut Draft<'_>) -> Result<()> {
    make_nan_rows(draft, "x", draft.size("M")?)
}
