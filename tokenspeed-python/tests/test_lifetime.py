"""What the variables start, and what each end of a process leaves."""

import signal
from pathlib import Path

import pytest

from support import BENCH, RECORD_ALL, calls, read_json, run, run_python

PRELUDE = """
import multiprocessing, os, pathlib, signal, sys, threading, time
from tokenspeed_rs import profiling

def work(name):
    with profiling.scope(name):
        shape = {"shape": (2, 128), "granularity": "token"}
        profiling.ShapeCapture.get().record("quantization", "fp8_with_scale", name, "bf16", shape)
"""


def names(path: str | Path = "shapes.json") -> list[str]:
    return [call["kernel_name"] for call in read_json(path)]


def test_nothing_is_written_or_imported_unasked() -> None:
    done = run_python(PRELUDE + "work('a'); print({'torch', 'numpy', 'triton'} & set(sys.modules))")
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert [path.name for path in Path().iterdir()] == ["program.py"]


def test_the_variables_are_read_once() -> None:
    outputs = {
        "TOKENSPEED_KERNEL_PROFILE_OUTPUT": "run",
        "TOKENSPEED_KERNEL_PROFILE_DATA": "trace",
        "TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT": "calls.json",
    }
    program = """
print(profiling.ProfilingState.get().active, profiling.ShapeCapture.get().enabled)
work("a")
profiling.stop_profiling()
profiling.bootstrap_profiling_from_env()
print(profiling.ProfilingState.get().active)
"""
    done = run_python(PRELUDE + program, RECORD_ALL | outputs)
    assert (done.stdout, done.stderr) == ("True True\nFalse\n", "")
    assert "a" in [event["name"] for event in read_json("run.chrome_trace")["traceEvents"]]
    assert names("calls.json") == ["a"]


def test_variables_that_are_set_after_the_import_start_at_a_bootstrap() -> None:
    program = f"""
os.environ.update({RECORD_ALL})
work("before")
profiling.bootstrap_profiling_from_env()
work("after")
"""
    assert run_python(PRELUDE + program).stderr == ""
    assert calls() == {"after": 1}
    assert names() == ["after"]


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("raise KeyError", 1),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(4)); signal.raise_signal(signal.SIGTERM)", 4),
        ("threading.Thread(target=profiling.scope('daemon')(time.sleep), args=[60], daemon=True).start()", 0),
    ],
)
def test_the_files_are_complete_however_the_program_ends(end: str, status: int) -> None:
    done = run_python(PRELUDE + f"with profiling.scope('main'):\n    work('a')\n    {end}", RECORD_ALL)
    assert done.returncode == status, done.stderr
    assert "tokenspeed-kernel" not in done.stderr
    assert calls().items() >= {"main": 1, "main/a": 1}.items()
    assert names() == ["a"]


def test_a_kill_leaves_a_partial_capture_that_the_bench_reads() -> None:
    program = """
work("a")
partial = pathlib.Path("shapes.json.partial")
while not (partial.exists() and b"128" in partial.read_bytes()):
    time.sleep(0.1)
time.sleep(1.5)
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run_python(PRELUDE + program, RECORD_ALL).returncode == -signal.SIGKILL
    done = run(BENCH, "replay", "shapes.json.partial", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert "K=128, M=2" in done.stdout


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_writes_files_of_its_own(method: str) -> None:
    program = f"""
if __name__ == "__main__":
    with profiling.scope("parent"):
        child = multiprocessing.get_context("{method}").Process(target=work, args=["child"])
        child.start()
        child.join()
        work("own")
    print(child.pid, child.exitcode)
"""
    done = run_python(PRELUDE + program, RECORD_ALL)
    pid, status = done.stdout.split()
    assert status == "0", done.stderr
    assert calls() == {"parent": 1, "parent/own": 1}
    assert names() == ["own"]
    assert calls(f"profile-pid{pid}.hatchet") == {"child": 1}
    assert names(f"shapes-pid{pid}.json") == ["child"]


def test_a_forked_child_leaves_the_blocks_of_its_parent_without_writing_them() -> None:
    program = """
with profiling.profiling(profiling.ProfilingConfig(backend="host")), profiling.shape_capture(), profiling.scope("main"):
    is_parent = os.fork()
    work("parent" if is_parent else "child")
if is_parent:
    print(os.wait()[1])
"""
    done = run_python(PRELUDE + program)
    assert done.stdout == "0\n", done.stderr
    assert calls() == {"main": 1, "main/parent": 1}
    assert names() == ["parent"]
    assert sorted(path.name for path in Path().iterdir()) == ["profile.hatchet", "program.py", "shapes.json"]
