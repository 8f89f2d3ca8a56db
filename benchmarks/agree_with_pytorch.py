"""Checks each op's outputs against PyTorch's own functions on the same inputs.

Usage: agree_with_pytorch.py FOLDER, after `operand-dump DEVICE FOLDER`.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, torch.Tensor]
Sequences = Sequence[torch.Tensor]
Shape = dict[str, Any]

# What generated problems have for the scalars that shapes only mark as on.
ALPHA = 0.37
EPS = 0.125
SCALE_FACTOR = 2.7
LOGIT_CAP = 2.0
CACHE_SCALES = {"k": 0.61, "v": 1.7}


def epilogue(product: torch.Tensor, t: Tensors, shape: Shape) -> Tensors:
    out = product + t.get("bias", 0)
    if shape.get("swiglu"):
        out = silu_and_mul({"x": out}, shape)["out"]
    return {"out": out + t.get("residual", 0)}


def gemm(t: Tensors, shape: Shape) -> Tensors:
    a, b = t["a"], t["b"]
    if shape.get("block_scales"):
        a = a * t["a_scales"].repeat_interleave(128, 1)[:, : shape["K"]]
        b = b * t["b_scales"].repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape["N"], : shape["K"]]
    elif "a_scales" in t:
        a, b = a * t["a_scales"][:, None], b * t["b_scales"][:, None]
    return epilogue((ALPHA if shape.get("alpha") else 1) * torch.matmul(a, b.mT), t, shape)


def gemm_w4(t: Tensors, shape: Shape) -> Tensors:
    group_size = shape.get("group_size", 32 if shape.get("mxfp4") else 128)

    def of_each_weight(groups: torch.Tensor) -> torch.Tensor:
        return groups.repeat_interleave(group_size, 1)[:, : shape["K"]]

    levels = t["b"] - of_each_weight(t["zero_points"]) if "zero_points" in t else t["b"]
    return epilogue(functional.linear(t["a"], levels * of_each_weight(t["scales"])), t, shape)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, t: Tensors, shape: Shape) -> Tensors:
    """The queries are the last tokens of one sequence."""
    age = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None] - torch.arange(len(k), device=DEVICE)
    is_visible = age < shape.get("window", len(k))
    if shape["is_causal"]:
        is_visible &= age >= 0
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))

    scale = (SCALE_FACTOR if shape.get("scale") else 1) * q.shape[-1] ** -0.5
    scores = scale * torch.einsum("qhd,khd->qhk", q, k)
    if shape.get("logit_cap"):
        scores = LOGIT_CAP * torch.tanh(scores / LOGIT_CAP)
    scores = scores.masked_fill(~is_visible[:, None], -torch.inf)
    sinks = t.get("sinks", q.new_full([q.shape[1]], -torch.inf))
    logits = torch.cat([scores, sinks.expand(len(q), -1)[..., None]], -1)

    # The softmax of a query that sees nothing is NaN.
    weights = logits.softmax(-1).nan_to_num()[..., :-1]
    return {"out": torch.einsum("qhk,khd->qhd", weights, v), "lse": logits.logsumexp(-1)}


def attend_each(queries: Sequences, keys: Sequences, values: Sequences, t: Tensors, shape: Shape) -> Tensors:
    results = [attend(q, k, v, t, shape) for q, k, v in zip(queries, keys, values, strict=True)]
    roles = [role for role in ("out", "lse") if role in t]
    return {role: torch.cat([result[role] for result in results]).view_as(t[role]) for role in roles}


def unpacked(tokens: torch.Tensor, offsets: torch.Tensor) -> Sequences:
    return list(torch.tensor_split(tokens, offsets[1:-1].tolist()))


def unpaged(cache: torch.Tensor, table: torch.Tensor, lengths: torch.Tensor) -> Sequences:
    return [cache[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths.tolist(), strict=True)]


def cache_scale(which: str, shape: Shape) -> float:
    return CACHE_SCALES[which] if shape.get(f"{which}_scale") else 1


def attend_paged(queries: Sequences, lengths: torch.Tensor, t: Tensors, shape: Shape) -> Tensors:
    keys = unpaged(t["k_cache"] * cache_scale("k", shape), t["page_table"], lengths)
    values = unpaged(t["v_cache"] * cache_scale("v", shape), t["page_table"], lengths)
    return attend_each(queries, keys, values, t, shape)


def decode(t: Tensors, shape: Shape) -> Tensors:
    return attend_paged(t["q"].chunk(shape["batch"]), t["seq_lens"], t, shape | {"is_causal": True})


def extend(t: Tensors, shape: Shape) -> Tensors:
    return attend_paged(unpacked(t["q"], t["cu_seqlens_q"]), t["cache_seqlens"], t, {"is_causal": False} | shape)


def prefill(t: Tensors, shape: Shape) -> Tensors:
    queries, keys, values = (unpacked(t[role], t["cu_seqlens"]) for role in "qkv")
    return attend_each(queries, keys, values, t, shape | {"is_causal": True})


def mla_decode(t: Tensors, shape: Shape) -> Tensors:
    keys = unpaged(t["kv_cache"], t["page_table"], t["cache_seqlens"])
    values = [rows[..., : shape["kv_lora_rank"]] for rows in keys]
    return attend_each(t["q"].unbind(), keys, values, t, shape | {"is_causal": True, "scale": True})


def mla_prefill(t: Tensors, shape: Shape) -> Tensors:
    keys, values = (unpacked(t[role], t["cu_seqlens_kv"]) for role in "kv")
    options = {"is_causal": not shape.get("non_causal"), "scale": True}
    return attend_each(unpacked(t["q"], t["cu_seqlens_q"]), keys, values, t, shape | options)


def merge_state(t: Tensors, shape: Shape) -> Tensors:
    log_of_base = math.log(2) if shape.get("lse_scale_log2") else 1
    lses = torch.stack([t["lse_a"], t["lse_b"]]) * log_of_base
    outs = torch.stack([t["out_a"], t["out_b"]])
    return {"out": (lses.softmax(0)[..., None] * outs).sum(0), "lse": lses.logsumexp(0) / log_of_base}


def rmsnorm(t: Tensors, shape: Shape) -> Tensors:
    x = t["x"] + t.get("residual", 0)
    return {"out": functional.rms_norm(x, [shape["N"]], t["weight"], EPS)} | (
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
        x = t[role].clone()
        if shape.get("qk_norm"):
            weight = t[f"{role}_weight"] + shape.get("norm_offset", 0)
            x = functional.rms_norm(x, [shape["head_size"]], weight, EPS if shape.get("norm_eps") else 1e-6)
        out[role] = x
        turned = torch.complex(x[..., first], x[..., second]) * turn
        x[..., first], x[..., second] = turned.real, turned.imag
    if "v" in t:
        stored = t["slots"] >= 0
        for which, tokens in (("k", out["k"]), ("v", t["v"])):
            cache = t[f"{which}_cache"]
            scaled = tokens[stored] / cache_scale(which, shape)
            out[f"{which}_cache"] = cache.flatten(0, 1).index_copy(0, t["slots"][stored], scaled).view_as(cache)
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
        both = functional.linear(functional.rms_norm(x, [shape["hidden"]], norm, EPS), gate_up)
        x = x + functional.linear(silu_and_mul({"x": both}, shape)["out"], down)
    return {"out": x}


OPS: dict[str, Callable[[Tensors, Shape], Tensors]] = {
    "gemm.mm": gemm,
    "gemm.mm_w4": gemm_w4,
    "gemm.bmm": gemm,
    "attention.decode": decode,
    "attention.mha_prefill": prefill,
    "attention.mha_extend_with_kvcache": extend,
    "attention.mla_decode_with_kvcache": mla_decode,
    "attention.mla_prefill": mla_prefill,
    "attention.attn_merge_state": merge_state,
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


def steps_apart(role: str, ours: torch.Tensor, theirs: torch.Tensor, dtype: torch.dtype) -> float:
    """In steps of the dtype, at the larger of an element's own size and its row's typical one."""
    size = theirs.abs().clamp(min=theirs.double().square().mean(-1, keepdim=True).sqrt() + 1e-30)
    step = torch.finfo(dtype).eps * size if dtype.is_floating_point else torch.tensor(0.5)
    if role == "lse":
        # It is fp32, but tensor cores may sum weights of 16 bits.
        step = torch.tensor(torch.finfo(torch.float16).eps)
    differences = torch.where(ours == theirs, 0, (ours - theirs).abs() / step)
    return float(differences.nan_to_num(nan=torch.inf).max())


def main(folder: Path) -> int:
    """An element may be two steps off."""
    steps: dict[str, list[float]] = defaultdict(list)
    for index, case in enumerate(json.loads((folder / "index.json").read_text())):
        operands = {operand["role"]: operand for operand in case["operands"]}
        before = {role: load(folder / f"{index}.{role}.before", operand) for role, operand in operands.items()}
        for role, theirs in OPS[case["op"]](before, case["shape"]).items():
            ours = load(folder / f"{index}.{role}.after", operands[role])
            dtype = getattr(torch, operands[role]["dtype"].removeprefix("torch."))
            blocks = case["shape"].get("blocks", 1)  # Each block of a stack rounds anew.
            steps[case["op"]].append(steps_apart(role, ours, theirs, dtype) / blocks**0.5)
    for op, errors in steps.items():
        print(f"{op:34} {len(errors):3} outputs on {DEVICE}, at most {max(errors):.2f} steps from PyTorch")
    for op in OPS.keys() - steps.keys():
        print(f"{op:34} has no outputs to check")
    return int(steps.keys() != OPS.keys() or max(map(max, steps.values())) > 2)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
