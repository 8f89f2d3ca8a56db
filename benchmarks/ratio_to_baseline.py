"""Prints the speed of the kernel that selection picks over cuBLASLt's fastest candidate, per shape of a save.

The floor is the time of the problem at the device's measured ceilings.

Usage: ratio_to_baseline.py SAVE...
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

BY_PRIORITY = ["wgmma_wide_mm", "wgmma_narrow_mm", "swapped_mm", "skinny_mm", "wgmma_mm", "mma_mm", "simt_mm"]
MAX_DECODE_M = 16


def rows_of(shape: str) -> int:
    return int(shape.split("×")[0])


def report(save: Path) -> None:
    times: dict[str, dict[str, float]] = defaultdict(dict)
    floors: dict[str, float] = {}
    results = json.loads(save.read_text())["results"]
    for result in results:
        if result["outcome"] == "passed":
            shape, cost, peaks = (
                "×".join(str(result["shape"][key]) for key in "MNK"),
                result["cost"],
                result["roofline"],
            )
            times[shape][result["kernel"]] = result["latency"]["p50"]
            arithmetic_us = cost["flops"] / peaks["peak_tflops"] / 1e6 if peaks["peak_tflops"] else 0
            floors[shape] = max(cost["bytes"] / peaks["peak_gb_s"] / 1e3, arithmetic_us)
    print(f"{results[0]['environment']['device']}, {results[0]['dtype']}")
    ratios = []
    beyond_decode = []
    for shape, kernels in sorted(times.items(), key=lambda item: rows_of(item[0])):
        ours = next(kernel for kernel in BY_PRIORITY if kernel in kernels)
        theirs, peer = min((time, kernel) for kernel, time in kernels.items() if kernel.startswith("cublas"))
        ratios.append(theirs / kernels[ours])
        if rows_of(shape) > MAX_DECODE_M:
            beyond_decode.append(ratios[-1])
        both = f"{ours:>15} {kernels[ours]:8.1f} us {peer:>12} {theirs:8.1f} us"
        print(f"{shape:>18} {both} {ratios[-1]:5.3f}x, floor {floors[shape]:.1f} us")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x")
    if beyond_decode:
        print(f"with M > {MAX_DECODE_M}: {statistics.geometric_mean(beyond_decode):.3f}x")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        report(Path(argument))
