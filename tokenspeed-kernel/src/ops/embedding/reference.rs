//! `embedding.rope` in f64.

use rayon::prelude::*;

use crate::{
    Expected, Inputs, Result,
    ops::define::{FP32_ROUNDING, indices_in},
};

pub(super) fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let k = rotated(inputs, "k")?;
    let mut outputs = vec![rotated(inputs, "q")?];
    if let Ok(v) = inputs.get("v") {
        let v = Expected::within_roundings("v", v.to_f64()?, 0);
        outputs.push(cached(inputs, "k_cache", &k)?);
        outputs.push(cached(inputs, "v_cache", &v)?);
    }
    outputs.push(k);
    Ok(outputs)
}

/// The heads of `role` after their rotation.
fn rotated(inputs: &Inputs<'_>, role: &'static str) -> Result<Expected> {
    let heads = inputs.get(role)?;
    let heads_per_token = heads.dims()[1];
    let head_size = inputs.size("head_size")?;
    let rotary_dim = inputs.size("rotary_dim")?;
    let is_interleaved: bool = inputs.scalar("interleaved")?;
    let positions = indices_in(inputs.get("positions")?)?;
    let table = inputs.get("cos_sin")?.to_f64()?;

    let half = rotary_dim / 2;
    let mut values = heads.to_f64()?;
    let mut errors = vec![0.0; values.len()];
    let mut intermediate_errors = vec![0.0; values.len()];
    let dtype = heads.dtype();
    let each_head = values
        .par_chunks_mut(head_size)
        .zip(errors.par_chunks_mut(head_size))
        .zip(intermediate_errors.par_chunks_mut(head_size));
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
                for (at, own, partner) in [(first, x * cos, -y * sin), (second, y * cos, x * sin)] {
                    values[at] = own + partner;
                    errors[at] = (2.0 * FP32_ROUNDING * (own.abs() + partner.abs())) as f32;
                    let of_rounded_products =
                        dtype.rounding_error(own) + dtype.rounding_error(partner);
                    intermediate_errors[at] = of_rounded_products as f32;
                }
            }
        });
    Ok(Expected::new(role, values, errors).with_intermediate_errors(intermediate_errors))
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
