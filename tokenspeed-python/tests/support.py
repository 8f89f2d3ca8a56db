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


def read_json(path: str | Path) -> Any:  # noqa: ANN401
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
