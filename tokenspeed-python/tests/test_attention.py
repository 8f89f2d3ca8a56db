"""The attention ops as a server chains them, against PyTorch on whole sequences."""

import torch
from torch.nn import functional

from tokenspeed_rs import ops

PAGE_SIZE = 4


def indices(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).float()


def test_chunks_and_drafts_on_an_fp8_cache_give_the_whole_prefill() -> None:
    torch.manual_seed(0)
    tokens = 16
    q, k, v = torch.randn(tokens, 4, 8), torch.randn(tokens, 2, 8), torch.randn(tokens, 2, 8)
    table = indices(2, 0, 3, 1)[None]
    positions = torch.arange(tokens)
    slots = table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    k_cache, v_cache = (torch.zeros(4, PAGE_SIZE, 2, 8, dtype=torch.float8_e4m3fn) for _ in "kv")
    fp8 = {"fp8_cache": True, "k_scale": 0.25, "v_scale": 0.5}

    weight = torch.randn(8)
    normed_k = functional.rms_norm(k, [8], weight, 1e-6)
    no_turn = torch.tensor([1.0, 0.0]).repeat_interleave(4).repeat(tokens, 1)
    write = {"v": v, "slots": slots, "k_cache": k_cache, "v_cache": v_cache}
    ops.embedding.rope(q, k, positions, no_turn, q_weight=weight, k_weight=weight, **write, **fp8)
    torch.testing.assert_close(k, normed_k)
    stored_k = (k / 0.25).to(torch.float8_e4m3fn).float() * 0.25
    stored_v = (v / 0.5).to(torch.float8_e4m3fn).float() * 0.5

    out = torch.empty_like(q)
    for start, end in [(0, 7), (7, 12)]:
        chunk = (q[start:end], indices(0, end - start), k_cache, v_cache, table, indices(end), out[start:end])
        ops.attention.mha_extend_with_kvcache(*chunk, max_seqlen_q=7, max_seqlen_k=tokens, is_causal=True, **fp8)
    ops.attention.decode(q[12:15], k_cache, v_cache, table, indices(15), out[12:15], 15, max_seqlen_q=3, **fp8)
    ops.attention.decode(q[15:], k_cache, v_cache, table, indices(16), out[15:], 16, **fp8)
    torch.testing.assert_close(out, causal(q, stored_k, stored_v))


def test_an_mla_prefix_merges_with_its_chunk_and_decode_absorbs_the_projections() -> None:
    torch.manual_seed(0)
    heads, rank, plain, rotated, scale = 3, 16, 8, 4, 0.3
    latents, shared_keys = torch.randn(12, rank), torch.randn(12, rotated)
    to_keys, to_values = torch.randn(heads, rank, plain) / 4, torch.randn(heads, rank, 6) / 4
    q = torch.randn(12, heads, plain + rotated)
    k = torch.cat([torch.einsum("tr,hrd->thd", latents, to_keys), shared_keys[:, None].expand(-1, heads, -1)], -1)
    v = torch.einsum("tr,hrd->thd", latents, to_values).contiguous()
    expected = causal(q, k, v, scale)[7:]

    parts = []
    for keys, non_causal in [(slice(0, 7), True), (slice(7, 12), False)]:
        count = keys.stop - keys.start
        out, lse = torch.empty(5, heads, 6), torch.empty(5, heads)
        operands = (q[7:], k[keys], v[keys], indices(0, 5), indices(0, count), out)
        ops.attention.mla_prefill(*operands, 5, count, scale, non_causal=non_causal, lse=lse)
        parts += [out, lse]
    merged, _ = ops.attention.attn_merge_state(*parts, out=torch.empty(5, heads, 6), lse=torch.empty(5, heads))
    torch.testing.assert_close(merged, expected)

    absorbed = torch.cat([torch.einsum("thd,hrd->thr", q[7:, :, :plain], to_keys), q[7:, :, plain:]], -1)
    cache = torch.cat([latents, shared_keys], -1).view(3, PAGE_SIZE, 1, rank + rotated)
    operands = (absorbed[None], cache, indices(0, 1, 2)[None], indices(12), torch.empty(1, 5, heads, rank))
    out = ops.attention.mla_decode_with_kvcache(*operands, qk_rope_head_dim=rotated, max_seqlen_k=12, scale=scale)
    torch.testing.assert_close(torch.einsum("thr,hrd->thd", out[0], to_values), expected)
