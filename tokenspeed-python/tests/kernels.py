"""Kernels for `--with`: right ones, wrong ones, and ones that do not return."""

import ctypes
import functools
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenspeed_rs import Op, Operand, Unsupported, kernel

print("loading")


def array(operand: Operand) -> NDArray[Any]:
    return np.from_dlpack(operand)


def multiply(op: Op, b: NDArray[Any]) -> None:
    product = op.alpha * (array(op.a).astype(np.float32) @ b.astype(np.float32))
    array(op.out)[...] = product if op.bias is None else product + array(op.bias)


@kernel(family="gemm", mode="mm", dtypes=[np.float32, "fp16"], supports=["bias", "strided", "alpha"], priority=7)
def right(op: Op) -> None:
    assert op.a.shape == (op.shape["M"], op.shape["K"])
    assert op.config is None
    multiply(op, array(op.b).T)


@kernel(family="gemm", mode="mm", prepare=lambda weights: array(weights.b).T)
def prepared(op: Op, b: NDArray[Any]) -> None:
    multiply(op, b)


@kernel(family="gemm", mode="mm", configs={"BLOCK": [2, 4], "SKIP": [False, True]})
def grid(op: Op) -> None:
    assert op.config.get("BLOCK", 2) in (2, 4)
    if not op.config.get("SKIP"):
        multiply(op, array(op.b).T)


@kernel(family="gemm", mode="mm", configs=["plain", "idle"])
def named(op: Op) -> None:
    if op.config != "idle":
        multiply(op, array(op.b).T)


@kernel(family="sampling", mode="argmax")
def argmax(op: Op) -> None:
    logits = array(op.logits)
    is_nan = np.isnan(logits)
    is_best = logits == np.where(is_nan, -np.inf, logits).max(axis=1, keepdims=True)
    array(op.out)[...] = np.where(is_nan.all(axis=1), -1, is_best.argmax(axis=1))


@kernel(family="gemm", mode="mm")
def declines(op: Op) -> None:
    raise Unsupported("needs a full moon")


@kernel(family="gemm", mode="mm")
def wrong(op: Op) -> None:
    multiply(op, array(op.b).T * np.float32(1.01))


@kernel(family="gemm", mode="mm")
def writes_input(op: Op) -> None:
    array(op.a)[...] = 0


calls: list[Op] = []


@kernel(family="gemm", mode="mm")
def keeps_operand(op: Op) -> None:
    calls.append(op)
    multiply(op, array(calls[0].b).T)


views: list[NDArray[Any]] = []


@kernel(family="gemm", mode="mm")
def keeps_view(op: Op) -> None:
    views.append(array(op.a))
    for view in views:
        view[-1, -1].item()
    multiply(op, array(op.b).T)


@functools.cache
def compile_slowly() -> None:
    exec("time.sleep(5)", {"__name__": "triton.compiler.compiler", "time": time})  # noqa: S102


@kernel(family="gemm", mode="mm")
def compiles(op: Op) -> None:
    compile_slowly()
    multiply(op, array(op.b).T)


@kernel(family="gemm", mode="mm")
def tires(op: Op) -> None:
    calls.append(op)
    if len(calls) < 60:
        multiply(op, array(op.b).T)


@kernel(family="gemm", mode="mm")
def raises(op: Op) -> None:
    raise KeyError("no such tile")


@kernel(family="gemm", mode="mm")
def crashes(op: Op) -> None:
    ctypes.string_at(0)


@kernel(family="gemm", mode="mm")
def hangs(op: Op) -> None:
    time.sleep(600)


class Legacy:
    """Asks for the capsule of DLPack before 1.0."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    def __dlpack__(self, **_: object) -> object:
        self.operand.__dlpack__()
        return self.operand.__dlpack__()


@kernel(family="gemm", mode="mm")
def legacy(op: Op) -> None:
    multiply(op, np.from_dlpack(Legacy(op.b)).T)


class Bits:
    """A bf16 operand as uint16, since NumPy has no bf16."""

    TYPE_CODE_OFFSET = 52
    UINT = 1
    BFLOAT = 4

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    def __dlpack__(self, **_: object) -> object:
        capsule = self.operand.__dlpack__(max_version=(1, 0))
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        code = ctypes.c_uint8.from_address(address + self.TYPE_CODE_OFFSET)
        assert code.value == self.BFLOAT
        code.value = self.UINT
        return capsule


@kernel(family="gemm", mode="mm", dtypes=["bf16"])
def bf16(op: Op) -> None:
    a, b, out = (np.from_dlpack(Bits(operand)) for operand in (op.a, op.b, op.out))
    a, b = ((bits.astype(np.uint32) << 16).view(np.float32) for bits in (a, b))
    out[...] = ((a @ b.T).view(np.uint32) + 0x8000) >> 16
