"""Measures the host's time on a GPU machine: of our `mm` beside `torch.mm`, and of a scope beside Proton's.

Usage: python_launch_overhead.py mm|ours|proton. The profilers need a process each.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import triton.profiler as proton

from tokenspeed_rs import ops, profiling

# Fewer than the GPU's queue holds, so that the host never waits.
CALLS = 200
ROUNDS = 101


def per_call_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's load reaches all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append((time.perf_counter() - start) * 1e6 / CALLS)
    return {name: round(statistics.median(rounds), 2) for name, rounds in times.items()}


def mm(m: int) -> None:
    a, b, out = (torch.randn(dims, device="cuda").bfloat16() for dims in [(m, 1024), (1024, 1024), (m, 1024)])
    b_transposed = b.T
    calls = {"ours": lambda: ops.gemm.mm(a, b, out=out), "torch.mm": lambda: torch.mm(a, b_transposed, out=out)}
    print(f"M={m}, us per call:", per_call_us(calls))


@contextlib.contextmanager
def protons_profile(output: str) -> Iterator[None]:
    proton.start(output)
    yield
    proton.finalize()


def scopes(profiler: str) -> None:
    x = torch.ones(1, device="cuda")

    def ours(body: Callable[[], object]) -> None:
        with profiling.kernel_scope("gemm", "mm", torch.bfloat16, kernel_name="k", M=1, N=4096, K=4096):
            body()

    def protons(body: Callable[[], object]) -> None:
        with proton.scope("gemm.mm[k]", metrics={"M": 1, "N": 4096, "K": 4096}):
            body()

    def no_scope(body: Callable[[], object]) -> None:
        body()

    in_scope = ours if profiler == "ours" else protons
    calls = {
        "nothing": lambda: no_scope(tuple),
        "a scope": lambda: in_scope(tuple),
        "a launch": lambda: no_scope(x.neg_),
        "a launch in a scope": lambda: in_scope(x.neg_),
    }
    print(f"{profiler}, off, us per call:", per_call_us(dict(calls)))
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/profile"
        with profiling.profiling(profiling.ProfilingConfig(output)) if profiler == "ours" else protons_profile(output):
            print(f"{profiler}, on, us per call:", per_call_us(dict(calls)))


if __name__ == "__main__":
    if sys.argv[1] == "mm":
        mm(1)
        mm(128)
    else:
        scopes(sys.argv[1])
