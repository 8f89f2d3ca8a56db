//! Attention on the CPU. Each kernel only says where its sequences lie, and `tasks` does the rest.

mod blocks;
mod merge;
mod sequences;
mod tasks;

use std::iter::repeat;

use super::{Decode, MhaExtend, MhaPrefill, MlaDecode, MlaPrefill};
use crate::{Device, Result, kernel};
use sequences::{Pages, Sequence, packed_tokens};
use tasks::Inputs;

#[kernel(
    family = "attention",
    mode = "decode",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = [
        "max_seqlen_q", "window", "scale", "logit_cap", "sinks", "lse", "fp8_cache", "k_scale", "v_scale",
        "strided", "page_table_dtype", "seq_lens_dtype",
    ],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_decode(device: &Device, op: Decode<'_>) -> Result<()> {
    let inputs = Inputs {
        sinks: op.sinks().cloned(),
        k_scale: op.k_scale(),
        v_scale: op.v_scale(),
        ..Inputs::new(op.heads(), op.q(), op.k_cache(), op.v_cache())
    };
    let pages = Pages::read(op.page_table(), op.k_cache(), "seq_lens", op.seq_lens())?;
    let sequences = pages.sequences(&inputs.heads, repeat(op.max_seqlen_q()))?;
    inputs.attend(device, &sequences, op.into_outputs())
}

#[kernel(
    family = "attention",
    mode = "mha_extend_with_kvcache",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = [
        "is_causal", "window", "scale", "logit_cap", "sinks", "lse", "fp8_cache", "k_scale", "v_scale",
        "strided", "cu_seqlens_q_dtype", "page_table_dtype", "cache_seqlens_dtype",
    ],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_extend(device: &Device, op: MhaExtend<'_>) -> Result<()> {
    let inputs = Inputs {
        sinks: op.sinks().cloned(),
        k_scale: op.k_scale(),
        v_scale: op.v_scale(),
        ..Inputs::new(op.heads(), op.q(), op.k_cache(), op.v_cache())
    };
    let queries = packed_tokens("cu_seqlens_q", op.cu_seqlens_q(), op.q())?;
    sequences::check_longest("cu_seqlens_q", &queries, "max_seqlen_q", op.max_seqlen_q())?;
    let pages = Pages::read(
        op.page_table(),
        op.k_cache(),
        "cache_seqlens",
        op.cache_seqlens(),
    )?;
    pages.check_longest(op.max_seqlen_k())?;
    let sequences = pages.sequences(&inputs.heads, queries.iter().map(|tokens| tokens.len()))?;
    inputs.attend(device, &sequences, op.into_outputs())
}

#[kernel(
    family = "attention",
    mode = "mha_prefill",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["window", "scale", "logit_cap", "sinks", "lse", "strided", "cu_seqlens_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_prefill(device: &Device, op: MhaPrefill<'_>) -> Result<()> {
    let inputs = Inputs {
        sinks: op.sinks().cloned(),
        ..Inputs::new(op.heads(), op.q(), op.k(), op.v())
    };
    let tokens = packed_tokens("cu_seqlens", op.cu_seqlens(), op.q())?;
    let sequences = Sequence::all_packed(&tokens, &tokens);
    inputs.attend(device, &sequences, op.into_outputs())
}

#[kernel(
    family = "attention",
    mode = "mla_decode_with_kvcache",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["window", "logit_cap", "lse", "strided", "page_table_dtype", "cache_seqlens_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_mla_decode(device: &Device, op: MlaDecode<'_>) -> Result<()> {
    let inputs = Inputs::new(op.heads(), op.q(), op.kv_cache(), op.kv_cache());
    let pages = Pages::read(
        op.page_table(),
        op.kv_cache(),
        "cache_seqlens",
        op.cache_seqlens(),
    )?;
    pages.check_longest(op.max_seqlen_k())?;
    let sequences = pages.sequences(&inputs.heads, repeat(op.q().dims()[1]))?;
    inputs.attend(device, &sequences, op.into_outputs())
}

#[kernel(
    family = "attention",
    mode = "mla_prefill",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["non_causal", "logit_cap", "lse", "strided", "cu_seqlens_q_dtype", "cu_seqlens_kv_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_mla_prefill(device: &Device, op: MlaPrefill<'_>) -> Result<()> {
    let inputs = Inputs::new(op.heads(), op.q(), op.k(), op.v());
    let queries = packed_tokens("cu_seqlens_q", op.cu_seqlens_q(), op.q())?;
    sequences::check_longest("cu_seqlens_q", &queries, "max_seqlen_q", op.max_seqlen_q())?;
    let keys = packed_tokens("cu_seqlens_kv", op.cu_seqlens_kv(), op.k())?;
    sequences::check_longest("cu_seqlens_kv", &keys, "max_seqlen_kv", op.max_seqlen_kv())?;
    let sequences = Sequence::all_packed(&queries, &keys);
    inputs.attend(device, &sequences, op.into_outputs())
}
