"""Humming as a rival for int4 weights. It compiles for each new shape, and keeps the result on disk.

Where it splits K, it adds the parts in the output's 16 bits. That fails our verification, so time it with
`--no-verify`.
"""

import json
from functools import cache
from typing import Any

from _peer import library, tensors, torch

from tokenspeed_rs import Op, Unsupported, kernel

humming = library("humming.layer", "humming-kernels")
heuristics = library("humming.tune", "humming-kernels")

GROUP_SIZE = 128
# It stores 8 more than a level, which flips the top bit of each nibble.
TOP_BITS = 0x88


def layer_of(weights: Op) -> Any:
    b, scales = tensors(weights.b, weights.scales)
    n, k = len(b), 2 * b.shape[1]
    if n % GROUP_SIZE or k % GROUP_SIZE:
        raise Unsupported(f"needs an N and a K that are multiples of {GROUP_SIZE}")
    config = {"dtype": "int4", "group_size": GROUP_SIZE}
    layer = humming.HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=scales.dtype).cuda()
    layer.load_from_tensors({"weight": (b ^ TOP_BITS).view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


@cache
def tuning_for(layer: Any, m: int) -> str:
    """Humming's own choice for this M. Without one, it first compiles its choices for every M."""
    ranges = heuristics.get_heuristics_config(layer.humming_config)
    return json.dumps([[low, high, config] for low, high, config in ranges if low < m <= high])


@kernel(family="gemm", mode="mm_w4", device="cuda", prepare=layer_of, tags=["baseline"])
def humming_mm_w4(op: Op, layer: Any) -> None:
    a, out = tensors(op.a, op.out)
    layer(a, outputs=out, tuning_config=tuning_for(layer, len(a)))
