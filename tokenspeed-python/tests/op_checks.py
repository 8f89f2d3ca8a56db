"""What our ops must do on PyTorch's tensors, on any device."""

import torch

from tokenspeed_rs import ops


def integers(*dims: int, device: str, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Small enough that short sums of their products are exact."""
    return torch.randint(-2, 3, dims, device=device).to(dtype)


def check_strided_views(device: str) -> None:
    fused, weight = integers(2, 3, 96, device=device), integers(32, 24, device=device)
    a = fused[..., 32:64]
    wide = torch.full((2, 3, 40), 7, dtype=torch.bfloat16, device=device)
    out = wide[..., :24]
    assert ops.gemm.mm(a, weight.T, out=out) is out
    assert torch.equal(out, a @ weight)
    assert bool((wide[..., 24:] == 7).all())


def check_in_place_operands(device: str) -> None:
    x, residual, weight = (integers(*dims, device=device) for dims in [(4, 64), (4, 64), (64,)])
    total = x + residual
    out = ops.norm.rmsnorm(x, weight, out=torch.empty_like(x), eps=0.5, residual=residual)
    assert torch.equal(residual, total)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(total, [64], weight, 0.5))


def check_packed_weights(device: str) -> None:
    a, levels = integers(3, 32, device=device), integers(8, 32, device=device, dtype=torch.int8)
    nibbles = (levels & 15).view(torch.uint8)
    packed = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    scales = torch.full((8, 1), 0.5, dtype=torch.bfloat16, device=device)
    out = ops.gemm.mm_w4(a, packed, scales, out=a.new_empty(3, 8))
    assert torch.equal(out, a @ levels.bfloat16().T / 2)


def check_compiled(device: str, **options: str) -> None:
    def block(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), len(weight))
        ops.gemm.mm(x * 2, weight, out=out, bias=bias, alpha=0.5)
        return out + 1

    compiled = torch.compile(block, fullgraph=True, **options)
    weight, bias = integers(16, 32, device=device), integers(16, device=device)
    for rows in [4, 4, 4, 4, 9, 5]:
        x = integers(rows, 32, device=device)
        assert torch.equal(compiled(x, weight, bias), x @ weight.T + bias + 1)
