import time
from pathlib import Path

import numpy as np
import pytest

from support import BENCH, read_json, run
from tokenspeed_rs import profiling
from tokenspeed_rs.profiling import CapturedShape, ShapeCapture


def record(name: str) -> None:
    ShapeCapture.get().record("gemm", "mm", name, "torch.float32", {"M": 2, "N": 8, "K": 16})


def names(path: str) -> list[str]:
    return [call["kernel_name"] for call in read_json(path)]


def test_stopping_writes_the_records_in_order_and_forgets_them() -> None:
    record("before")
    start_ns = time.time_ns()
    profiling.start_shape_capture()
    record("first")
    ShapeCapture.get().record("attention", "decode", "second", np.float16, {"batch": 2})
    profiling.stop_shape_capture(Path("new/folder/calls.json"))

    first, second = (CapturedShape(**call) for call in read_json("new/folder/calls.json"))
    assert first == CapturedShape("gemm", "mm", "first", "torch.float32", {"M": 2, "N": 8, "K": 16}, first.timestamp_ns)
    assert second == CapturedShape("attention", "decode", "second", "torch.float16", {"batch": 2}, second.timestamp_ns)
    assert first.timestamp_ns == pytest.approx(start_ns, abs=60e9)
    assert not ShapeCapture.get().enabled

    profiling.stop_shape_capture("nothing.json")
    assert not Path("nothing.json").exists()
    with profiling.shape_capture("next.json"):
        record("third")
    assert names("next.json") == ["third"]


def test_a_block_that_raises_is_written_all_the_same() -> None:
    with pytest.raises(KeyError), profiling.shape_capture():
        record("only")
        raise KeyError
    assert names("shapes.json") == ["only"]


def test_values_keep_their_json_types() -> None:
    plain = {"shape": [8, 128], "scale": 0.5, "whole": 2.0, "bias": None, "on": True, "text": "[1]", "map": {"a": 1}}
    other = {"tuple": (1, 2), "numpy": np.int32(3), "path": Path("p"), "nan": float("nan")}
    with profiling.shape_capture():
        ShapeCapture.get().record("a", "b", "c", "bf16", plain)
        ShapeCapture.get().record("a", "b", "c", "torch.float64", other)

    first, second = read_json("shapes.json")
    assert repr(first["shape_params"]) == repr(dict(sorted(plain.items())))
    assert second["dtype"] == "unknown"
    assert second["shape_params"] == {"dtype": "torch.float64", "tuple": [1, 2], "numpy": 3, "path": "p", "nan": "NaN"}


def test_disabling_keeps_the_records_and_reset_forgets_them() -> None:
    capture = ShapeCapture.get()
    capture.enabled = True
    record("cleared")
    capture.clear()
    record("kept")
    capture.enabled = False
    record("missed")
    assert not capture.enabled
    capture.dump("dump.json")
    assert names("dump.json") == ["kept"]

    with profiling.shape_capture("resumed.json"):
        record("more")
    assert names("resumed.json") == ["kept", "more"]
    assert not capture.enabled

    profiling.start_shape_capture()
    record("forgotten")
    ShapeCapture.reset()
    assert not capture.enabled
    capture.dump("dump.json")
    assert names("dump.json") == []
    assert sorted(path.name for path in Path().iterdir()) == ["dump.json", "resumed.json"]


def test_an_inner_capture_is_written_and_leaves_the_outer_one_running() -> None:
    with profiling.shape_capture("outer.json"):
        with profiling.shape_capture("inner.json"):
            record("inside")
        record("after")
    assert names("inner.json") == ["inside"]
    assert names("outer.json") == ["inside", "after"]


def test_a_failed_write_raises_and_can_be_retried() -> None:
    Path("file").touch()
    profiling.start_shape_capture()
    record("precious")
    with pytest.raises(OSError, match=r"file"):
        profiling.stop_shape_capture("file/shapes.json")
    profiling.stop_shape_capture("retry.json")
    assert names("retry.json") == ["precious"]


def test_the_bench_replays_a_capture() -> None:
    with profiling.shape_capture():
        record("mine")
    done = run(BENCH, "replay", "shapes.json", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert "K=16, M=2, N=8" in done.stdout
