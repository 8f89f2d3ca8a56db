"""Running programs, and reading what they wrote."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from tokenspeed_rs.profiling import ProfilingConfig

BENCH = Path(sys.executable).with_name("tokenspeed-bench")
HOST_TREE = ProfilingConfig(backend="host")
PATIENCE_S = 120
RECORD_ALL = {"TOKENSPEED_KERNEL_PROFILE": "1", "TOKENSPEED_KERNEL_CAPTURE_SHAPES": "1"}


def run(*command: str | Path, variables: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    environment = os.environ | (variables or {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, check=False)


def run_python(source: str, variables: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    Path("program.py").write_text(textwrap.dedent(source))
    return run(sys.executable, "program.py", variables=variables)


def record(source: str, *flags: str, variables: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    Path("program.py").write_text(textwrap.dedent(source))
    return run(BENCH, "record", "-o", "out", *flags, "--", sys.executable, "program.py", variables=variables)


def recorded_calls() -> dict[tuple[str, str], int]:
    """By kernel and shape."""
    done = run(BENCH, "summary", "out", "--format", "json", "--top", "1000")
    assert done.returncode == 0, done.stderr
    return {(row["kernel"], row["shape"]): row["calls"] for row in json.loads(done.stdout)["shapes"]}


def outcomes(*args: str) -> dict[str, str]:
    """Of each kernel, in a run of the bench on one shape."""
    done = run(BENCH, *args, "--save", "outcomes.json")
    print(done.stdout, done.stderr)
    return {result["kernel"]: result["outcome"] for result in read_json("outcomes.json")["results"]}


def read_json(path: str | Path) -> Any:
    return json.loads(Path(path).read_text())


def frames(path: str | Path = "profile.hatchet") -> dict[str, dict[str, Any]]:
    """The metrics of each frame of a tree, by its path from the root."""
    found = {}
    waiting = [("", child) for child in read_json(path)[0]["children"]]
    while waiting:
        prefix, frame = waiting.pop()
        name = prefix + frame["frame"]["name"]
        found[name] = frame["metrics"]
        waiting.extend((f"{name}/", child) for child in frame["children"])
    return found


def calls(path: str | Path = "profile.hatchet") -> dict[str, int]:
    """The same for the number of calls, where there are any."""
    return {name: metrics["count"] for name, metrics in frames(path).items() if metrics.get("count")}
