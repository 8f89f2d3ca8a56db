//! Hard inputs of `gemm.mm_w4`.

use crate::{
    DType, Draft, Regime, Result,
    ops::{
        gemm::regimes::exponents_of_factors,
        hard_values::{make_nan_rows, require, spread_rows},
    },
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("wide_range", wide_range),
    Regime::new("nan_rows", nan_rows),
    Regime::new("uneven_groups", uneven_groups),
    Regime::new("far_zero_points", far_zero_points),
];

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    // In fp16, a scale of 1/8 stays normal, and the sums of a long K finite.
    let (of_a, of_scales) = match draft.problem().dtype {
        DType::F16 => (-14..=0, -10..=0),
        _ => (-40..=40, -40..=40),
    };
    let of_a = exponents_of_factors(draft, of_a);
    let of_scales = exponents_of_factors(draft, of_scales);
    spread_rows(draft, "a", draft.size("M")?, of_a)?;
    spread_rows(draft, "scales", draft.size("N")?, of_scales)
}

fn nan_rows(draft: &mut Draft<'_>) -> Result<()> {
    make_nan_rows(draft, "a", draft.size("M")?)
}

/// The groups of a row differ in size, and those of int4 in sign, as GGUF's do.
fn uneven_groups(draft: &mut Draft<'_>) -> Result<()> {
    let groups = draft.values("scales")?.len();
    spread_rows(draft, "scales", groups, -10..=1)?;
    if draft.dtype_of("scales")? != DType::F8E8M0 {
        for scale in draft.values("scales")?.iter_mut().step_by(3) {
            *scale = -*scale;
        }
    }
    Ok(())
}

/// A group whose weights all lie far to one side of zero.
fn far_zero_points(draft: &mut Draft<'_>) -> Result<()> {
    require(draft.operand("zero_points").is_some())?;
    let extremes = [i8::MAX, i8::MIN, i8::MAX - 2].into_iter().cycle();
    for (point, extreme) in draft.values("zero_points")?.iter_mut().zip(extremes) {
        *point = extreme.into();
    }
    // The sums then still fit fp16.
    spread_rows(draft, "scales", 1, -4..=-4)
}
