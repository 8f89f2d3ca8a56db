"""A Triton kernel for the bench: `tokenspeed-bench --with triton_silu.py triton_silu`."""

import torch
import triton
import triton.language as tl

import tokenspeed_rs

BLOCK = 1024


@triton.jit
def silu_and_mul(x: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * n + columns, columns < n).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * n + columns, columns < n).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up, columns < n)


@tokenspeed_rs.kernel(family="activation", mode="silu_and_mul", device="cuda")
def triton_silu(op: tokenspeed_rs.Op) -> None:
    m, n = op.out.shape
    silu_and_mul[m, triton.cdiv(n, BLOCK)](torch.from_dlpack(op.x), torch.from_dlpack(op.out), n, BLOCK)
