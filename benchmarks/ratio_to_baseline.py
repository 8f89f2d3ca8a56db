"""Prints our best kernel's speed over the baseline's, per shape of a save and as a geometric mean.

Usage: ratio_to_baseline.py SAVE...
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path


def report(save: Path) -> None:
    times: dict[str, dict[str, tuple[float, str]]] = defaultdict(dict)
    results = json.loads(save.read_text())["results"]
    for result in results:
        if result["outcome"] in ("passed", "unverified"):
            shape = "×".join(str(result["shape"][key]) for key in "MNK")
            side = "theirs" if result["solution"] == "cublas" else "ours"
            entry = (result["latency"]["p50"], result["kernel"])
            times[shape][side] = min(entry, times[shape].get(side, entry))
    print(f"{results[0]['environment']['device']}, {results[0]['dtype']}")
    ratios = []
    for shape, sides in times.items():
        (ours, kernel), (theirs, peer) = sides["ours"], sides["theirs"]
        ratios.append(theirs / ours)
        print(f"{shape:>18} {kernel:>22} {ours:8.1f} us {peer:>12} {theirs:8.1f} us {ratios[-1]:5.2f}x")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        report(Path(argument))
