"""Checks the bench's timer against torch.profiler, on the same spin kernel, and on a cold read.

Usage: timer_against_kineto.py PATH/TO/fixture-bench
"""

import ctypes
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch

PTX = Path(__file__).parent.parent / "tokenspeed-tests/src/bin/fixture-bench/ptx/fixtures.ptx"
CLOCK_RATE_ATTRIBUTE = 13


def ours_us(bench: str, flags: str) -> dict[str, float]:
    output = subprocess.run([bench, *flags.split(), "--format", "json"], check=True, capture_output=True).stdout
    return {row["kernel"]: row["latency"]["p50"] for row in json.loads(output)["results"] if row["latency"]}


def kineto_us(ns: int) -> float:
    x = torch.zeros(2, device="cuda")
    driver = ctypes.CDLL("libcuda.so.1")
    module, function, khz = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    assert driver.cuModuleLoadData(ctypes.byref(module), PTX.read_bytes()) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"spin") == 0
    assert driver.cuDeviceGetAttribute(ctypes.byref(khz), CLOCK_RATE_ATTRIBUTE, 0) == 0
    values = [ctypes.c_int64(value) for value in (x.data_ptr(), x.data_ptr() + 4, ns * khz.value // 10**6)]
    arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(200):
            assert driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0
            torch.cuda.synchronize()
    return float(statistics.median(event.device_time for event in profile.events() if event.name == "spin"))


def main(bench: str) -> None:
    print(torch.cuda.get_device_name())
    for ns in (1000, 5000, 50_000):
        print(f"spin of {ns} ns: torch.profiler {kineto_us(ns):.2f} us")
        for cache in ("warm", "cold"):
            times = ours_us(bench, f"--op test.first --shapes len=1,ns={ns} --cache {cache}")
            print(f"  {cache}: " + ", ".join(f"{kernel} {time:.2f}" for kernel, time in sorted(times.items())))
    print(f"cold read of 32 MiB: {ours_us(bench, f'read --shapes len={8 << 20},ns=1')['read']:.2f} us")


if __name__ == "__main__":
    main(sys.argv[1])
