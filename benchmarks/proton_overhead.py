"""Measures what Triton's Proton adds to one launch in a scope with three shape values.

It is the peer of the example `overhead gpu`.
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import triton.profiler as proton

LAUNCHES = 20_000


def per_launch_us(launch: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / LAUNCHES)
    return statistics.median(times)


def main() -> None:
    x = torch.ones(1, device="cuda")

    def in_scope() -> None:
        with proton.scope("gemm.mm[k]", metrics={"M": 1, "N": 4096, "K": 4096}):
            x.neg_()

    bare = per_launch_us(x.neg_)
    with tempfile.TemporaryDirectory() as folder:
        proton.start(f"{folder}/profile")
        profiled = per_launch_us(in_scope)
        proton.finalize()
    print(f"bare {bare:.2f} us per launch, Proton {profiled - bare:+.2f} us")


if __name__ == "__main__":
    main()
