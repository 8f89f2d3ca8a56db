"""The program that record_against_kineto.py records: a `transformers` Llama with random weights.

It decodes when asked. Each line of stdin is a mode and a profiler, and is answered with a line of JSON.
"""

import contextlib
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

STEPS = {"eager": 12, "graphs": 64}
ROUNDS = 5
# Llama-3.2-1B.
GEOMETRY = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CACHE_LENGTH = 1024
CUPTI_CONCURRENT_KERNEL = 10
CUPTI_BUFFER_BYTES = 8 << 20

Answer = dict[str, Any]


@contextlib.contextmanager
def bare_cupti(_: Answer) -> Iterator[None]:
    """Kernel records that nothing reads."""
    cupti = ctypes.CDLL("libcupti.so.13")
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    word = ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(None, word, word, word)  # type: ignore[untyped-decorator]
    def lend(buffer: Any, size: Any, most_records: Any) -> None:
        buffer[0] = libc.malloc(CUPTI_BUFFER_BYTES)
        size[0] = CUPTI_BUFFER_BYTES
        most_records[0] = 0

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)  # type: ignore[untyped-decorator]
    def take_back(_context: int, _stream: int, buffer: int, _size: int, _filled: int) -> None:
        libc.free(ctypes.c_void_p(buffer))

    if cupti.cuptiActivityRegisterCallbacks(lend, take_back) or cupti.cuptiActivityEnable(CUPTI_CONCURRENT_KERNEL):
        raise RuntimeError("CUPTI did not start")
    yield
    cupti.cuptiActivityDisable(CUPTI_CONCURRENT_KERNEL)
    cupti.cuptiActivityFlushAll(1)


@contextlib.contextmanager
def kineto(answer: Answer) -> Iterator[None]:
    import torch

    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    events = profile.profiler.kineto_results.events()
    on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    answer["kernel_ns"] = sum(event.duration_ns() for event in on_gpu if not event.is_user_annotation())


PROFILERS: dict[str, Callable[[Answer], contextlib.AbstractContextManager[object]]] = {
    "none": contextlib.nullcontext,
    "cupti": bare_cupti,
    "kineto": kineto,
}


def main() -> None:
    import torch
    import transformers

    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    # Otherwise each process times its reductions, and may add in another order.
    torch._inductor.config.deterministic = True
    config = transformers.LlamaConfig(**GEOMETRY)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        cache = transformers.StaticCache(config, max_cache_len=CACHE_LENGTH)
        positions = torch.arange(CACHE_LENGTH).view(-1, 1, 1)
        tokens = torch.ones(CACHE_LENGTH, 1, 1, dtype=torch.long)

    def step(token: Any, position: Any) -> Any:
        return model(token, position_ids=position, past_key_values=cache).logits.argmax(-1)

    steps = {"eager": step, "graphs": torch.compile(step, mode="reduce-overhead")}

    def step_us(mode: str) -> float:
        cache.reset()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(STEPS[mode]):
            tokens[index + 1] = steps[mode](tokens[index], positions[index])
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / STEPS[mode]

    for mode in steps:
        step_us(mode)
    print("{}", flush=True)
    for line in sys.stdin:
        mode, profiler = line.split()
        answer: Answer = {}
        with PROFILERS[profiler](answer):
            answer["step_us"] = statistics.median(step_us(mode) for _ in range(ROUNDS))
        answer["tokens"] = tokens[: STEPS[mode] + 1].cpu().flatten().tolist()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
