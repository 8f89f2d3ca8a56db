"""The command that the wheel installs."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import tokenspeed_rs
from support import BENCH, PATIENCE_S, run

SMALL_MM = ["--device", "cpu", "--op", "gemm.mm", "--dtype", "fp32", "--shapes", "M=2,N=8,K=16"]


def test_it_has_the_version_of_the_package() -> None:
    assert run(BENCH, "--version").stdout == f"tokenspeed-bench {tokenspeed_rs.__version__}\n"


def test_a_worker_verifies_and_times() -> None:
    # The current folder is not on the worker's path.
    Path("tokenspeed_rs.py").write_text("raise SystemExit(9)")
    done = run(BENCH, *SMALL_MM, "--export", "run.json")
    assert done.returncode == 0, done.stderr
    results = json.loads(Path("run.json").read_text())
    assert any(result["numerics_passed"] and result["median_latency_us"] > 0 for result in results)


def test_a_usage_error_has_its_status() -> None:
    done = run(BENCH, "--no-such-flag")
    assert done.returncode == 2
    assert "Usage: tokenspeed-bench" in done.stderr


def test_ctrl_c_ends_a_run_and_its_worker() -> None:
    command = [str(BENCH), *SMALL_MM, "--bench-iters", "5000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as bench:
        try:
            children = Path(f"/proc/{bench.pid}/task/{bench.pid}/children")
            while bench.poll() is None and not children.read_text():
                time.sleep(0.01)
            worker = int(children.read_text())
            bench.send_signal(signal.SIGINT)
            errors = bench.communicate(timeout=PATIENCE_S)[1]
        finally:
            bench.kill()
    assert bench.returncode == 128 + signal.SIGINT
    assert "Traceback" not in errors
    assert not os.path.exists(f"/proc/{worker}")
