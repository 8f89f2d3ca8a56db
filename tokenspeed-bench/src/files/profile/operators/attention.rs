//! Attention: PyTorch's own, and that of the package flash-attn.

use tokenspeed_kernel::shape;

use super::{Inputs, Tensor, Translation, call};

const PAGED: &str = "attention with one query is replayed on a paged cache";
const MASKED: &str = "attention with a mask, or with no record of is_causal, is replayed as causal over all its keys";
const EVEN_LENGTHS: &str = "packed sequences are replayed with one of the longest length, and the other tokens spread evenly";

/// Which arguments an operator has where, after q, k and v.
#[derive(Clone, Copy, Default)]
struct Signature {
    /// Whether q is `[batch, heads, tokens, head_dim]`, and not `[batch, tokens, heads, head_dim]`.
    has_heads_first: bool,
    is_causal: usize,
    scale: usize,
    mask: Option<usize>,
    window_left: Option<usize>,
}

pub fn translate(name: &str, inputs: &Inputs) -> Translation {
    let pytorchs = |mask, is_causal, scale| Signature {
        has_heads_first: true,
        is_causal,
        scale,
        mask,
        window_left: None,
    };
    let flash_attns = |scale: usize| Signature {
        scale,
        is_causal: scale + 1,
        window_left: Some(scale + 2),
        ..Signature::default()
    };
    let signature = match name {
        "aten::scaled_dot_product_attention" => pytorchs(Some(3), 5, 6),
        "aten::_scaled_dot_product_attention_math" => pytorchs(Some(3), 5, 7),
        "aten::_scaled_dot_product_flash_attention" => pytorchs(None, 4, 6),
        "aten::_scaled_dot_product_flash_attention_for_cpu" => pytorchs(Some(5), 4, 6),
        "aten::_scaled_dot_product_efficient_attention" => pytorchs(Some(3), 6, 7),
        "aten::_scaled_dot_product_cudnn_attention" => pytorchs(Some(3), 6, 8),
        "flash_attn::_flash_attn_forward" => flash_attns(4),
        "flash_attn::_flash_attn_varlen_forward" => return packed(inputs, flash_attns(8)),
        _ => return None,
    };
    batched(inputs, signature)
}

fn batched(inputs: &Inputs, signature: Signature) -> Translation {
    let tokens_first = |index| {
        let tensor = inputs
            .tensor(index)
            .filter(|tensor| tensor.dims.len() == 4)?;
        Some(match signature.has_heads_first {
            true => tensor.transposed(1, 2),
            false => tensor,
        })
    };
    let [q, k, v] = [tokens_first(0)?, tokens_first(1)?, tokens_first(2)?];
    let lengths = Lengths {
        batch: q.dims[0],
        total_q: q.dims[0] * q.dims[1],
        longest_q: q.dims[1],
        longest_k: k.dims[1],
    };
    attention([q, k, v], lengths, inputs, signature)
}

/// The further arguments are `cu_seqlens` and the longest length, each of q and of k.
fn packed(inputs: &Inputs, signature: Signature) -> Translation {
    let tokens = |index| inputs.tensor(index).filter(|tensor| tensor.dims.len() == 3);
    let [q, k, v] = [tokens(0)?, tokens(1)?, tokens(2)?];
    if q.dims[0] != k.dims[0] {
        return Some(Err("the trace lacks the lengths of its keys"));
    }
    let longest = inputs.number(5)? as u64;
    let lengths = Lengths {
        batch: inputs.tensor(3)?.elements() - 1,
        total_q: q.dims[0],
        longest_q: longest,
        longest_k: longest,
    };
    let is_uneven = lengths.batch.saturating_mul(longest) != lengths.total_q;
    let translation = attention([q, k, v], lengths, inputs, signature)?;
    Some(translation.map(|call| call.assuming(is_uneven, EVEN_LENGTHS)))
}

struct Lengths {
    batch: u64,
    total_q: u64,
    longest_q: u64,
    longest_k: u64,
}

/// Each tensor ends in `[heads, head_dim]`.
fn attention(
    [q, k, v]: [Tensor; 3],
    lengths: Lengths,
    inputs: &Inputs,
    signature: Signature,
) -> Translation {
    let head_dim = q.columns();
    if v.columns() != head_dim {
        return Some(Err("its values and keys differ in head size"));
    }
    let heads = |tensor: &Tensor| tensor.dims[tensor.dims.len() - 2];
    let mut shape = shape!(
        num_q_heads = heads(&q),
        num_kv_heads = heads(&k),
        head_dim = head_dim
    );
    let window_left = signature.window_left.and_then(|index| inputs.number(index));
    if let Some(window_left) = window_left.filter(|keys| *keys >= 0.0) {
        shape.set("window", (window_left + 1.0) as u64);
    }
    let scale = inputs.number(signature.scale);
    let is_usual = |scale: f64| (scale * (head_dim as f64).sqrt() - 1.0).abs() < 1e-6;
    if !scale.is_none_or(is_usual) {
        shape.set("scale", true);
    }

    let has_mask = signature
        .mask
        .is_some_and(|index| inputs.tensor(index).is_some());
    if lengths.longest_q == 1 {
        let shape = shape
            .with("batch", lengths.batch)
            .with("seq_len", lengths.longest_k);
        let decode = call("attention.decode", &q, shape).assuming(true, PAGED);
        return Some(Ok(decode.assuming(has_mask, MASKED)));
    }
    let is_causal = inputs.flag(signature.is_causal);
    if lengths.longest_q != lengths.longest_k {
        return Some(Err("it has several queries, and another number of keys"));
    } else if is_causal == Some(false) && !has_mask {
        return Some(Err("it is not causal"));
    }
    let shape = shape
        .with("batch_size", lengths.batch)
        .with("total_q", lengths.total_q)
        .with("max_seqlen", lengths.longest_q);
    let prefill = call("attention.mha_prefill", &q, shape)
        .with_option("strided", [&q, &k, &v].into_iter().any(Tensor::is_strided))
        .assuming(is_causal != Some(true), MASKED);
    Some(Ok(prefill))
}
