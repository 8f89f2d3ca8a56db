"""Times fp8 GEMM with block scales beside DeepGEMM: by CUPTI, with L2 cleared by a read, median of 15.

DeepGEMM gets the scales of A in its own layout, which is made before the timing. The bench has no way to allow that,
so peers/deepgemm.py is slower by a transposition.

Usage: block_scales_against_deepgemm.py PATH/TO/tokenspeed-bench SHAPES.csv
"""

import csv
import json
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import deep_gemm
import torch

SAMPLES = 15
Sizes = tuple[int, int, int]


def normal(*dims: int) -> torch.Tensor:
    return torch.randn(dims, device="cuda", dtype=torch.bfloat16)


def time_us(call: Callable[[], object]) -> float:
    """The sum of the call's kernel times, which leaves out the gaps between them."""
    ballast = torch.ones(64 << 20, device="cuda")
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(SAMPLES):
            ballast.max()
            # These two mark where the call starts and ends.
            torch.cuda._sleep(1)
            call()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    times = [0.0]
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    for event in sorted(on_device, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            times.append(0.0)
        else:
            times[-1] += event.device_time
    return statistics.median(times[1::2])


def deepgemm_call(sizes: Sizes) -> Callable[[], object]:
    m, n, k = sizes
    a, a_scales = deep_gemm.per_token_cast_to_fp8(normal(m, k), False)
    b_with_scales = deep_gemm.per_block_cast_to_fp8(normal(n, k), False)
    a_with_scales = a, deep_gemm.get_mn_major_tma_aligned_tensor(a_scales)
    return partial(deep_gemm.fp8_gemm_nt, a_with_scales, b_with_scales, normal(m, n))


def compile_deepgemm(sizes: Sizes) -> None:
    """It takes about 10 s for a shape, and keeps the result on disk."""
    deepgemm_call(sizes)()


def our_times(bench: str, all_sizes: list[Sizes]) -> dict[Sizes, float]:
    shapes = [{"M": m, "N": n, "K": k, "block_scales": True} for m, n, k in all_sizes]
    command = [bench, "wgmma_mm", "--dtype", "fp8", "--shapes", json.dumps(shapes), "--format", "json"]
    command += ["--bench-iters", str(SAMPLES), "--warmup-iters", "2"]
    save = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    times = {}
    for result in save["results"]:
        if result["kernel"] == "wgmma_mm":
            shape = result["shape"]
            times[shape["M"], shape["N"], shape["K"]] = result["latency"]["p50"]
    return times


def main(bench: str, shapes_file: str) -> None:
    shapes = csv.DictReader(Path(shapes_file).read_text().splitlines())
    all_sizes = sorted((int(shape["M"]), int(shape["N"]), int(shape["K"])) for shape in shapes)
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_deepgemm, all_sizes, chunksize=1)

    ratios = []
    for sizes, ours in our_times(bench, all_sizes).items():
        theirs = time_us(deepgemm_call(sizes))
        ratios.append(theirs / ours)
        label = "×".join(map(str, sizes))
        print(f"{label:>18} ours {ours:8.1f} us, DeepGEMM {theirs:8.1f} us {ratios[-1]:5.3f}x")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
