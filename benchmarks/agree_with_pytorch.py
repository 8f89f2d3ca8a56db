"""Checks each op's outputs against PyTorch's own functions on the same inputs.

Usage: agree_with_pytorch.py FOLDER, after `operand-dump DEVICE FOLDER`.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, torch.Tensor]
Shape = dict[str, Any]


def gemm(t: Tensors, shape: Shape) -> Tensors:
    a, b = t["a"], t["b"]
    if shape.get("block_scales"):
        a = a * t["a_scales"].repeat_interleave(128, 1)[:, : shape["K"]]
        b = b * t["b_scales"].repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape["N"], : shape["K"]]
    elif "a_scales" in t:
        a, b = a * t["a_scales"][:, None], b * t["b_scales"][:, None]
    return {"out": (0.37 if shape.get("alpha") else 1) * torch.matmul(a, b.mT) + t.get("bias", 0)}


def gemm_w4(t: Tensors, shape: Shape) -> Tensors:
    group_size = shape.get("group_size", 32 if shape.get("mxfp4") else 128)

    def of_each_weight(groups: torch.Tensor) -> torch.Tensor:
        return groups.repeat_interleave(group_size, 1)[:, : shape["K"]]

    levels = t["b"] - of_each_weight(t["zero_points"]) if "zero_points" in t else t["b"]
    return {"out": functional.linear(t["a"], levels * of_each_weight(t["scales"]), t.get("bias"))}


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, shape: Shape) -> torch.Tensor:
    """The queries are the last tokens of one sequence."""
    if len(k) == 0:
        return torch.zeros_like(q)
    age = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None] - torch.arange(len(k), device=DEVICE)
    mask = (age >= 0) & (age < shape.get("window", len(k)))
    scale = (2.7 if shape.get("scale") else 1) * shape["head_dim"] ** -0.5
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def decode(t: Tensors, shape: Shape) -> Tensors:
    def sequence(index: int, length: int) -> torch.Tensor:
        k, v = (t[cache][t["page_table"][index]].flatten(0, 1)[:length] for cache in ("k_cache", "v_cache"))
        return attend(t["q"][index : index + 1], k, v, shape)

    return {"out": torch.cat([sequence(index, length) for index, length in enumerate(t["seq_lens"].tolist())])}


def prefill(t: Tensors, shape: Shape) -> Tensors:
    lengths = t["cu_seqlens"].diff().tolist()
    sequences = zip(t["q"].split(lengths), t["k"].split(lengths), t["v"].split(lengths), strict=True)
    return {"out": torch.cat([attend(q, k, v, shape) for q, k, v in sequences])}


def rmsnorm(t: Tensors, shape: Shape) -> Tensors:
    x = t["x"] + t.get("residual", 0)
    return {"out": functional.rms_norm(x, [shape["N"]], t["weight"], 0.125)} | (
        {"residual": x} if "residual" in t else {}
    )


def silu_and_mul(t: Tensors, _: Shape) -> Tensors:
    gate, up = t["x"].chunk(2, -1)
    return {"out": functional.silu(gate) * up}


def rope(t: Tensors, shape: Shape) -> Tensors:
    width, out = shape["rotary_dim"], {}
    turn = torch.complex(*t["cos_sin"][t["positions"]].chunk(2, -1))[:, None]
    halves = slice(0, width // 2), slice(width // 2, width)
    first, second = (slice(0, width, 2), slice(1, width, 2)) if shape.get("interleaved") else halves
    for role in ("q", "k"):
        x = out[role] = t[role].clone()
        turned = torch.complex(x[..., first], x[..., second]) * turn
        x[..., first], x[..., second] = turned.real, turned.imag
    if "v" in t:
        stored = t["slots"] >= 0
        for role, tokens in (("k_cache", out["k"]), ("v_cache", t["v"])):
            out[role] = t[role].flatten(0, 1).index_copy(0, t["slots"][stored], tokens[stored]).view_as(t[role])
    return out


def quantize(t: Tensors, shape: Shape) -> Tensors:
    granularity = shape.get("granularity")
    x = t["x"].reshape(1, -1) if granularity == "tensor" else t["x"]
    groups = x.split(128 if granularity == "token_group" else x.shape[1], 1)
    scales = [(group.abs().amax(1, keepdim=True) / 448).clamp(min=1e-10) for group in groups]
    out = torch.cat([group / scale for group, scale in zip(groups, scales, strict=True)], 1)
    return {"out": out.view_as(t["x"]), "scales": torch.cat(scales, 1).view_as(t["scales"])}


def argmax(t: Tensors, _: Shape) -> Tensors:
    # PyTorch takes NaN for the largest value, so it is moved below everything else.
    ordered = t["logits"].nan_to_num(nan=-torch.inf, neginf=-1e30)
    return {"out": torch.where(t["logits"].isnan().all(1), -1, ordered.argmax(1))}


def mlp(t: Tensors, shape: Shape) -> Tensors:
    x = t["x"]
    for norm, gate_up, down in zip(t["norm_weights"], t["gate_up"], t["down"], strict=True):
        both = functional.linear(functional.rms_norm(x, [shape["hidden"]], norm, 0.125), gate_up)
        x = x + functional.linear(silu_and_mul({"x": both}, shape)["out"], down)
    return {"out": x}


OPS: dict[str, Callable[[Tensors, Shape], Tensors]] = {
    "gemm.mm": gemm,
    "gemm.mm_w4": gemm_w4,
    "gemm.bmm": gemm,
    "attention.decode": decode,
    "attention.mha_prefill": prefill,
    "mlp.decode": mlp,
    "norm.rmsnorm": rmsnorm,
    "activation.silu_and_mul": silu_and_mul,
    "embedding.rope": rope,
    "quantization.fp8_with_scale": quantize,
    "sampling.argmax": argmax,
}


FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# PyTorch converts neither dtype.
NIBBLE_VALUES: dict[str, list[float]] = {
    "torch.int4": [*range(8), *range(-8, 0)],
    "torch.float4_e2m1fn_x2": FP4_MAGNITUDES + [-magnitude for magnitude in FP4_MAGNITUDES],
}


def load(path: Path, operand: dict[str, Any]) -> torch.Tensor:
    if values := NIBBLE_VALUES.get(operand["dtype"]):
        pairs = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).long()
        nibbles = torch.stack([pairs % 16, pairs // 16], 1).view(operand["dims"])
        return torch.tensor(values, dtype=torch.float64)[nibbles].to(DEVICE)
    dtype = getattr(torch, operand["dtype"].removeprefix("torch."))
    stored = torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(operand["dims"])
    return stored.to(torch.float64 if dtype.is_floating_point else torch.int64).to(DEVICE)


def main(folder: Path) -> int:
    """An element may differ by two steps of its dtype, at the larger of its own size and its row's typical one."""
    steps: dict[str, list[float]] = defaultdict(list)
    for index, case in enumerate(json.loads((folder / "index.json").read_text())):
        operands = {operand["role"]: operand for operand in case["operands"]}
        before = {role: load(folder / f"{index}.{role}.before", operand) for role, operand in operands.items()}
        for role, theirs in OPS[case["op"]](before, case["shape"]).items():
            ours = load(folder / f"{index}.{role}.after", operands[role])
            dtype = getattr(torch, operands[role]["dtype"].removeprefix("torch."))
            size = theirs.abs().clamp(min=theirs.double().square().mean(-1, keepdim=True).sqrt() + 1e-30)
            step = torch.finfo(dtype).eps * size if dtype.is_floating_point else 0.5
            step *= case["shape"].get("blocks", 1) ** 0.5  # Each block of a stack rounds anew.
            steps[case["op"]].append(((ours - theirs).abs() / step).nan_to_num(nan=torch.inf).max().item())
    for op, errors in steps.items():
        print(f"{op:28} {len(errors):3} outputs on {DEVICE}, at most {max(errors):.2f} steps from PyTorch")
    return int(steps.keys() != OPS.keys() or max(map(max, steps.values())) > 2)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
