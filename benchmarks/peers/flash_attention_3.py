"""FlashAttention-3 as a rival, from the wheel `fa3-fwd`. That is built without fp16, windows and paged caches.

Its decode multiplies the values past a sequence's end by 0, so it fails the regime `nan_in_unused_slots`.
"""

from typing import Any

from _peer import is_even_batch, library, softmax_scale, tensors, torch

from tokenspeed_rs import Op, Unsupported, kernel

fa3 = library("fa3_fwd_interface", "fa3-fwd")

HEAD_DIM_ALIGNMENT = 8
MAX_HEAD_DIM = 256
OWN_CHOICE_OF_SPLITS = 0


def attend(op: Op, q: Any, k: Any, v: Any, out: Any, **options: object) -> None:
    head_dim = op.shape["head_dim"]
    if head_dim % HEAD_DIM_ALIGNMENT or head_dim > MAX_HEAD_DIM:
        raise Unsupported(f"needs a head size that is a multiple of {HEAD_DIM_ALIGNMENT}, up to {MAX_HEAD_DIM}")
    # Its public functions cannot write to a given output.
    forward = fa3.fa3_fwd_cuda.fwd
    forward(q, k, v, out=out, softmax_scale=softmax_scale(op), num_splits=OWN_CHOICE_OF_SPLITS, **options)


@kernel(family="attention", mode="mha_prefill", dtypes=["bf16"], device="cuda", supports=["scale"])
def fa3_prefill(op: Op) -> None:
    packed = tensors(op.q, op.k, op.v, op.out)
    longest = op.shape["max_seqlen"]
    if is_even_batch(op):
        attend(op, *(torch.unflatten(tensor, 0, (-1, longest)) for tensor in packed), is_causal=True)
        return
    [starts] = tensors(op.cu_seqlens)
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    attend(op, *packed, is_causal=True, **lengths)


@kernel(family="attention", mode="decode", dtypes=["bf16"], device="cuda", supports=["scale"])
def fa3_decode(op: Op) -> None:
    q, k_cache, v_cache, page_table, lengths, out = tensors(
        op.q, op.k_cache, op.v_cache, op.page_table, op.seq_lens, op.out
    )
    if page_table.shape[1] > 1:
        raise Unsupported("needs each sequence in one page: set page_size to seq_len")
    attend(op, q[:, None], k_cache, v_cache, out[:, None], seqused_k=lengths, kv_batch_idx=page_table.view(-1))
