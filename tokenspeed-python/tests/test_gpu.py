"""What needs an NVIDIA GPU."""

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

import op_checks
from support import BENCH, outcomes, record, recorded_calls, run
from tokenspeed_rs import ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WITH = ["--with", str(Path(__file__).with_name("gpu_kernels.py")), "--dtype", "bf16", "--shapes", "M=33,N=1000"]


@pytest.fixture(autouse=True)
def on_the_gpus_clock(clean_slate: None, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TOKENSPEED_KERNEL_PROFILE_BACKEND")


@pytest.mark.parametrize(
    "check", [op_checks.check_strided_views, op_checks.check_in_place_operands, op_checks.check_packed_weights]
)
def test_ops_work_on_pytorchs_tensors(check: Callable[[str], None]) -> None:
    check("cuda")


@pytest.mark.filterwarnings("ignore")
def test_an_op_compiles_into_a_cuda_graph() -> None:
    op_checks.check_compiled("cuda", mode="reduce-overhead")


def test_an_op_waits_for_the_callers_stream() -> None:
    a, b = (op_checks.integers(64, 64, device="cuda") for _ in range(2))
    late, out = torch.zeros_like(a), torch.zeros_like(a)
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.gemm.mm(late, b, out=out)
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        late.copy_(a)
        result = ops.gemm.mm(late, b, out=out).cpu()
    assert torch.equal(result, (a @ b.T).cpu())


def test_ops_replay_in_a_graph_even_if_it_is_their_first_call() -> None:
    # So few outputs split K, and a long row splits the search: both need working memory.
    a, b = (op_checks.integers(rows, 8192, device="cuda") for rows in (3, 64))
    logits = torch.randn(2, 100_000, device="cuda")
    out, best = a.new_empty(3, 64), torch.empty(2, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.gemm.mm(a, b, out=out)
        ops.sampling.argmax(logits, out=best)
    for _ in range(2):
        a.copy_(op_checks.integers(3, 8192, device="cuda"))
        logits.normal_()
        graph.replay()
        assert torch.equal(out, (a.float() @ b.float().T).bfloat16())
        assert torch.equal(best.long(), logits.argmax(1))


def test_tensors_of_two_devices_are_refused() -> None:
    with pytest.raises(ValueError, match="b is on cpu, but a is on cuda:0"):
        ops.gemm.mm(torch.ones(2, 8).cuda(), torch.ones(8, 8), out=torch.ones(2, 8).cuda())


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("right", "passed"),
        ("joins_a_side_stream", "passed"),
        ("wrong", "wrong"),
        ("strays_to_a_side_stream", "wrong"),
    ],
)
def test_a_triton_kernel_is_judged(name: str, outcome: str) -> None:
    assert outcomes(name, *WITH)[name] == outcome


def test_a_triton_kernel_that_returns_early_in_timed_calls_fails() -> None:
    assert run(BENCH, "verify", "tires", *WITH).returncode == 0
    timed = run(BENCH, "tires", *WITH, "--bench-iters", "100")
    assert timed.returncode == 1
    assert "tires: it queued no work on the device" in timed.stdout


def test_record_counts_operators_at_every_replay() -> None:
    done = record("""
        import torch
        a, b = torch.ones(2, 64, device="cuda").half(), torch.ones(32, 64, device="cuda").half()
        out = torch.mm(a, b.T)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.mm(a, b.T, out=out)
        for _ in range(5):
            graph.replay()
        print(out[0, 0].item())
    """)
    assert (done.stdout, done.returncode) == ("64.0\n", 0), done.stderr
    products = {key: count for key, count in recorded_calls().items() if key[0].startswith("gemm.mm[")}
    assert {shape for _, shape in products} == {"fp16: K=64, M=2, N=32"}
    assert sum(products.values()) == 6


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_record_times_a_program_with_no_python() -> None:
    Path("plain.cu").write_text("""
        __global__ void idle() {}
        int main() { for (int i = 0; i < 7; ++i) idle<<<1, 1>>>(); return cudaDeviceSynchronize(); }
    """)
    assert run("nvcc", "-arch=native", "plain.cu", "-o", "plain").returncode == 0
    done = run(BENCH, "record", "-o", "out", "--", "./plain")
    assert done.returncode == 0, done.stderr
    assert list(recorded_calls().values()) == [7], done.stderr


def test_record_makes_way_for_torch_profiler() -> None:
    done = record("""
        import torch
        x = torch.ones(8, device="cuda")
        with torch.profiler.profile() as profile:
            x.neg_()
            torch.cuda.synchronize()
        print(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()))
    """)
    assert (done.stdout, done.returncode) == ("1\n", 0), done.stderr
    assert "torch.profiler needs CUPTI" in done.stderr
