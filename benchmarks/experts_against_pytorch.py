"""Times `moe.apply` in bf16 beside PyTorch's two grouped GEMMs: by CUPTI, with a cold L2, median of 15.

PyTorch's time has no sort, gather, activation or sum, and ours has them all. Where there are few tokens, it also times
our kernel with weights in fp8 and in mxfp4.

Usage: experts_against_pytorch.py PATH/TO/tokenspeed-bench SHAPES.json [BENCH_ARGUMENT...]
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch
from _beside_peers import Call, Problem, normal, our_results, times_us
from ratio_to_baseline import Result, floor_us, time_us

MAX_FEW_TOKENS = 256
MIN_MANY_TOKENS = 2048
# A smaller read is mostly start-up.
MIN_STREAMED_BYTES = 256e6
# In elements, of the start of an operand.
ALIGNMENT = 256
QUANTIZED_FORMATS = ["fp8", "mxfp4"]


def routes_by_expert(problem: Problem) -> torch.Tensor:
    """As in the bench, the routing names the mean number of experts, so both sides read the same bytes."""
    tokens, experts, top_k = problem["tokens"], problem["experts"], problem["top_k"]
    active = round(experts * (1 - (1 - top_k / experts) ** tokens))
    ranks = torch.cat([torch.arange(active), torch.randint(active, (tokens * top_k - active,))])
    return torch.randperm(experts)[ranks].bincount(minlength=experts)


def largest_operand(problem: Problem) -> int:
    weights = 2 * problem["experts"] * problem["hidden"] * problem["intermediate"]
    inputs = problem["tokens"] * problem["top_k"] * max(problem["hidden"], problem["intermediate"])
    return int(max(weights, inputs))


def grouped_gemms(problem: Problem, pools: torch.Tensor) -> Call:
    """Each of the four operands is the start of one of the `pools`, which all problems share."""
    experts, hidden, intermediate = problem["experts"], problem["hidden"], problem["intermediate"]
    routes = problem["tokens"] * problem["top_k"]
    ends = routes_by_expert(problem).cumsum(0).to("cuda", torch.int32)
    all_dims = (
        [routes, hidden],
        [experts, 2 * intermediate, hidden],
        [routes, intermediate],
        [experts, hidden, intermediate],
    )
    x, w13, activations, w2 = (pool[: math.prod(dims)].view(dims) for pool, dims in zip(pools, all_dims, strict=True))

    def call() -> None:
        torch._grouped_mm(x, w13.mT, ends)
        torch._grouped_mm(activations, w2.mT, ends)

    return call


def figures_of(problem: Problem, ours: Result, theirs_us: float, quantized: dict[str, Result]) -> dict[str, float]:
    ratio = theirs_us / time_us(ours)
    if problem["tokens"] >= MIN_MANY_TOKENS:
        return {f"over PyTorch from {MIN_MANY_TOKENS} tokens": ratio}
    if problem["tokens"] > MAX_FEW_TOKENS:
        return {"over PyTorch in between": ratio}
    figures = {f"over PyTorch up to {MAX_FEW_TOKENS} tokens": ratio}
    if ours["cost"]["bytes"] >= MIN_STREAMED_BYTES:
        figures["of the read ceiling"] = floor_us(ours) / time_us(ours)
    return figures | {f"{name} over bf16": time_us(ours) / time_us(result) for name, result in quantized.items()}


def main(bench: str, shapes_file: str, *arguments: str) -> None:
    shapes = sorted(json.loads(Path(shapes_file).read_text()), key=lambda shape: shape["tokens"])
    problems = [{"op": "moe.apply", **shape} for shape in shapes]
    with_few = [problem for problem in problems if problem["tokens"] <= MAX_FEW_TOKENS]
    in_formats = [{**problem, "weight_format": name} for problem in with_few for name in QUANTIZED_FORMATS]
    results = our_results(bench, problems + in_formats, "bf16", *arguments)
    quantized_results = iter(results[len(problems) :])
    pools = normal(4, math.ceil(max(map(largest_operand, problems)) / ALIGNMENT) * ALIGNMENT)
    all_theirs_us = times_us([grouped_gemms(problem, pools) for problem in problems])

    all_figures = defaultdict(list)
    for problem, ours, theirs_us in zip(problems, results, all_theirs_us, strict=False):
        quantized = {name: next(quantized_results) for name in QUANTIZED_FORMATS if problem in with_few}
        figures = figures_of(problem, ours, theirs_us, quantized)
        label = ",".join(f"{key}={value}" for key, value in problem.items() if key != "op")
        print(f"{label}: {time_us(ours):.1f} us,", ", ".join(f"{value:.3f} {name}" for name, value in figures.items()))
        for name, value in figures.items():
            all_figures[name].append(value)
    for name, values in all_figures.items():
        mean = statistics.geometric_mean(values)
        print(f"{name}: geometric mean {mean:.3f}, worst {min(values):.3f}, of {len(values)} shapes")


if __name__ == "__main__":
    main(*sys.argv[1:])
