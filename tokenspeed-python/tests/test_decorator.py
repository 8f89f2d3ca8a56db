"""`kernel` on functions that are only profiled and captured."""

import asyncio
import inspect

import numpy as np
import pytest

from support import HOST_TREE, calls, read_json
from tokenspeed_rs import kernel, profiling


@kernel(family="norm", mode="rms")
def rms(rows: int | np.integer, x: object = None, *, width: int = 8, fused: bool = False, eps: float = 1.0) -> str:
    """Its documentation."""
    return "result"


def test_a_function_keeps_its_behaviour_and_signature() -> None:
    assert rms(2) == "result"
    assert (rms.__name__, rms.__doc__) == ("rms", "Its documentation.")
    assert list(inspect.signature(rms).parameters) == ["rows", "x", "width", "fused", "eps"]
    with profiling.profiling(HOST_TREE), pytest.raises(TypeError, match="rows"):
        rms()


def test_its_integers_are_the_shape_and_its_first_array_gives_the_dtype() -> None:
    with profiling.profiling(HOST_TREE), profiling.shape_capture():
        assert rms(np.int64(2), np.ones(1, np.float16), fused=True) == "result"
        rms(width=4, rows=3)

    assert calls() == {"norm.rms[rms]/<fp16: rows=2, width=8>": 1, "norm.rms[rms]/<rows=3, width=4>": 1}
    records = [(call["kernel_name"], call["dtype"], call["shape_params"]) for call in read_json("shapes.json")]
    assert records == [("rms", "torch.float16", {"rows": 2, "width": 8}), ("rms", "unknown", {"rows": 3, "width": 4})]


def test_a_shape_and_a_dtype_are_worked_out_only_while_recording() -> None:
    asked = []

    def shape(_: object, x: list[int]) -> dict[str, int]:
        asked.append(x)
        return {"N": len(x), "mode": 1}

    class Layer:
        @kernel(family="a", mode="b", name="first", dtype=np.float32, shape=shape)
        def forward(self, x: list[int]) -> None:
            self.backward("bf16")

        @kernel(family="a", mode="b", dtype=lambda _, precision: precision)
        def backward(self, precision: str) -> None:
            pass

    Layer().forward([1])
    with profiling.profiling(HOST_TREE):
        Layer().forward([2, 3])
    assert asked == [[2, 3]]
    outer = "a.b[first]/<fp32: N=2, mode=1>"
    assert calls() == {outer: 1, f"{outer}/a.b[backward]/<bf16>": 1}


def test_a_capture_says_which_kernel_made_a_call() -> None:
    @kernel(family="mlp", mode="decode", dtype="bf16")
    def block() -> None:
        rms(1)

    with profiling.shape_capture():
        block()
        rms(2)
    assert [call.get("inside") for call in read_json("shapes.json")] == [None, "mlp.decode", None]


def test_the_calls_of_an_async_function_do_not_nest_in_each_other() -> None:
    @kernel(family="serve", mode="request", dtype="bf16")
    async def handle(tokens: int) -> str:
        await asyncio.sleep(0)
        return rms(tokens)

    async def serve() -> list[str]:
        return list(await asyncio.gather(handle(1), handle(2)))

    with profiling.profiling(HOST_TREE), profiling.shape_capture():
        assert asyncio.run(serve()) == ["result"] * 2
    assert [call.get("inside") for call in read_json("shapes.json")] == [None] * 4
    for tokens in (1, 2):
        assert calls()[f"serve.request[handle]/<bf16: tokens={tokens}>/norm.rms[rms]/<rows={tokens}, width=8>"] == 1
