//! The reference of attention: which tokens each query sees, and then its softmax in f64.

mod gpu;
mod softmax;
mod visible;

pub(super) use visible::{packed_reference, paged_reference};

use rayon::prelude::*;

use super::Heads;
use crate::{Expected, Inputs, Result, Tensor};
use softmax::{Bounded, Softmax};

/// Query `i` sees the keys and values of `tokens[spans[i][0]..spans[i][1]]`.
#[derive(Default)]
struct Visible {
    tokens: Vec<i32>,
    spans: Vec<[i32; 2]>,
}

/// `roles` are those of the keys and of the values.
fn expected(
    inputs: &Inputs<'_>,
    heads: Heads,
    roles: [&str; 2],
    visible: &Visible,
) -> Result<Vec<Expected>> {
    let tensors = [
        inputs.get("q")?,
        inputs.get(roles[0])?,
        inputs.get(roles[1])?,
    ];
    let shape = &inputs.problem().shape;
    if inputs.device().id().is_cuda() && gpu::takes(&heads, shape, visible) {
        return Ok(vec![gpu::expected(
            inputs.device(),
            heads,
            tensors,
            visible,
        )?]);
    }

    let (out, lse): (Vec<_>, Vec<_>) = on_host(inputs, heads, tensors, visible)?;
    let is_capped = heads.logit_cap.is_some();
    let mut outputs = vec![gather("out", out.iter().flatten(), is_capped)];
    if shape.flag("lse") {
        outputs.push(gather("lse", lse.iter(), is_capped));
    }
    Ok(outputs)
}

fn gather<'a>(
    role: &'static str,
    elements: impl Iterator<Item = &'a Bounded> + Clone,
    is_capped: bool,
) -> Expected {
    let (values, errors) = elements.clone().map(|it| (it.value, it.error)).unzip();
    let expected = Expected::new(role, values, errors);
    if !is_capped {
        return expected;
    }
    expected.with_intermediate_errors(elements.map(|it| it.tanh_error).collect())
}

/// For each head of each query, its output and its LSE.
fn on_host(
    inputs: &Inputs<'_>,
    heads: Heads,
    [q, k, v]: [&Tensor; 3],
    visible: &Visible,
) -> Result<(Vec<Vec<Bounded>>, Vec<Bounded>)> {
    let cache_scale = |name| match inputs.problem().shape.flag(name) {
        true => inputs.scalar::<f32>(name).map(f64::from),
        false => Ok(1.0),
    };
    let softmax = Softmax {
        scale: f64::from(heads.scale) * cache_scale("k_scale")?,
        value_scale: cache_scale("v_scale")?,
        logit_cap: heads.logit_cap.map(f64::from),
        value_dim: heads.value_dim,
        dtype: q.dtype(),
    };
    let sinks = inputs.get("sinks").ok().map(Tensor::to_f64).transpose()?;
    let value_pitch = v.dims().last().copied().unwrap_or(heads.value_dim);
    let queries = q.to_f32()?;
    let keys = k.to_f32()?;
    let values = v.to_f32()?;

    let one_head = |(index, query): (usize, &[f32])| {
        let head = index % heads.q;
        let [first, end] = visible.spans[index / heads.q];
        let key_and_value = |&token: &i32| {
            let row = token as usize * heads.kv + head / heads.group();
            let key = &keys[row * heads.dim..][..heads.dim];
            (key, &values[row * value_pitch..][..heads.value_dim])
        };
        let tokens = &visible.tokens[first as usize..end as usize];
        let pairs = Vec::from_iter(tokens.iter().map(key_and_value));
        softmax.attend(query, &pairs, sinks.as_ref().map(|sinks| sinks[head]))
    };
    Ok(queries
        .par_chunks(heads.dim)
        .enumerate()
        .map(one_head)
        .unzip())
}
