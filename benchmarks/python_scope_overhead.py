"""Measures what a `with` block of tokenspeed_rs costs a Python program, off and on.

Each block has three shape values and an empty body. The profiles use the host's clock, so no GPU is needed.
"""

import contextlib
import statistics
import tempfile
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager

from tokenspeed_rs import kernel, profiling
from tokenspeed_rs.nvtx import nvtx_range

CALLS = 2_000
ROUNDS = 201

SCOPE = 'with kernel_scope("gemm", "mm", "torch.bfloat16", kernel_name="k", M=1, N=4096, K=4096): pass'
PEER = SCOPE.replace("kernel_scope", "python_scope")
DECORATED = "decorated(1, 4096, 4096)"
RANGE = 'with nvtx_range("forward"): pass'
RECORD = 'capture.record("gemm", "mm", "k", "torch.bfloat16", {"M": 1, "N": 4096, "K": 4096})'

NOTHING = contextlib.nullcontext()


def python_scope(family: str, mode: str, dtype: str, *, kernel_name: str, **metrics: int) -> object:
    """The least that such a function costs in Python: it does not even look at a switch."""
    return NOTHING


@kernel(family="gemm", mode="mm", dtype="bf16")
def decorated(M: int, N: int, K: int) -> None:
    pass


NAMES = {
    "decorated": decorated,
    "kernel_scope": profiling.kernel_scope,
    "python_scope": python_scope,
    "nvtx_range": nvtx_range,
    "capture": profiling.ShapeCapture.get(),
}


def per_call_ns(statement: str) -> float:
    timer = timeit.Timer(statement, globals=NAMES)
    timer.timeit(1)
    return timer.timeit(CALLS) * 1e9 / CALLS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tree = profiling.ProfilingConfig(f"{folder}/profile", "tree", "host")
        trace = profiling.ProfilingConfig(f"{folder}/profile", "trace", "host")
        cases: dict[str, tuple[str, Callable[[], AbstractContextManager[object]]]] = {
            "an empty scope written in Python": (PEER, contextlib.nullcontext),
            "kernel_scope, off": (SCOPE, contextlib.nullcontext),
            "kernel_scope, tree": (SCOPE, lambda: profiling.profiling(tree)),
            "kernel_scope, trace": (SCOPE, lambda: profiling.profiling(trace)),
            "@kernel, off": (DECORATED, contextlib.nullcontext),
            "@kernel, tree": (DECORATED, lambda: profiling.profiling(tree)),
            "nvtx_range, off": (RANGE, contextlib.nullcontext),
            "ShapeCapture.record, off": (RECORD, contextlib.nullcontext),
            "ShapeCapture.record, on": (RECORD, lambda: profiling.shape_capture(f"{folder}/shapes.json")),
        }

        # The cases take turns, so that a change in the machine's load reaches all of them.
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(ROUNDS):
            for name, (statement, recording) in cases.items():
                with recording():
                    times[name].append(per_call_ns(statement))

    for name, rounds in times.items():
        print(f"{name:34} median {statistics.median(rounds):6.0f} ns, least {min(rounds):6.0f} ns")


if __name__ == "__main__":
    main()
