"""Counts how often `compare` reports a regression between runs of one build, and with a planted one.

Usage: compare_reliability.py PATH/TO/fixture-bench SLOWDOWN BENCH_ARGUMENT...
A slowdown of 0 only compares the build with itself.
"""

import json
import os
import subprocess
import sys
import tempfile

TRIES = 20


def main(bench: str, slowdown: str, arguments: list[str]) -> None:
    def run(save: str, planted: str) -> None:
        environment = {**os.environ, "FIXTURE_SLOWDOWN": planted}
        subprocess.run([bench, *arguments, "--save", save], check=True, capture_output=True, env=environment)

    def compare(old: str, new: str) -> tuple[bool, list[float]]:
        done = subprocess.run([bench, "compare", old, new, "--format", "json"], check=False, capture_output=True)
        return done.returncode == 1, [case["change_pct"] for case in json.loads(done.stdout)["cases"]]

    false_alarms, found = 0, 0
    drifts: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        run(f"{folder}/0", "0")
        for index in range(TRIES):
            old, new = f"{folder}/{index}", f"{folder}/{index + 1}"
            run(new, "0")
            is_regression, changes = compare(old, new)
            false_alarms += is_regression
            drifts += map(abs, changes)
            if float(slowdown) > 0:
                run(f"{folder}/slow", slowdown)
                found += compare(new, f"{folder}/slow")[0]
    print(f"same build: {false_alarms} of {TRIES} called a regression; the largest change was {max(drifts):.1f}%")
    if float(slowdown) > 0:
        print(f"planted {float(slowdown):.0%}: found in {found} of {TRIES}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
