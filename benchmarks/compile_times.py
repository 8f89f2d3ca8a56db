"""Times the driver's compilation of PTX modules, which is what a kernel's first call waits for.

The driver keeps the results on disk, so give it an empty folder in CUDA_CACHE_PATH.

Usage: compile_times.py MODULE.ptx.gz...
"""

import ctypes
import gzip
import multiprocessing
import sys
import time
from pathlib import Path

# Few enough that each has a core to itself.
PROCESSES = 8


def call(name: str, *arguments: object) -> None:
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if status != 0:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def seconds_to_load(path: Path) -> float:
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)

    ptx = gzip.decompress(path.read_bytes())
    module = ctypes.c_void_p()
    start = time.perf_counter()
    call("cuModuleLoadData", ctypes.byref(module), ptx)
    return time.perf_counter() - start


def main(*names: str) -> None:
    paths = [Path(name) for name in names]
    with multiprocessing.Pool(PROCESSES) as pool:
        times = pool.map(seconds_to_load, paths, chunksize=1)
    for seconds, path in sorted(zip(times, paths, strict=True)):
        print(f"{seconds:5.2f} s  {path.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
