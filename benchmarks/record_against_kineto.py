"""Checks what `tokenspeed-bench record` sees of a Llama's decode, and times what it costs beside other profilers.

Two copies of recorded_llama.py take turns, one of them under `record`. It exits 1 if their tokens differ, or if a
GEMM's count is wrong.

Usage: record_against_kineto.py FOLDER
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from recorded_llama import GEOMETRY, ROUNDS, STEPS, Answer

PROGRAM = [sys.executable, str(Path(__file__).with_name("recorded_llama.py"))]
# A running profile's partial file lags by at most this.
LAG_S = 5


class Llama:
    def __init__(self, *prefix: str) -> None:
        self.process = subprocess.Popen([*prefix, *PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.idle_since = 0.0

    def answer(self) -> Answer:
        assert self.process.stdout is not None
        answer: Answer = json.loads(self.process.stdout.readline())
        self.idle_since = time.monotonic()
        return answer

    def decode(self, mode: str, profiler: str = "none") -> Answer:
        print(mode, profiler, file=self.process.stdin, flush=True)
        return self.answer()


def totals(recorded: Llama, folder: str) -> tuple[float, Counter[str]]:
    """The time of all kernels so far, and the GEMMs' calls by shape."""
    time.sleep(max(0, recorded.idle_since + LAG_S - time.monotonic()))
    command = ["tokenspeed-bench", "summary", folder, "--format", "json", "--top", "100000"]
    summary: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    gemms: Counter[str] = Counter()
    for row in summary["shapes"]:
        # Compiled code also makes the rotary angles by a product, in fp32.
        if row["kernel"].startswith("gemm.mm[") and row["shape"].startswith("bf16"):
            gemms[row["shape"]] += row["calls"]
    return summary["total_ns"], gemms


def expected_gemms(steps: int) -> Counter[str]:
    hidden, inner, layers = (GEOMETRY[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    kv_width = hidden // GEOMETRY["num_attention_heads"] * GEOMETRY["num_key_value_heads"]
    per_step = {
        (hidden, hidden): 2 * layers,
        (kv_width, hidden): 2 * layers,
        (inner, hidden): 2 * layers,
        (hidden, inner): layers,
        (GEOMETRY["vocab_size"], hidden): 1,
    }
    return Counter({f"bf16: K={k}, M=1, N={n}": calls * steps for (n, k), calls in per_step.items()})


def main(folder: str) -> int:
    plain = Llama()
    recorded = Llama("tokenspeed-bench", "record", "-o", folder, "--")
    plain.answer()
    recorded.answer()

    # CUPTI slows a process even after it has stopped, so these come first.
    bare = {mode: plain.decode(mode) for mode in STEPS}
    cupti = {mode: plain.decode(mode, "cupti") for mode in STEPS}
    is_right = True
    earlier_ns, earlier_gemms = totals(recorded, folder)
    for mode in STEPS:
        ours = recorded.decode(mode)
        kineto = plain.decode(mode, "kineto")
        total_ns, gemms = totals(recorded, folder)
        has_same_tokens = ours["tokens"] == bare[mode]["tokens"]
        has_exact_gemms = gemms - earlier_gemms == expected_gemms(STEPS[mode] * ROUNDS)
        is_right &= has_same_tokens and has_exact_gemms

        print(f"{mode}: a step takes {bare[mode]['step_us']:.0f} us")
        for name, answer in [("bare CUPTI", cupti[mode]), ("record", ours), ("torch.profiler", kineto)]:
            print(f"  {name:15}{answer['step_us'] / bare[mode]['step_us'] - 1:+.1%}")
        print(f"  our kernel total is {(total_ns - earlier_ns) / kineto['kernel_ns']:.4f} of torch.profiler's")
        print(f"  same tokens: {has_same_tokens}; exact GEMMs: {has_exact_gemms or gemms - earlier_gemms}", flush=True)
        earlier_ns, earlier_gemms = total_ns, gemms

    plain.process.communicate()
    recorded.process.communicate()
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
