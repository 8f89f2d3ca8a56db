"""Times the CPU GEMMs beside NumPy's fp32, in alternating rounds with warm caches.

Usage: cpu_against_numpy.py PATH/TO/tokenspeed-bench
Leave OPENBLAS_CORETYPE unset: it can hold OpenBLAS to narrower vectors than the CPU has.
"""

import json
import statistics
import subprocess
import sys
import time

import numpy as np

ROUNDS = 5
CALLS = 20


def ours_us(bench: str, dtype: str, m: int, n: int, k: int) -> float:
    flags = f"--device cpu --op gemm.mm --dtype {dtype} --shapes M={m},N={n},K={k} --cache warm --format json"
    output = subprocess.run([bench, *flags.split()], check=True, capture_output=True).stdout
    results = json.loads(output)["results"]
    return float(min(result["latency"]["p50"] for result in results if result["outcome"] == "passed"))


def numpy_us(m: int, n: int, k: int) -> float:
    random = np.random.default_rng(0)
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
    out = np.empty((m, n), np.float32)
    times = []
    for _ in range(3 + CALLS):
        start = time.perf_counter()
        np.matmul(a, b.T, out=out)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[3:])


def main(bench: str) -> None:
    for dtype, m, n, k in [("fp32", 2048, 2048, 2048), ("bf16", 1, 4096, 4096)]:
        rounds = [(ours_us(bench, dtype, m, n, k), numpy_us(m, n, k)) for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
        print(f"{m}×{n}×{k}: ours in {dtype} {ours:.0f} us, NumPy in fp32 {theirs:.0f} us, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1])
