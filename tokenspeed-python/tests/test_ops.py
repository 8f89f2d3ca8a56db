"""Our ops from Python, on the CPU."""

import inspect
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch

import op_checks
from support import BENCH, HOST_TREE, calls, read_json, run, run_python
from tokenspeed_rs import ops, profiling


def ones(*dims: int) -> Any:
    return np.ones(dims, np.float32)


def test_every_op_of_the_registry_is_a_function() -> None:
    kernels = json.loads(run(BENCH, "list", "--json").stdout)
    names = {(kernel["family"], kernel["mode"]) for kernel in kernels}
    assert len(names) > 10
    for family, mode in names:
        function = getattr(getattr(ops, family), mode)
        assert "stream" in inspect.signature(function).parameters
        assert f"{family}.{mode}" in function.__doc__


def test_it_needs_no_pytorch_and_a_family_can_be_imported() -> None:
    done = run_python("""
        import sys
        import numpy as np
        from tokenspeed_rs.ops.sampling import argmax
        print(argmax(np.float32([[1, 5, 2]]), out=np.zeros(1, np.int32)), "torch" in sys.modules)
    """)
    assert done.stdout == "[1] False\n", done.stderr


@pytest.mark.parametrize(
    "check", [op_checks.check_strided_views, op_checks.check_in_place_operands, op_checks.check_packed_weights]
)
def test_it_works_on_pytorchs_tensors(check: Callable[[str], None]) -> None:
    check("cpu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(backend: str) -> None:
    op_checks.check_compiled("cpu", backend=backend)


def read_only(*dims: int) -> Any:
    array = ones(*dims)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": ones(4, 5)}, ValueError, r"\[4, 5\]"),
        ({"b": np.ones((4, 3))}, ValueError, "b is float64"),
        ({"b": ones(4, 3).astype(np.float16)}, ValueError, "fp16"),
        ({"b": [[1.0]]}, TypeError, "b must be a tensor"),
        ({"b": torch.ones(4, 3, device="meta")}, ValueError, "^b: .* meta$"),
        ({"b": None}, TypeError, "b must be a tensor"),
        ({"a": ones(2, 3)[::-1]}, ValueError, "a has a negative stride"),
        ({"out": read_only(2, 4)}, ValueError, "out is read-only"),
        ({"alpha": "two"}, TypeError, "alpha must be of type float"),
        ({"beta": 1}, TypeError, "beta"),
    ],
)
def test_a_bad_argument_is_named(changes: dict[str, object], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        ops.gemm.mm(**{"a": ones(2, 3), "b": ones(4, 3), "out": ones(2, 4)} | changes)


def test_an_output_must_not_overlap_an_input() -> None:
    square = ones(4, 4)
    with pytest.raises(ValueError, match="must not overlap a"):
        ops.gemm.mm(square, ones(4, 4), out=square)
    assert (square == 1).all()


def test_a_call_with_no_rows_does_nothing() -> None:
    assert ops.gemm.mm(ones(0, 3), ones(4, 3), out=ones(0, 4)).shape == (0, 4)


def test_calls_are_profiled_and_captured() -> None:
    with profiling.profiling(HOST_TREE), profiling.shape_capture("shapes.json"):
        ops.gemm.mm(ones(2, 3), ones(4, 3), out=ones(2, 4))
    [(name, count)] = calls().items()
    assert (name.partition("[")[0], count) == ("gemm.mm", 1)
    [record] = read_json("shapes.json")
    assert record["shape_params"] == {"M": 2, "N": 4, "K": 3}


def test_other_threads_run_during_a_call() -> None:
    a, out = ones(2048, 2048), ones(2048, 2048)
    out[...] = 0
    call = threading.Thread(target=ops.gemm.mm, args=(a, a, out))
    call.start()
    has_seen_it_unfinished = False
    while call.is_alive():
        sample = out[::64, ::64].copy()
        has_seen_it_unfinished |= bool(sample.any() and (sample != len(a)).any())
        time.sleep(0)
    assert has_seen_it_unfinished
