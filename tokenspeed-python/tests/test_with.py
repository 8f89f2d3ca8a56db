"""Python kernels in the bench."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from support import BENCH, RECORD_ALL, read_json, run

KERNELS = Path(__file__).with_name("kernels.py")
SMALL = ["--device", "cpu", "--dtype", "fp32", "--shapes", "M=3,N=8,K=16"]


def bench(*args: str, file: str | Path = KERNELS) -> subprocess.CompletedProcess[str]:
    return run(BENCH, *args, "--with", file)


def write_kernel(name: str, options: str = "", file: str = "mine.py") -> None:
    source = f"import tokenspeed_rs\n@tokenspeed_rs.kernel(family='gemm', mode='mm', {options})\ndef {name}(op): ..."
    Path(file).write_text(source)


@pytest.mark.parametrize("name", ["right", "prepared", "grid", "named", "legacy"])
def test_a_right_kernel_is_verified_and_timed(name: str) -> None:
    done = bench(name, *SMALL, "--export", "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    [result] = [result for result in read_json("run.json") if result["kernel_name"] == name]
    assert result["numerics_passed"]
    assert result["median_latency_us"] > 0
    assert result["solution"] == "kernels"


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("right", "fp16", "M=3,N=8,K=16"),
        ("bf16", "bf16", "M=3,N=8,K=16"),
        ("right", "fp32", "M=3,N=8,K=16,bias=true,alpha=true"),
        ("right", "fp32", "M=3,N=8,K=16,strided=true"),
        ("argmax", "fp32", "M=3,N=40"),
    ],
)
def test_it_gets_other_dtypes_options_and_ops(name: str, dtype: str, shape: str) -> None:
    done = bench("verify", name, "--device", "cpu", "--dtype", dtype, "--shapes", shape)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASS" in done.stdout


@pytest.mark.parametrize(
    ("name", "failures"), [("grid", ["BLOCK=2,SKIP=True", "BLOCK=4,SKIP=True"]), ("named", ["idle"])]
)
def test_each_configuration_reaches_the_kernel(name: str, failures: list[str]) -> None:
    bench(name, *SMALL, "--configs", "--export", "run.json")
    failed = [result["kernel_name"] for result in read_json("run.json") if result["numerics_passed"] is False]
    assert sorted(failed) == [f"{name}@{config}" for config in failures]


@pytest.mark.parametrize(("device", "is_left_out"), [("cuda", True), ("cpu", False)])
def test_a_note_names_a_kernel_for_another_device(device: str, is_left_out: bool) -> None:
    write_kernel("my_mm", f"device={device!r}")
    done = bench("--op", "gemm.mm", *SMALL, file="mine.py")
    assert ("note: left out my_mm, which cannot run on cpu" in done.stderr) == is_left_out


def test_a_wrong_kernel_fails_with_a_command_that_reproduces_it() -> None:
    done = bench("wrong", *SMALL)
    assert done.returncode == 1
    command = done.stdout.partition("reproduce with: ")[2].splitlines()[0]
    again = run(*shlex.split(command))
    assert again.returncode == 1
    assert "FAIL" in again.stdout


def test_a_kernel_that_returns_early_in_timed_calls_fails() -> None:
    assert bench("verify", "tires", *SMALL).returncode == 0
    done = bench("tires", *SMALL, "--bench-iters", "100")
    assert done.returncode == 1
    assert "FAIL" in done.stdout


def test_each_bad_kernel_costs_only_its_own_case() -> None:
    done = bench("--op", "gemm.mm", *SMALL, "--timeout", "3", "--bench-iters", "5", "--export", "run.json")
    assert done.returncode == 1
    passed = {result["kernel_name"] for result in read_json("run.json") if result["numerics_passed"]}
    assert passed >= {"right", "prepared", "cpu_packed_mm"}
    assert passed.isdisjoint({"wrong", "writes_input", "keeps_operand", "raises", "crashes", "hangs"})

    assert "skipped declines: needs a full moon" in done.stdout
    assert 'raise KeyError("no such tile")' in done.stdout
    assert "read-only" in done.stdout
    assert "this operand's call has returned" in done.stdout
    assert "in hangs" in done.stderr
    assert "in crashes" in done.stderr


def test_compiling_is_no_hang() -> None:
    assert bench("compiles", *SMALL, "--timeout", "2").returncode == 0


def test_a_view_that_is_kept_outlives_its_problem() -> None:
    done = bench("keeps_view", *SMALL, "--shapes", "M=300,N=300,K=300", "--shapes", "M=301,N=8,K=16")
    assert done.returncode == 0, done.stdout + done.stderr


def test_list_has_the_options_and_none_of_what_a_file_prints() -> None:
    done = run(BENCH, f"--with={KERNELS}", "list", "--json", "--with", KERNELS)
    [right] = [kernel for kernel in json.loads(done.stdout) if kernel["name"] == "right"]
    assert (right["priority"], right["crate"]) == (7, "kernels")
    assert done.stderr.count("loading") == 1


def test_a_file_imports_its_neighbours() -> None:
    Path("folder").mkdir()
    write_kernel("neighbour", file="folder/other.py")
    Path("folder/mine.py").write_text("import other")
    assert "neighbour" in bench("list", "--with", "folder/mine.py", file="folder/other.py").stdout


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cpu_packed_mm", "", "mine.py:2"),
        ("mine", "device='tpu'", "unknown device"),
        ("mine", "requires=['memory:magic']", "unknown feature"),
        ("mine", "constraints=['K %']", "SyntaxError"),
        ("mine", "dtypes=['fp17']", 'unknown dtype "fp17"'),
        ("mine", "dtypes='fp32'", "dtypes takes a list"),
        ("mine", "supports=['bais']", '"bais" is not an option'),
        ("mine", "tolerance='loose'", "unknown tolerance"),
        ("mine", "priority=20", "from 0 to 19"),
        ("mine", "configs={'BLOCK': []}", "axes that have values"),
        ("mine", "prepare=print", "(op, prepared)"),
        ("not a name", "", "SyntaxError"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(name: str, options: str, message: str) -> None:
    write_kernel(name, options)
    done = bench("list", file="mine.py")
    assert done.returncode == 2
    assert 'mine.py", line' in done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(("file", "message"), [("missing.py", "there is no file"), ("../crate", "takes a .py file")])
def test_a_bad_path_is_refused(file: str, message: str) -> None:
    done = bench("list", file=file)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_file_with_no_kernel_gets_a_warning() -> None:
    write_kernel("mine", "profile_only=True")
    assert "has no kernel for the bench" in bench("list", file="mine.py").stderr


def test_loading_a_file_starts_no_capture_over_an_input() -> None:
    record = {"family": "gemm", "mode": "mm", "kernel_name": "k", "dtype": "torch.float32", "timestamp_ns": 1}
    capture = json.dumps([record | {"shape_params": {"M": 2, "N": 8, "K": 16}}])
    Path("shapes.json").write_text(capture)
    write_kernel("mine")
    done = run(BENCH, "replay", "shapes.json", "--with", "mine.py", variables=RECORD_ALL)
    assert "TOKENSPEED_KERNEL_CAPTURE_SHAPES" in done.stderr
    assert Path("shapes.json").read_text() == capture
