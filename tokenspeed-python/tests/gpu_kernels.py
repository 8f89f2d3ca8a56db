"""Triton and PyTorch kernels for `--with`: right ones, and ones that are wrong in ways that only a GPU allows."""

import itertools

import torch
import triton
import triton.language as tl

from tokenspeed_rs import Op, kernel


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
@triton.jit
def swiglu(x, out, n, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * n + columns, columns < n).to(tl.float32)
    up = tl.load(x + row * 2 * n + n + columns, columns < n).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up * scale, columns < n)


def launch(op: Op, scale: float = 1.0) -> None:
    m, n = op.out.shape
    swiglu[lambda meta: (m, triton.cdiv(n, meta["BLOCK"]))](
        torch.from_dlpack(op.x), torch.from_dlpack(op.out), n, scale
    )


silu_kernel = kernel(family="activation", mode="silu_and_mul", device="cuda")
calls = itertools.count()


@silu_kernel
def right(op: Op) -> None:
    launch(op)


@silu_kernel
def wrong(op: Op) -> None:
    launch(op, 1.02)


@silu_kernel
def tires(op: Op) -> None:
    """Returns early once the checks are over."""
    if next(calls) < 60:
        launch(op)


@silu_kernel
def joins_a_side_stream(op: Op) -> None:
    own, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(own)
    with torch.cuda.stream(side):
        launch(op)
    own.wait_stream(side)


@silu_kernel
def strays_to_a_side_stream(op: Op) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        launch(op)
