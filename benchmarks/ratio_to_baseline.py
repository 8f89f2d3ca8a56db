"""Prints the speed of the kernel that selection picks over that of the fastest peer, for each shape of some saves.

A peer is cuBLASLt in any of its configurations, or a kernel from `--with`. The floor is the time of the problem at
the device's measured ceilings.

Usage: ratio_to_baseline.py PATH/TO/tokenspeed-bench SAVE...
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

MAX_DECODE_M = 16
Result = dict[str, Any]


def our_priorities(bench: str) -> dict[str, int]:
    kernels = json.loads(subprocess.run([bench, "list", "--json"], stdout=subprocess.PIPE, check=True).stdout)
    return {kernel["name"]: kernel["priority"] for kernel in kernels if "baseline" not in kernel["tags"]}


def time_us(result: Result) -> float:
    return float(result["latency"]["p50"])


def floor_us(result: Result) -> float:
    cost, peaks = result["cost"], result["roofline"]
    arithmetic_us = cost["flops"] / peaks["peak_tflops"] / 1e6 if peaks["peak_tflops"] else 0
    return float(max(cost["bytes"] / peaks["peak_gb_s"] / 1e3, arithmetic_us))


def report(results: list[Result], priorities: dict[str, int]) -> None:
    by_shape: dict[str, list[Result]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result["shape"].get("M", 0)):
        shape = ",".join(f"{key}={value}" for key, value in result["shape"].items())
        if result["outcome"] in ("passed", "unverified"):
            by_shape[shape].append(result)
        elif result["outcome"] != "skipped":
            print(f"{shape}: {result['kernel']} is left out, as {result['outcome']}")

    ratios = []
    beyond_decode = []
    for shape, passed in by_shape.items():
        own = [result for result in passed if result["kernel"] in priorities]
        peers = [result for result in passed if result["kernel"].partition("@")[0] not in priorities]
        if not (own and peers):
            print(f"{shape}: no pair to compare")
            continue
        ours = max(own, key=lambda result: priorities[result["kernel"]])
        peer = min(peers, key=time_us)
        ratios.append(time_us(peer) / time_us(ours))
        if ours["shape"].get("M", 0) > MAX_DECODE_M:
            beyond_decode.append(ratios[-1])
        both = "".join(f"{result['kernel']:>18} {time_us(result):7.1f} us" for result in (ours, peer))
        print(f"{shape:28}{both} {ratios[-1]:5.3f}x, floor {floor_us(ours):.1f} us")
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x")
    if beyond_decode:
        print(f"with M > {MAX_DECODE_M}: {statistics.geometric_mean(beyond_decode):.3f}x")


def main(bench: str, *saves: str) -> None:
    groups: dict[str, list[Result]] = defaultdict(list)
    for save in saves:
        for result in json.loads(Path(save).read_text())["results"]:
            title = f"{result['environment']['device']}, {result['family']}.{result['mode']}, {result['dtype']}"
            groups[title].append(result)
    priorities = our_priorities(bench)
    for title, results in groups.items():
        print(title)
        report(results, priorities)


if __name__ == "__main__":
    main(*sys.argv[1:])
