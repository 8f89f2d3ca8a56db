"""Times attention and the row ops beside PyTorch: by CUPTI, with L2 cleared by a read, median of 15.

Usage: ops_against_pytorch.py PATH/TO/tokenspeed-bench [BENCH_ARGUMENT...]
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

SAMPLES = 15
HEADS = {"num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128}
DECODE = [(1, 1024), (1, 32768), (8, 4096), (64, 2048), (128, 4096)]
PREFILL = [(4, 2048), (1, 8192)]
Shape = dict[str, Any]
Peers = dict[str, Callable[[], float]]


def normal(*dims: int) -> torch.Tensor:
    return torch.randn(dims, device="cuda", dtype=torch.bfloat16)


def time_us(call: Callable[[], object]) -> float:
    """The sum of the call's kernel times, which leaves out the gaps between them."""
    ballast = torch.ones(64 << 20, device="cuda")
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(SAMPLES):
            ballast.max()
            # These two mark where the call starts and ends.
            torch.cuda._sleep(1)
            call()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    times = [0.0]
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    for event in sorted(on_device, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            times.append(0.0)
        else:
            times[-1] += event.device_time
    return statistics.median(times[1::2])


def attention_us(backend: SDPBackend, batch: int, queries: int, keys: int) -> float:
    q, k, v = normal(batch, 32, queries, 128), normal(batch, 8, keys, 128), normal(batch, 8, keys, 128)
    with sdpa_kernel(backend):
        return time_us(lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True))


def attention(*sizes: int) -> Peers:
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    return {name: partial(attention_us, backend, *sizes) for name, backend in backends.items()}


def cases() -> list[tuple[Shape, Peers]]:
    x, logits, weight = normal(16384, 4096), normal(64, 128256), normal(4096)
    copy_us = time_us(partial(torch.empty_like(x).copy_, x))

    def copy(bytes_per_element: float) -> Peers:
        return {"copy": lambda: copy_us * bytes_per_element / 4}

    rmsnorm = {"rms_norm": partial(time_us, lambda: functional.rms_norm(x, [4096], weight))}
    rows, quantize = {"M": 16384, "N": 4096}, {"op": "quantization.fp8_with_scale", "M": 16384, "K": 4096}
    return [
        *(({"op": "attention.decode", "batch": b, "seq_len": s, **HEADS}, attention(b, 1, s)) for b, s in DECODE),
        *(
            ({"op": "attention.mha_prefill", "batch": b, "total_q": b * s, **HEADS}, attention(b, s, s))
            for b, s in PREFILL
        ),
        ({"op": "norm.rmsnorm", **rows}, copy(4) | rmsnorm),
        ({"op": "norm.rmsnorm", **rows, "residual": True}, copy(8)),
        ({"op": "activation.silu_and_mul", **rows}, copy(6)),
        (quantize, copy(3)),
        ({**quantize, "granularity": "token_group"}, copy(3 + 4 / 128)),
        ({**quantize, "granularity": "tensor"}, copy(3)),
        ({"op": "sampling.argmax", "M": 64, "N": 128256}, {"argmax": partial(time_us, lambda: logits.argmax(1))}),
    ]


def main(bench: list[str]) -> None:
    shapes, peers = zip(*cases(), strict=True)
    flags = ["--shapes", json.dumps(shapes), "--bench-iters", str(SAMPLES), "--format", "json"]
    results = json.loads(subprocess.run([*bench, *flags], check=False, stdout=subprocess.PIPE).stdout)["results"]
    problems: dict[str, list[tuple[float, str]]] = {}
    for result in results:
        timed = problems.setdefault(json.dumps([result["mode"], result["shape"]]), [])
        if result["outcome"] in ("passed", "unverified"):
            timed.append((result["latency"]["p50"], result["kernel"]))
        elif result["outcome"] != "skipped":
            print(result["kernel"], result["outcome"], result["reason"])
    print(torch.cuda.get_device_name())
    for shape, timed, theirs in zip(shapes, problems.values(), peers, strict=True):
        print(*(value for key, value in shape.items() if key not in HEADS))
        times = {name: measure() for name, measure in theirs.items()}
        for ours, kernel in sorted(timed):
            ratios = (f"{time / ours:5.2f}x {name} ({time:.1f} us)" for name, time in times.items())
            print(f"  {kernel:32}{ours:8.1f} us", *ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
