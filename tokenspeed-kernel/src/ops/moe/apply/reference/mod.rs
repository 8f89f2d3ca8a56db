//! `moe.apply` in f64, and how far from it a right kernel may be.
//!
//! The worst case of thousands of rounded activations would admit real bugs. So each value carries
//! the variance of its error, which random weights keep independent of the others'. A kernel may be
//! six standard deviations away.

mod gpu;
mod host;
mod noise;

use std::collections::BTreeMap;

use rayon::prelude::*;

use self::noise::{DEVIATIONS, Noisy, Share};
use super::swiglu::Swiglu;
use crate::{Expected, Inputs, Result};

/// By expert, and then by token.
type Shares = BTreeMap<usize, BTreeMap<usize, Share>>;

fn shares(inputs: &Inputs<'_>) -> Result<Shares> {
    let experts = 0.0..inputs.size("experts")? as f64;
    let top_k = inputs.size("top_k")?;
    let ids = inputs.get("topk_ids")?.to_f64()?;
    let weights = inputs.get("topk_weights")?.to_f64()?;
    let mut shares = Shares::new();
    for (at, (id, weight)) in ids.into_iter().zip(weights).enumerate() {
        if experts.contains(&id) {
            let of_expert = shares.entry(id as usize).or_default();
            let share = of_expert.entry(at / top_k).or_default();
            share.weight += weight;
            share.magnitude += weight.abs();
        }
    }
    Ok(shares)
}

pub(super) fn expected(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let limit: Option<f32> = inputs.scalar("swiglu_limit")?;
    let swiglu = Swiglu {
        alpha: inputs.scalar("swiglu_alpha")?,
        beta: inputs.scalar("swiglu_beta")?,
        limit: limit.unwrap_or(f32::INFINITY),
        is_interleaved: inputs.scalar("interleaved")?,
        intermediate: inputs.size("intermediate")?,
    };
    let shares = shares(inputs)?;
    let sums = match inputs.device().id().is_cuda() {
        true => gpu::sums(inputs, &swiglu, &shares)?,
        false => host::sums(inputs, &swiglu, &shares)?,
    };

    let error = |variance: f64| (DEVIATIONS * variance.sqrt()) as f32;
    let values = sums.par_iter().map(|sum| sum.value).collect();
    let errors = sums.par_iter().map(|sum| error(sum.strict)).collect();
    let of_intermediates = sums
        .par_iter()
        .map(|sum| error(sum.common) - error(sum.strict));
    let out = Expected::new("out", values, errors);
    Ok(vec![
        out.with_intermediate_errors(of_intermediates.collect()),
    ])
}
