//! `embedding.rope` in f64.

use std::borrow::Cow;

use rayon::prelude::*;

use crate::{
    DType, Expected, Inputs, Result,
    ops::define::{FP32_ROUNDING, LARGEST_FP8, indices_in, rmsnorm_roundings},
};

pub(super) fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let k = rotated(inputs, normed(inputs, "k", "k_weight")?)?;
    let mut outputs = vec![rotated(inputs, normed(inputs, "q", "q_weight")?)?];
    if let Ok(v) = inputs.get("v") {
        let mut stored_k = Cow::Borrowed(&k);
        let mut stored_v = Expected::within_roundings("v", v.to_f64()?, 0);
        if inputs.scalar("fp8_cache")? {
            // A kernel may take the key before or after its rounding to the dtype.
            quantize(
                stored_k.to_mut(),
                inputs.scalar("k_scale")?,
                Some(v.dtype()),
            );
            quantize(&mut stored_v, inputs.scalar("v_scale")?, None);
        }
        outputs.push(cached(inputs, "k_cache", &stored_k)?);
        outputs.push(cached(inputs, "v_cache", &stored_v)?);
    }
    outputs.push(k);
    Ok(outputs)
}

/// The heads of `role`, after their norm if the problem has one.
fn normed(inputs: &Inputs<'_>, role: &'static str, weight_role: &str) -> Result<Expected> {
    let mut values = inputs.get(role)?.to_f64()?;
    let mut intermediate_errors = vec![0.0; values.len()];
    let Ok(weights) = inputs.get(weight_role) else {
        let exact = Expected::within_roundings(role, values, 0);
        return Ok(exact.with_intermediate_errors(intermediate_errors));
    };
    let dtype = weights.dtype();
    let weights = weights.to_f64()?;
    let eps = f64::from(inputs.scalar::<f32>("norm_eps")?);
    let offset = f64::from(inputs.scalar::<bool>("norm_offset")?);

    let heads = values.par_chunks_mut(weights.len());
    let heads = heads.zip(intermediate_errors.par_chunks_mut(weights.len()));
    heads.for_each(|(head, intermediate_errors)| {
        let mean_square = head.iter().map(|value| value * value).sum::<f64>() / head.len() as f64;
        let root = (mean_square + eps).sqrt();
        for ((value, weight), error) in head.iter_mut().zip(&weights).zip(intermediate_errors) {
            let factor = weight + offset;
            // Hugging Face's rounds the head before it meets the weight, and after.
            let first_rounding = dtype.rounding_error(*value / root) * factor.abs();
            *value *= factor / root;
            *error = (first_rounding + dtype.rounding_error(value.abs() + first_rounding)) as f32;
        }
    });
    let roundings = rmsnorm_roundings(weights.len());
    let normed = Expected::within_roundings(role, values, roundings);
    Ok(normed.with_intermediate_errors(intermediate_errors))
}

/// The heads after their rotation, which also mixes their errors.
fn rotated(inputs: &Inputs<'_>, mut heads: Expected) -> Result<Expected> {
    let heads_per_token = inputs.get(heads.role)?.dims()[1];
    let dtype = inputs.problem().dtype;
    let head_size = inputs.size("head_size")?;
    let rotary_dim = inputs.size("rotary_dim")?;
    let is_interleaved: bool = inputs.scalar("interleaved")?;
    let positions = indices_in(inputs.get("positions")?)?;
    let table = inputs.get("cos_sin")?.to_f64()?;

    let half = rotary_dim / 2;
    let each_head = heads
        .values
        .par_chunks_mut(head_size)
        .zip(heads.arithmetic_errors.par_chunks_mut(head_size))
        .zip(heads.intermediate_errors.par_chunks_mut(head_size));
    each_head
        .enumerate()
        .for_each(|(head, ((values, errors), intermediate_errors))| {
            let angles = &table[positions[head / heads_per_token] as usize * rotary_dim..];
            for pair in 0..half {
                let first = if is_interleaved { 2 * pair } else { pair };
                let second = first + if is_interleaved { 1 } else { half };
                let x = values[first];
                let y = values[second];
                let cos = angles[pair];
                let sin = angles[half + pair];
                for errors in [&mut *errors, &mut *intermediate_errors] {
                    let [of_x, of_y] = [errors[first], errors[second]].map(f64::from);
                    errors[first] = (of_x * cos.abs() + of_y * sin.abs()) as f32;
                    errors[second] = (of_y * cos.abs() + of_x * sin.abs()) as f32;
                }
                for (at, own, partner) in [(first, x * cos, -y * sin), (second, y * cos, x * sin)] {
                    values[at] = own + partner;
                    errors[at] += (2.0 * FP32_ROUNDING * (own.abs() + partner.abs())) as f32;
                    let of_rounded_products =
                        dtype.rounding_error(own) + dtype.rounding_error(partner);
                    intermediate_errors[at] += of_rounded_products as f32;
                }
            }
        });
    Ok(heads)
}

/// Turns heads into what an fp8 cache holds of them, before its rounding.
fn quantize(heads: &mut Expected, scale: f32, rounded_to: Option<DType>) {
    let largest = f64::from(LARGEST_FP8);
    for (value, error) in heads.values.iter_mut().zip(&mut heads.arithmetic_errors) {
        let rounding = rounded_to.map_or(0.0, |dtype| dtype.rounding_error(*value));
        let quotient = *value / f64::from(scale);
        // A division may be a product with a reciprocal.
        let quotient_error = (f64::from(*error) + rounding) / f64::from(scale)
            + 3.0 * FP32_ROUNDING * quotient.abs();
        let is_saturated = quotient.abs() - quotient_error > largest;
        *error = if is_saturated {
            0.0
        } else {
            quotient_error as f32
        };
        *value = quotient.clamp(-largest, largest);
    }
    for error in &mut heads.intermediate_errors {
        *error /= scale;
    }
}

/// The cache of `role` with the tokens of `stored` in their slots.
fn cached(inputs: &Inputs<'_>, role: &'static str, stored: &Expected) -> Result<Expected> {
    let mut cache = Expected::within_roundings(role, inputs.get(role)?.to_f64()?, 0);
    if !stored.intermediate_errors.is_empty() {
        cache.intermediate_errors = vec![0.0; cache.values.len()];
    }
    let slots = indices_in(inputs.get("slots")?)?;
    let width = stored.values.len() / slots.len();
    for (token, slot) in slots.into_iter().enumerate() {
        let Ok(slot) = usize::try_from(slot) else {
            continue;
        };
        let from = token * width..(token + 1) * width;
        let to = slot * width..(slot + 1) * width;
        cache.values[to.clone()].copy_from_slice(&stored.values[from.clone()]);
        if let Some(errors) = stored.intermediate_errors.get(from.clone()) {
            cache.intermediate_errors[to.clone()].copy_from_slice(errors);
        }
        cache.arithmetic_errors[to].copy_from_slice(&stored.arithmetic_errors[from]);
    }
    Ok(cache)
}
