//! Hard inputs of attention. Those of the scores and values are the same for decode and prefill.

mod decode;
mod prefill;

pub(super) use decode::REGIMES as OF_DECODE;
pub(super) use prefill::REGIMES as OF_PREFILL;

use super::heads::usual_scale;
use crate::{
    Draft, Result,
    ops::hard_values::{exponents_of, row_factors},
};

/// The first element of each key in the regimes of scores. Every dtype holds it exactly.
const LOUD_KEY: f64 = 256.0;

/// Sets the scale, so that scores of a known size can be made, and returns it.
fn fix_scale(draft: &mut Draft<'_>) -> Result<f64> {
    let usual = usual_scale(draft.size("head_dim")?);
    if !draft.problem().shape.flag("scale") {
        return Ok(usual.into());
    }
    let scale = usual * draft.uniform(0.3, 0.9) as f32;
    draft.set_scalar("scale", scale)?;
    Ok(scale.into())
}

/// Makes each query's score of a [`LOUD_KEY`] one of `scores`, in turn.
fn aim_queries(draft: &mut Draft<'_>, scores: &[f64]) -> Result<()> {
    let scale = fix_scale(draft)?;
    let dim = draft.size("head_dim")?;
    let queries = draft.values("q")?.chunks_exact_mut(dim);
    for (query, score) in queries.zip(scores.iter().cycle()) {
        query[0] = score / (scale * LOUD_KEY);
    }
    Ok(())
}

/// Under a sharp softmax an output is nearly one value. Were that near zero, the weights that
/// underflow in fp16 would be its whole error.
fn keep_values_from_zero(draft: &mut Draft<'_>, values: &str) -> Result<()> {
    for value in draft.values(values)? {
        *value += 0.5f64.copysign(*value);
    }
    Ok(())
}

/// All scores of a query share a large offset, which a right softmax ignores.
fn shift_scores(draft: &mut Draft<'_>, keys: &str, values: &str) -> Result<()> {
    /// Sharpens the softmax, so that an output stands well clear of its tolerance.
    const SHARPNESS: f64 = 4.0;
    for element in draft.values("q")? {
        *element *= SHARPNESS;
    }
    aim_queries(draft, &[-1.2e4, 1.2e4, -1.2e5, 200.0, 1.2e5, -200.0, -3e4])?;
    let dim = draft.size("head_dim")?;
    for key in draft.values(keys)?.chunks_exact_mut(dim) {
        key[0] = LOUD_KEY;
    }
    keep_values_from_zero(draft, values)
}

/// A query's scores are tens of thousands apart, so a key that is masked by adding to its score can
/// still win, and a running maximum leaps.
fn spread_scores(draft: &mut Draft<'_>, keys: &str, values: &str) -> Result<()> {
    aim_queries(draft, &[2e4, -2e4, 1e4])?;
    let dim = draft.size("head_dim")?;
    for key in draft.values(keys)?.chunks_exact_mut(dim) {
        key[0] *= LOUD_KEY;
    }
    keep_values_from_zero(draft, values)
}

/// Each element of a head has a size of its own.
fn spread_values(draft: &mut Draft<'_>, values: &str) -> Result<()> {
    let exponents = exponents_of(draft.problem().dtype);
    let factors = row_factors(draft, draft.size("head_dim")?, exponents);
    for (value, factor) in draft.values(values)?.iter_mut().zip(factors.iter().cycle()) {
        *value *= factor;
    }
    Ok(())
}
