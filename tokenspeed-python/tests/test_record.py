"""`record`, of programs that use only the CPU."""

import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import BENCH, PATIENCE_S, frames, record, recorded_calls, run

MODEL = """
    import torch
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8, bias=False))
    with torch.no_grad():
        for _ in range(3):
            with torch.profiler.record_function("decode"):
                print(model(torch.randn(4, 16)).sum().item())
"""


def gemms() -> dict[str, int]:
    return {shape: count for (kernel, shape), count in recorded_calls().items() if kernel.startswith("gemm.mm[")}


def test_a_model_prints_the_same_and_its_products_replay() -> None:
    done = record(MODEL)
    assert (done.returncode, done.stdout) == (0, run(sys.executable, "program.py").stdout)
    assert "warning" not in done.stderr
    assert "decode" in done.stderr
    assert gemms() == {"fp32: K=16, M=4, N=32, bias=true": 3, "fp32: K=32, M=4, N=8": 3}
    assert recorded_calls()["aten::relu", "float32[4,32]"] == 3

    replay = run(BENCH, "replay", "out", "--device", "cpu", "--bench-iters", "3", "--format", "json")
    assert replay.returncode == 0, replay.stderr
    output = json.loads(replay.stdout)
    assert {result["shape"]["N"] for result in output["results"] if result["outcome"] == "passed"} == {32, 8}
    assert output["losses"]["ranked"]
    assert run(BENCH, "report", "out").returncode == 0


def test_strides_lists_custom_operators_and_other_threads_are_seen() -> None:
    done = record("""
        import threading, torch

        @torch.library.custom_op("mine::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x + x

        def work():
            twice(torch.ones(6, 4, dtype=torch.bfloat16).T)
            torch.cat([torch.ones(2), torch.ones(3)])
            torch.ones(1, 2, 1, 2, 1, 3).neg()

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """)
    assert done.returncode == 0, done.stderr
    [profile] = Path("out").glob("*.hatchet")
    names = frames(profile)
    assert "mine::twice/<bfloat16[4,6]:[1,4]>" in names
    assert "aten::cat/<(float32[2] float32[3])>" in names
    assert "aten::neg/<float32[1,2,1,2,1,3]>" in names


def test_compiled_code_counts_its_runs_and_not_its_tracing() -> None:
    done = record("""
        import torch
        product = torch.compile(lambda a, b: (a @ b.T).relu(), backend="aot_eager")
        for _ in range(4):
            product(torch.ones(2, 8), torch.ones(5, 8))
    """)
    assert done.returncode == 0, done.stderr
    assert gemms() == {"fp32: K=8, M=2, N=5": 4}


def test_each_process_that_works_has_a_file() -> None:
    done = record("""
        import multiprocessing, torch

        def work(rows):
            torch.mm(torch.ones(rows, 8), torch.ones(5, 8).T)

        if __name__ == "__main__":
            work(1)
            for rows, method in [(2, "fork"), (3, "spawn")]:
                child = multiprocessing.get_context(method).Process(target=work, args=(rows,))
                child.start()
                child.join()
    """)
    assert "warning" not in done.stderr
    assert len(list(Path("out").iterdir())) == 3
    assert gemms() == {f"fp32: K=8, M={rows}, N=5": 1 for rows in [1, 2, 3]}


def test_only_the_time_between_delay_and_duration_counts() -> None:
    source = """
        import os, time, torch
        for rows, variable in [(1, None), (2, "TOKENSPEED_RECORD_BEGIN"), (3, "TOKENSPEED_RECORD_END")]:
            if variable:
                time.sleep(max(0, int(os.environ[variable]) / 1e9 + 0.5 - time.time()))
            torch.mm(torch.ones(rows, 8), torch.ones(5, 8).T)
    """
    assert record(source, "--delay", "15", "--duration", "3").returncode == 0
    assert gemms() == {"fp32: K=8, M=2, N=5": 1}


def test_the_programs_own_scopes_and_our_ops_are_in_the_same_file() -> None:
    record("""
        import torch
        from tokenspeed_rs import ops, profiling
        with profiling.scope("step"):
            ops.gemm.mm(torch.ones(2, 8), torch.ones(5, 8), out=torch.empty(2, 5))
    """)
    [profile] = Path("out").glob("*.hatchet")
    assert "step/aten::ones" in frames(profile)
    assert gemms() == {"fp32: K=8, M=2, N=5": 1}


def test_torch_profiler_still_works() -> None:
    done = record("""
        import torch
        with torch.profiler.profile() as profile:
            torch.mm(torch.ones(2, 8), torch.ones(5, 8).T)
        print([event.count for event in profile.key_averages() if event.key == "aten::mm"])
    """)
    assert done.stdout == "[1]\n", done.stderr


def test_a_program_that_starts_proton_runs_on_without_it() -> None:
    done = record("""
        import torch, triton.profiler as proton
        session = proton.start("theirs", hook="triton")
        with proton.scope("step", {"tokens": 2}):
            torch.mm(torch.ones(2, 8), torch.ones(5, 8).T)
        proton.deactivate(session)
        proton.finalize(session)
    """)
    assert done.returncode == 0, done.stderr
    assert "Proton is off" in done.stderr
    assert gemms() == {"fp32: K=8, M=2, N=5": 1}


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -KILL $$", -signal.SIGKILL)]
)
def test_input_output_and_the_end_pass_through(script: str, status: int) -> None:
    command = [str(BENCH), "record", "-o", "out", "--", "sh", "-c", f"cat; echo aside >&2; {script}"]
    done = subprocess.run(command, input="given", capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert (done.returncode, done.stdout) == (status, "given")
    assert done.stderr.startswith("aside\n")
    assert "nothing was recorded" in done.stderr


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_server_that_is_stopped_has_a_whole_profile(sent: signal.Signals) -> None:
    source = """
        import time, torch
        torch.mm(torch.ones(2, 8), torch.ones(5, 8).T)
        print("ready", flush=True)
        time.sleep(600)
    """
    command = [str(BENCH), "record", "-o", "out", "--", sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as recorder:
        assert recorder.stdout is not None
        recorder.stdout.readline()
        recorder.send_signal(sent)
        errors = recorder.communicate(timeout=PATIENCE_S)[1]
    assert recorder.returncode == -sent
    assert "missing" not in errors
    assert gemms() == {"fp32: K=8, M=2, N=5": 1}


def test_the_program_keeps_its_path_and_its_own_sitecustomize() -> None:
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("mark = 'own'")
    source = "import sys, sitecustomize; print(sitecustomize.mark, sys.path)"
    variables = {"PYTHONPATH": "site"}
    done = record(source, variables=variables)
    assert done.stdout == run(sys.executable, "program.py", variables=variables).stdout
    assert done.stdout.startswith("own")


def test_another_tools_injection_is_left_alone() -> None:
    variables = {"CUDA_INJECTION64_PATH": "libnsight.so"}
    done = record("import os; print(os.environ['CUDA_INJECTION64_PATH'])", variables=variables)
    assert (done.returncode, done.stdout) == (0, "libnsight.so\n")
    assert "holds CUPTI" in done.stderr


def test_a_second_recording_keeps_the_first() -> None:
    record(MODEL)
    assert "earlier-1" in record("pass").stderr
    assert len(list(Path("out/earlier-1").glob("*.hatchet"))) == 1


def test_a_missing_program_has_a_shells_status() -> None:
    done = run(BENCH, "record", "--", "no-such-program")
    assert done.returncode == 127
    assert "cannot run no-such-program" in done.stderr
