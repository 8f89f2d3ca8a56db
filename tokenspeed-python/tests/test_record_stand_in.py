"""The GPU's side of `record`, against the stand-in for the driver and CUPTI. Each of its kernels takes 1 µs."""

import json
from pathlib import Path

import pytest

from support import BENCH, record, recorded_calls, run

STAND_IN = Path(__file__).parents[2] / "tokenspeed-tests/tests/data/cuda.c"
PYTORCH = """
    import ctypes, os, torch
    driver = ctypes.CDLL("libcuda.so.1")
    ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
    config, name, graph = ctypes.create_string_buffer(64), ctypes.create_string_buffer(b"tile"), ctypes.c_void_p()

    @torch.library.custom_op("mine::launch", mutates_args=())
    def launch(x: torch.Tensor) -> None:
        driver.cuLaunchKernelEx(config, name, None)

    launch(torch.ones(1))
    launch(torch.ones(2))
    driver.cuStreamBeginCapture_v2(None)
    launch(torch.ones(3))
    driver.cuStreamEndCapture(None, ctypes.byref(graph))
    driver.cuGraphInstantiateWithFlags(ctypes.byref(graph), graph)
    for _ in range(5):
        driver.cuGraphLaunch(graph)
    print("done")
"""
PLAIN = """
    #include <dlfcn.h>
    #include <stdlib.h>
    int cuLaunchKernelEx(void* config, const char* name, void** arguments);
    int main(void) {
        void* injection = dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_NOW);
        ((int (*)(void))dlsym(injection, "InitializeInjection"))();
        long config[8] = {0};
        for (int i = 0; i < 7; ++i) cuLaunchKernelEx(config, "tile", 0);
    }
"""


@pytest.fixture(autouse=True)
def stand_in(clean_slate: None, monkeypatch: pytest.MonkeyPatch) -> None:
    assert run("cc", "-shared", "-fPIC", "-w", STAND_IN, "-o", "libcuda.so.1").returncode == 0
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    monkeypatch.setenv("TOKENSPEED_KERNEL_CUPTI_PATH", str(Path("libcuda.so.1").absolute()))


def test_an_operator_has_its_kernels_and_counts_at_every_replay() -> None:
    done = record(PYTORCH)
    assert done.stdout == "done\n", done.stderr
    launches = {shape: count for (kernel, shape), count in recorded_calls().items() if kernel == "tile"}
    assert launches == {f"mine::launch float32[{size}]": count for size, count in [(1, 1), (2, 1), (3, 5)]}


def test_a_program_with_no_python_has_its_kernels_times() -> None:
    Path("plain.c").write_text(PLAIN)
    assert run("cc", "plain.c", "-L.", "-l:libcuda.so.1", "-ldl", "-o", "plain").returncode == 0
    done = run(BENCH, "record", "-o", "out", "--", "./plain")
    assert done.returncode == 0, done.stderr
    summary = json.loads(run(BENCH, "summary", "out", "--format", "json").stdout)
    assert summary["kernels"] == [{"kernel": "tile", "calls": 7, "time_ns": 7000}]


def test_the_program_runs_where_cupti_is_held() -> None:
    done = record(PYTORCH, variables={"STAND_IN_HELD": "1"})
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "is not recorded" in done.stderr
