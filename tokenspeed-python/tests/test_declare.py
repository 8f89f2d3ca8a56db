"""Ops that are declared in Python."""

from pathlib import Path
from typing import Any

import pytest

from support import BENCH, outcomes, read_json, run
from tokenspeed_rs import declare_op

WITH = ["--with", str(Path(__file__).with_name("declared.py")), "--device", "cpu"]


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_reference_in_numpy_tells_right_from_wrong(dtype: str) -> None:
    found = outcomes(*WITH, "--op", "activation.softmax", "--dtype", dtype)
    assert found == {"right_softmax": "passed", "short_softmax": "wrong"}


def test_a_reference_in_pytorch_has_indices_and_two_outputs_of_which_one_is_in_place() -> None:
    assert outcomes(*WITH, "--op", "embedding.add_rows") == {"right_rows": "passed", "repeats_rows": "wrong"}


def test_it_takes_other_shapes_and_has_their_cost() -> None:
    shapes = ["--dtype", "fp32", "--shapes", "M=2,N=6", "--shapes", "M=2,N=7"]
    done = run(BENCH, "right_softmax", *WITH, *shapes, "--save", "run.json")
    assert "needs N % 2 == 0" in done.stdout
    [result] = [result for result in read_json("run.json")["results"] if result["outcome"] == "passed"]
    assert result["cost"] == {"flops": 60, "bytes": 2 * 12 * 4}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("np.from_dlpack(op.x).astype(np.float32)", "must be float64"),
        ("np.from_dlpack(op.x)[:1]", "must have the dims [3]"),
        ("{'other': 1}", "the keys ['out']"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_reference_passes_no_kernel(returned: str, message: str) -> None:
    Path("mine.py").write_text(
        "import numpy as np, tokenspeed_rs as ts\n"
        "@ts.declare_op(family='f', mode='m', inputs={'x': ['N']}, outputs={'out': ['N']}, shapes=[{'N': 3}])\n"
        f"def reference(op): return {returned}\n"
        "@ts.kernel(family='f', mode='m')\n"
        "def copy(op): np.from_dlpack(op.out)[...] = np.from_dlpack(op.x)\n"
    )
    done = run(BENCH, "copy", "--with", "mine.py", "--device", "cpu", "--dtype", "fp32")
    assert done.returncode == 1
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shapes": []}, "at least one shape"),
        ({"inputs": {"x": ["K"]}}, "the dimension 'K'"),
        ({"inputs": {"x": "N"}}, "must be a list"),
        ({"inputs": {"shape": ["N"]}}, "cannot be the name"),
        ({"inputs": {"out": ["N", 2]}}, "other dims as an input"),
        ({"weights": ["out"]}, "must be an input"),
    ],
)
def test_a_bad_declaration_is_refused(changes: dict[str, Any], message: str) -> None:
    options: dict[str, Any] = {"inputs": {"x": ["N"]}, "outputs": {"out": ["N"]}, "shapes": [{"N": 3}]}
    with pytest.raises((ValueError, TypeError), match=message):
        declare_op(family="f", mode="m", **options | changes)(lambda op: None)
