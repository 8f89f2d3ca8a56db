"""Ops that are declared in Python, for `--with`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenspeed_rs import Expected, Op, Spec, declare_op, kernel


def softmax_of(x: NDArray[Any]) -> Any:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@declare_op(
    family="activation",
    mode="softmax",
    inputs={"x": ["M", "N"]},
    outputs={"out": ["M", "N"]},
    dtypes=["fp32", "fp16"],
    shapes=[{"M": 8, "N": 300}],
    flops=lambda shape: 5 * shape["M"] * shape["N"],
)
def softmax(op: Op) -> object:
    return softmax_of(np.from_dlpack(op.x))


@kernel(family="activation", mode="softmax", constraints=["N % 2 == 0"])
def right_softmax(op: Op) -> None:
    np.from_dlpack(op.out)[...] = softmax_of(np.from_dlpack(op.x).astype(np.float32))


@kernel(family="activation", mode="softmax")
def short_softmax(op: Op) -> None:
    """Leaves the last column out of the sum."""
    powers = np.exp(np.from_dlpack(op.x).astype(np.float32))
    np.from_dlpack(op.out)[...] = powers / powers[:, :-1].sum(1, keepdims=True)


@declare_op(
    family="embedding",
    mode="add_rows",
    inputs={
        "table": ["rows", 4],
        "indices": Spec(["tokens"], dtype="int32", range=lambda shape: (0, shape["rows"])),
        "x": ["tokens", 4],
    },
    outputs={"x": ["tokens", 4], "doubled": Spec([lambda shape: 2 * shape["tokens"]], dtype="int32")},
    dtypes=["fp32"],
    weights=["table"],
    shapes=[{"rows": 9, "tokens": 5}],
)
def add_rows(op: Op) -> object:
    import torch

    table, indices, x = map(torch.from_dlpack, (op.table, op.indices, op.x))
    return {"x": Expected(x + table[indices], errors=0.0), "doubled": indices.repeat(2)}


@kernel(family="embedding", mode="add_rows", prepare=lambda weights: np.from_dlpack(weights.table))
def right_rows(op: Op, table: NDArray[Any]) -> None:
    indices = np.from_dlpack(op.indices)
    np.from_dlpack(op.x)[...] += table[indices]
    np.from_dlpack(op.doubled)[...] = np.tile(indices, 2)


@kernel(family="embedding", mode="add_rows")
def repeats_rows(op: Op) -> None:
    indices = np.from_dlpack(op.indices)
    np.from_dlpack(op.x)[...] += np.from_dlpack(op.table)[indices]
    np.from_dlpack(op.doubled)[...] = np.repeat(indices, 2)
