"""PyTorch as a rival: its matrix products, and the row ops as `torch.compile` fuses them.

Its eager row ops return new tensors, and the copy into `op.out` would be charged to them.
"""

import functools
from collections.abc import Callable
from typing import Any

from _peer import tensors, torch

from tokenspeed_rs import Op, Unsupported, kernel

FLOATS = ["fp32", "fp16", "bf16"]
SCALED_MM_ALIGNMENT = 16


@functools.cache
def compiled(function: Callable[..., None]) -> Any:
    # Past this many shapes, PyTorch would fall back to eager mode.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return torch.compile(function, dynamic=False, fullgraph=True)


@kernel(family="gemm", mode="mm", dtypes=FLOATS, supports=["bias", "strided", "b_transposed"], tolerance="common")
def torch_mm(op: Op) -> None:
    a, b, bias, out = tensors(op.a, op.b, op.bias, op.out)
    # By default, cuBLAS may add the parts of a split K in 16 bits.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    if bias is None:
        torch.mm(a, b.T, out=out)
    else:
        torch.addmm(bias, a, b.T, out=out)


@kernel(family="gemm", mode="mm", dtypes=["fp8"], device="cuda")
def torch_scaled_mm(op: Op) -> None:
    if op.shape["N"] % SCALED_MM_ALIGNMENT or op.shape["K"] % SCALED_MM_ALIGNMENT:
        raise Unsupported(f"needs an N and a K that are multiples of {SCALED_MM_ALIGNMENT}")
    a, a_scale, b, b_scale, out = tensors(op.a, op.a_scales, op.b, op.b_scales, op.out)
    torch._scaled_mm(a, b.T, a_scale.squeeze(), b_scale.squeeze(), out_dtype=out.dtype, out=out)


@kernel(family="gemm", mode="bmm", supports=["strided"])
def torch_bmm(op: Op) -> None:
    a, b, out = tensors(op.a, op.b, op.out)
    torch.bmm(a, b.mT, out=out)


def rmsnorm(x: Any, weight: Any, residual: Any, out: Any, eps: float) -> None:
    total = x.float()
    if residual is not None:
        total = total + residual.float()
        residual.copy_(total)
    out.copy_(total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight.float())


@kernel(family="norm", mode="rmsnorm", device="cuda", supports=["residual"])
def inductor_rmsnorm(op: Op) -> None:
    compiled(rmsnorm)(*tensors(op.x, op.weight, op.residual, op.out), op.eps)


def silu_and_mul(x: Any, out: Any) -> None:
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@kernel(family="activation", mode="silu_and_mul", device="cuda")
def inductor_silu_and_mul(op: Op) -> None:
    compiled(silu_and_mul)(*tensors(op.x, op.out))


def argmax(logits: Any, out: Any) -> None:
    # `torch.argmax` takes NaN for the maximum, where the op skips it.
    columns = logits.shape[-1]
    maximum = logits.masked_fill(logits.isnan(), -torch.inf).amax(-1, keepdim=True)
    indices = torch.arange(columns, device=logits.device)
    first = torch.where(logits == maximum, indices, columns).amin(-1)
    out.copy_(first.masked_fill(first == columns, -1))


@kernel(family="sampling", mode="argmax", device="cuda")
def inductor_argmax(op: Op) -> None:
    compiled(argmax)(*tensors(op.logits, op.out))
