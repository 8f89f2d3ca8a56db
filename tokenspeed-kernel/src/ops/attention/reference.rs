//! Attention in f64, and how far from it a right kernel may be.
//!
//! Tensor cores take the weights p in the inputs' dtype, so each may be off by one rounding u. The
//! errors have random signs, and add up to at most 4u·‖p·v‖, and 4u·‖p‖·|out| through the sum that
//! divides. To that comes fp32's error in the scores and in the sums, as a share of Σ p·|v| + |out|.

use rayon::prelude::*;

use super::Heads;
use crate::{
    DType, Device, Expected, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    launch::addresses,
    ops::{define::FP32_ROUNDING, doubles::Doubles},
};

/// `MAX_DIM` of reference.cu.
const MAX_DIM_ON_GPU: usize = 256;

/// 4u for the weights of `dtype`.
fn weight_error(dtype: DType) -> f64 {
    4.0 * dtype.rounding_error(1.0)
}

/// Query `i` sees the tokens of `k` and `v` that `rows[spans[i][0]..spans[i][1]]` names.
pub(super) fn expected(
    device: &Device,
    heads: Heads,
    tensors: [&Tensor; 3],
    rows: &[i32],
    spans: &[[i32; 2]],
) -> Result<Expected> {
    if device.id().is_cuda() && heads.dim <= MAX_DIM_ON_GPU && !rows.is_empty() {
        return on_gpu(device, heads, tensors, rows, spans);
    }
    let ([q, k, v], dim) = (tensors.map(Tensor::to_f32), heads.dim);
    let (q, k, v, weight_error) = (q?, k?, v?, weight_error(tensors[0].dtype()));
    let one_head = |(index, query): (usize, &[f32])| {
        let ([first, end], kv_head) = (spans[index / heads.q], index % heads.q / heads.group());
        let starts = rows[first as usize..end as usize]
            .iter()
            .map(|&row| (row as usize * heads.kv + kv_head) * dim);
        let pairs: Vec<_> = starts
            .map(|start| (&k[start..][..dim], &v[start..][..dim]))
            .collect();
        attend(query, &pairs, heads.scale.into(), weight_error)
    };
    let (values, errors) = q
        .par_chunks(dim)
        .enumerate()
        .flat_map_iter(one_head)
        .unzip();
    Ok(Expected::new("out", values, errors))
}

/// Each element of one head's output, and its bound.
fn attend(
    query: &[f32],
    keys_and_values: &[(&[f32], &[f32])],
    scale: f64,
    weight_error: f64,
) -> Vec<(f64, f32)> {
    let mut widest_score = 0f64;
    let score = |(key, _): &(&[f32], _)| {
        let products = query
            .iter()
            .zip(*key)
            .map(|(&q, &k)| scale * f64::from(q) * f64::from(k));
        let (sum, magnitude) = products.fold((0.0, 0.0), |(sum, magnitude), product| {
            (sum + product, magnitude + product.abs())
        });
        widest_score = widest_score.max(magnitude);
        sum
    };
    let scores: Vec<f64> = keys_and_values.iter().map(score).collect();
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    let (mut sums, mut squared_weights) = (vec![[0.0; 3]; query.len()], 0.0);
    for (score, (_, values)) in scores.iter().zip(keys_and_values) {
        let weight = (score - top).exp() / total;
        squared_weights += weight * weight;
        for ([sum, magnitude, squares], &value) in sums.iter_mut().zip(*values) {
            let term = weight * f64::from(value);
            (*sum, *magnitude, *squares) =
                (*sum + term, *magnitude + term.abs(), *squares + term * term);
        }
    }
    let roundings =
        ((query.len() as f64).sqrt() + 8.0) * widest_score + (scores.len() as f64).sqrt() + 16.0;
    let bounded = |[sum, magnitude, squares]: [f64; 3]| {
        let from_weights = weight_error * (squares.sqrt() + squared_weights.sqrt() * sum.abs());
        (
            sum,
            (from_weights + roundings * FP32_ROUNDING * (magnitude + sum.abs())) as f32,
        )
    };
    sums.into_iter().map(bounded).collect()
}

fn on_gpu(
    device: &Device,
    heads: Heads,
    [q, k, v]: [&Tensor; 3],
    rows: &[i32],
    spans: &[[i32; 2]],
) -> Result<Expected> {
    static MODULE: Module = embed_ptx!("attention_reference", sm_80);
    let upload = |indices: &[i32]| Tensor::from_slice(device, indices, &[indices.len()]);
    let (rows, spans, stream) = (
        upload(rows)?,
        upload(spans.as_flattened())?,
        device.stream()?,
    );
    let (values, errors) = (
        Doubles::zeros(device, q.len())?,
        Tensor::zeros(device, DType::F32, &[q.len()])?,
    );
    let addresses = addresses(device, [q, k, v, &rows, &spans, &values.0, &errors])?;
    let (function, launch) = (
        MODULE.function(stream, &format!("reference_attention_{}", q.dtype()))?,
        Launch::new(q.len() / heads.dim, 32),
    );
    let (sizes, factors) = (
        [heads.q, heads.kv, heads.dim].map(|size| size as i32),
        [heads.scale.into(), weight_error(q.dtype())],
    );
    // SAFETY: the arguments match reference.cu, and the op made the indices from valid operands.
    unsafe { function.launch(stream, launch, &[&addresses, &sizes, &factors]) }?;
    Ok(Expected::new("out", values.to_vec()?, errors.to_vec()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_those_worked_by_hand() {
        let [(value, error)] = attend(
            &[2.0],
            &[(&[0.0], &[4.0]), (&[0.5], &[8.0])],
            3f64.ln(),
            0.0,
        )[..] else {
            panic!()
        };
        assert!(
            (value - 7.0).abs() < 1e-12 && error < 3e-5,
            "{value} ± {error}"
        );
        assert_eq!(attend(&[2.0], &[], 1.0, 0.1), [(0.0, 0.0)]);
    }
}
