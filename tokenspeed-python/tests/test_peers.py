"""The files of benchmarks/peers."""

from pathlib import Path

from support import BENCH, outcomes, run

PEERS = Path(__file__).parents[2] / "benchmarks/peers"


def test_all_load_together() -> None:
    done = run(BENCH, "list", *(f"--with={file}" for file in PEERS.glob("[a-z]*.py")))
    assert (done.returncode, done.stderr) == (0, "")
    for name in ["torch_mm", "cudnn_decode", "fa3_prefill", "deepgemm_mm", "flash_mla_decode", "humming_mm_w4"]:
        assert name in done.stdout


def test_pytorch_passes_on_the_cpu() -> None:
    found = outcomes("torch_mm", f"--with={PEERS}/pytorch.py", "--device", "cpu", "--shapes", "M=5,N=24,K=40,bias=true")
    assert found["torch_mm"] == "passed"


def test_an_absent_library_is_skipped_with_its_wheel() -> None:
    Path("torch.py").write_text("raise ImportError('not here')")
    small = ["--device", "cpu", "--shapes", "M=5,N=24,K=40"]
    done = run(BENCH, "--op", "gemm.mm", f"--with={PEERS}/pytorch.py", *small, variables={"PYTHONPATH": "."})
    assert done.returncode == 0
    assert "skipped torch_mm: needs `pip install torch`: not here" in done.stdout
