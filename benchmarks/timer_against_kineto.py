"""Checks the bench's timer against torch.profiler, on the same spin kernel, and on a cold read.

Usage: timer_against_kineto.py PATH/TO/fixture-bench
"""

import ctypes
import gzip
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch

PTX = Path(__file__).parent.parent / "tokenspeed-tests/ptx/fixtures.sm_80.ptx.gz"
CLOCK_RATE_ATTRIBUTE = 13


def ours_us(bench: str, flags: str) -> dict[str, float]:
    output = subprocess.run([bench, *flags.split(), "--format", "json"], check=True, capture_output=True).stdout
    return {row["kernel"]: row["latency"]["p50"] for row in json.loads(output)["results"] if row["latency"]}


def kineto_us(name: str, blocks: int, threads: int, arguments: list[int], is_cold: bool = False) -> float:
    driver, ballast = ctypes.CDLL("libcuda.so.1"), torch.ones(64 << 20, device="cuda")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), gzip.decompress(PTX.read_bytes())) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, name.encode()) == 0
    values = [ctypes.c_int64(value) for value in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(200):
            if is_cold:
                ballast.max()
            assert driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, None, pointers, None) == 0
            torch.cuda.synchronize()
    return float(statistics.median(event.device_time for event in profile.events() if event.name == name))


def main(bench: str) -> None:
    print(torch.cuda.get_device_name())
    x, khz = torch.randn(8 << 20, device="cuda"), ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(khz), CLOCK_RATE_ATTRIBUTE, 0) == 0
    tensors = [x.data_ptr(), x.data_ptr() + 4]
    for ns in (1000, 5000, 50_000):
        print(f"spin of {ns} ns: torch.profiler {kineto_us('spin', 1, 1, [*tensors, ns * khz.value // 10**6]):.2f} us")
        times = ours_us(bench, f"--op test.first --shapes len=1,ns={ns}")
        print("  " + ", ".join(f"{kernel} {time:.2f}" for kernel, time in sorted(times.items())))
    theirs, ours = (
        kineto_us("read", len(x) // 1024, 256, tensors, True),
        ours_us(bench, f"read --shapes len={len(x)},ns=1"),
    )
    print(f"cold read of 32 MiB: torch.profiler {theirs:.2f} us, ours {ours['read']:.2f} us")


if __name__ == "__main__":
    main(sys.argv[1])
