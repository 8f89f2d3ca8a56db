//! Hard scores, values and sinks, which are the same for every op.

use crate::{
    DType, Draft, Error, Result,
    ops::{
        attention::{Heads, generated::Attention},
        hard_values::{exponents_of, multiply_rows, require, row_factors},
    },
};

/// The loud element of each key in the regime of shifted scores. Every dtype holds it exactly.
const LOUD_KEY: f64 = 256.0;
/// The most that a normal draw can be multiplied by in fp8.
const LOUD_FP8_KEY: f64 = 32.0;

/// The element of each query and key that makes their score large.
pub(super) struct Loud {
    heads: Heads,
    pub element: usize,
    /// What a normal draw of that element is multiplied by in the regime of spread scores.
    pub factor: f64,
}

impl Loud {
    pub fn of<O: Attention>(draft: &Draft<'_>) -> Result<Self> {
        let heads = O::heads_of(&draft.problem().shape)?;
        let is_fp8 = draft.dtype_of(O::KEYS)? == DType::F8E4M3;
        Ok(Self {
            heads,
            // Were it a value too, it would make the output large.
            element: if O::values_are_in_keys() {
                heads.value_dim
            } else {
                0
            },
            factor: if is_fp8 { LOUD_FP8_KEY } else { LOUD_KEY },
        })
    }

    /// Makes each query's score of a key whose loud element is `key` one of `scores`, in turn.
    fn aim_queries(&self, draft: &mut Draft<'_>, key: f64, scores: &[f64]) -> Result<()> {
        let scale = fix_scale(draft, self.heads.scale)?;
        let queries = draft.values("q")?.chunks_exact_mut(self.heads.dim);
        for (query, score) in queries.zip(scores.iter().cycle()) {
            query[self.element] = score / (scale * key);
        }
        Ok(())
    }

    fn change_keys<O: Attention>(
        &self,
        draft: &mut Draft<'_>,
        change: impl Fn(f64) -> f64,
    ) -> Result<()> {
        for key in draft.values(O::KEYS)?.chunks_exact_mut(self.heads.dim) {
            key[self.element] = change(key[self.element]);
        }
        Ok(())
    }
}

/// Sets the scale if the problem has one, so that scores of a known size can be made. Returns it.
fn fix_scale(draft: &mut Draft<'_>, usual: f32) -> Result<f64> {
    let scale = usual * draft.uniform(0.3, 0.9) as f32;
    match draft.set_scalar("scale", scale) {
        Ok(()) => Ok(scale.into()),
        Err(Error::Unsupported(_)) => Ok(usual.into()),
        Err(error) => Err(error),
    }
}

/// The values of each head of each token.
fn value_rows<'a, O: Attention>(
    draft: &'a mut Draft<'_>,
) -> Result<impl Iterator<Item = &'a mut [f64]>> {
    let heads = O::heads_of(&draft.problem().shape)?;
    let pitch = if O::values_are_in_keys() {
        heads.dim
    } else {
        heads.value_dim
    };
    let rows = draft.values(O::VALUES)?.chunks_exact_mut(pitch);
    Ok(rows.map(move |row| &mut row[..heads.value_dim]))
}

/// Under a sharp softmax an output is nearly one value. Were that near zero, the weights that
/// underflow in fp16 would be its whole error.
fn keep_values_from_zero<O: Attention>(draft: &mut Draft<'_>) -> Result<()> {
    for value in value_rows::<O>(draft)?.flatten() {
        *value += 0.5f64.copysign(*value);
    }
    Ok(())
}

/// All scores of a query share a large offset, which a right softmax ignores.
pub(super) fn shift_scores<O: Attention>(draft: &mut Draft<'_>) -> Result<()> {
    /// Sharpens the softmax, so that an output stands well clear of its tolerance.
    const SHARPNESS: f64 = 4.0;
    multiply_rows(draft, "q", &[SHARPNESS])?;
    let loud = Loud::of::<O>(draft)?;
    let offsets = [-1.2e4, 1.2e4, -1.2e5, 200.0, 1.2e5, -200.0, -3e4];
    loud.aim_queries(draft, LOUD_KEY, &offsets)?;
    loud.change_keys::<O>(draft, |_| LOUD_KEY)?;
    keep_values_from_zero::<O>(draft)
}

/// A query's scores are tens of thousands apart, so a key that is masked by adding to its score can
/// still win, and a running maximum leaps.
pub(super) fn spread_scores<O: Attention>(draft: &mut Draft<'_>) -> Result<()> {
    let loud = Loud::of::<O>(draft)?;
    loud.aim_queries(draft, loud.factor, &[2e4, -2e4, 1e4])?;
    loud.change_keys::<O>(draft, |draw| draw * loud.factor)?;
    keep_values_from_zero::<O>(draft)
}

/// Each element of a head has a size of its own.
pub(super) fn spread_values<O: Attention>(draft: &mut Draft<'_>) -> Result<()> {
    let heads = O::heads_of(&draft.problem().shape)?;
    let exponents = exponents_of(draft.dtype_of(O::VALUES)?);
    let factors = row_factors(draft, heads.value_dim, exponents);
    for row in value_rows::<O>(draft)? {
        for (value, factor) in row.iter_mut().zip(&factors) {
            *value *= factor;
        }
    }

    // Values that are keys too must not make the scores large.
    if O::values_are_in_keys() {
        for query in draft.values("q")?.chunks_exact_mut(heads.dim) {
            for (element, factor) in query.iter_mut().zip(&factors) {
                *element /= factor.max(1.0);
            }
        }
    }
    Ok(())
}

/// The cap of real models, and scores that reach it.
pub(super) fn usual_cap(draft: &mut Draft<'_>) -> Result<()> {
    const SHARPNESS: f64 = 8.0;
    let cap = [30f32, 50.0][draft.below(2)];
    draft.set_scalar("logit_cap", cap)?;
    multiply_rows(draft, "q", &[SHARPNESS])
}

/// Sinks whose exponentials overflow, vanish or are zero.
pub(super) fn far_sinks(draft: &mut Draft<'_>) -> Result<()> {
    const SINKS: [f64; 6] = [f64::NEG_INFINITY, 200.0, -200.0, 0.0, 15.0, -3e4];
    require(draft.operand("sinks").is_some())?;
    let first = draft.below(SINKS.len());
    let far = SINKS.into_iter().cycle().skip(first);
    for (sink, far) in draft.values("sinks")?.iter_mut().zip(far) {
        *sink = far;
    }
    Ok(())
}
