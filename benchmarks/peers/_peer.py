"""What the files of this folder share. Each makes one library a rival in `tokenspeed-bench --with FILE.py`."""

import importlib
from typing import Any, NoReturn

from tokenspeed_rs import Op, Unsupported


class _Absent:
    """Stands in for a library, so that each case that needs it is skipped with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported(self._reason)


def library(module: str, wheel: str) -> Any:
    """The module, or a stand-in if it cannot be imported."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        return _Absent(f"needs `pip install {wheel}`: {error}")


torch = library("torch", "torch")


def tensors(*operands: object) -> list[Any]:
    """PyTorch's views of the operands. One that the call lacks stays `None`."""
    return [None if operand is None else torch.from_dlpack(operand) for operand in operands]


def softmax_scale(op: Op) -> float:
    return float(op.shape["head_dim"] ** -0.5 if op.scale is None else op.scale)


def is_even_batch(op: Op) -> bool:
    """Whether all sequences of a prefill have one length, so that they can be viewed as a dense batch."""
    return bool(op.shape["total_q"] == op.shape["batch_size"] * op.shape["max_seqlen"])
