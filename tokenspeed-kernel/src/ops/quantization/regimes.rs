//! Hard inputs of `quantization.fp8_with_scale`.

use super::Granularity;
use crate::{
    DType, Draft, Regime, Result,
    ops::hard_values::{exponents_of, spread_rows},
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("wide_range", wide_range),
    Regime::new("outliers", outliers),
];

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    let exponents = match draft.problem().dtype {
        DType::F16 => exponents_of(DType::F16),
        // Nothing is multiplied. Below this range the scale would be at its floor.
        _ => -20..=100,
    };
    spread_rows(draft, "x", draft.size("M")?, exponents)
}

/// One negative element sets the scale, at the end of a row or of a group, and the rest are
/// subnormal in fp8.
fn outliers(draft: &mut Draft<'_>) -> Result<()> {
    const OUTLIER: f64 = -30000.0;
    let k = draft.size("K")?;
    let end_of_group = Granularity::GROUP.min(k) - 1;
    for (number, row) in draft.values("x")?.chunks_exact_mut(k).enumerate() {
        row[[k - 1, end_of_group, 0][number % 3]] = OUTLIER;
    }
    Ok(())
}
