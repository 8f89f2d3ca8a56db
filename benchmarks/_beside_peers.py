"""What the scripts share that time a peer outside the bench, because it needs operands in a layout of its own."""

import json
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

import torch
from ratio_to_baseline import Result, our_priorities, time_us

SAMPLES = 15
Call = Callable[[], object]
Problem = dict[str, Any]


def normal(*dims: int) -> torch.Tensor:
    return torch.randn(dims, device="cuda", dtype=torch.bfloat16)


def times_us(calls: list[Call]) -> list[float]:
    """For each call, the median sum of its kernel times with a cold L2. That leaves out the gaps between kernels."""
    ballast = torch.ones(64 << 20, device="cuda")
    for call in calls:
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            for _ in range(SAMPLES):
                ballast.max()
                # These two mark where the call starts and ends.
                torch.cuda._sleep(1)
                call()
                torch.cuda._sleep(1)
                torch.cuda.synchronize()

    spans = [0.0]
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    for event in sorted(on_device, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            spans.append(0.0)
        else:
            spans[-1] += event.device_time
    samples = spans[1::2]
    if len(samples) != len(calls) * SAMPLES:
        raise RuntimeError("torch.profiler lost some of the kernels")
    return [statistics.median(samples[first : first + SAMPLES]) for first in range(0, len(samples), SAMPLES)]


def our_results(bench: str, problems: list[Problem], dtype: str, *arguments: str) -> list[Result]:
    """For each problem, the bench's result of the kernel that selection picks. The bench also gets `arguments`."""
    command = [bench, *arguments, "--dtype", dtype, "--shapes", json.dumps(problems), "--format", "json"]
    command += ["--bench-iters", str(SAMPLES), "--warmup-iters", "2"]
    save = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    priorities = our_priorities(bench)
    ours = [result for result in save["results"] if result["kernel"] in priorities]
    passed = [result for result in ours if result["outcome"] in ("passed", "unverified")]

    def is_of(problem: Problem, result: Result) -> bool:
        keys = {"op": f"{result['family']}.{result['mode']}", **result["shape"]}
        return problem.items() <= keys.items()

    def selected(problem: Problem) -> Result:
        results: list[Result] = [result for result in passed if is_of(problem, result)]
        # A problem with fewer options matches those with more, too.
        return max(results, key=lambda result: (-len(result["shape"]), priorities[result["kernel"]]))

    return [selected(problem) for problem in problems]


def our_times_us(bench: str, problems: list[Problem], dtype: str) -> list[float]:
    return [time_us(result) for result in our_results(bench, problems, dtype)]


def print_summary(ratios: list[float]) -> None:
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x")
