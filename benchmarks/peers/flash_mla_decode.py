"""FlashMLA's decode, as a kernel of an op that this file declares: DeepSeek's attention with absorbed weights.

FlashMLA returns a new tensor, so its time includes the copy into `op.out`.
"""

import functools
from typing import Any

from _peer import library, tensors, torch

from tokenspeed_rs import Expected, Op, Unsupported, declare_op, kernel

flash_mla = library("flash_mla", "tokenspeed-flashmla")

# A row of the cache is the key, and its first part is the value too.
VALUE_WIDTH = 512
KEY_WIDTH = 576
PAGE_SIZE = 64
BF16_ROUNDING = 2**-8


@declare_op(
    family="attention",
    mode="mla_decode",
    dtypes=["bf16"],
    inputs={"q": ["batch", "num_q_heads", KEY_WIDTH], "kv_cache": ["batch", "seq_len", KEY_WIDTH]},
    outputs={"out": ["batch", "num_q_heads", VALUE_WIDTH]},
    shapes=[{"batch": 1, "seq_len": 8192, "num_q_heads": 16}, {"batch": 16, "seq_len": 1024, "num_q_heads": 128}],
    flops=lambda shape: 2 * shape["batch"] * shape["seq_len"] * shape["num_q_heads"] * (KEY_WIDTH + VALUE_WIDTH),
)
def mla_decode(op: Op) -> Expected:
    q, keys = tensors(op.q, op.kv_cache)
    values = keys[..., :VALUE_WIDTH]
    weights = torch.softmax(q @ keys.mT * KEY_WIDTH**-0.5, -1)
    out = weights @ values
    # Tensor cores take the weights rounded to bf16. This is the term of `attention.decode`.
    spread = (weights.square() @ values.square()).sqrt() + weights.norm(dim=-1, keepdim=True) * out.abs()
    return Expected(out, errors=4 * BF16_ROUNDING * spread)


@functools.cache
def paging(batch: int, length: int, _heads: int) -> tuple[Any, Any, Any]:
    """The page table, the lengths, and the schedule, which a server makes once for all layers."""
    table = torch.arange(batch * length // PAGE_SIZE, dtype=torch.int32, device="cuda").view(batch, -1)
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    return table, lengths, flash_mla.get_mla_metadata()[0]


@kernel(family="attention", mode="mla_decode", min_arch=90, device="cuda")
def flash_mla_decode(op: Op) -> None:
    if op.shape["seq_len"] % PAGE_SIZE:
        raise Unsupported(f"needs whole pages of {PAGE_SIZE}")
    q, cache, out = tensors(op.q, op.kv_cache, op.out)
    table, lengths, schedule = paging(len(q), op.shape["seq_len"], op.shape["num_q_heads"])
    pages = cache.view(-1, PAGE_SIZE, 1, KEY_WIDTH)
    result, _ = flash_mla.flash_mla_with_kvcache(q[:, None], pages, table, lengths, VALUE_WIDTH, schedule)
    out.copy_(result[:, 0])
