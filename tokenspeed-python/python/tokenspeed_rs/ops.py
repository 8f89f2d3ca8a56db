"""Our ops, on any tensors that speak DLPack: `ops.gemm.mm(a, b, out=out)`.

Each family is a module, with a function for each of its ops. They are made from the ops' declarations in Rust.
"""

import sys
from types import ModuleType

from . import _lifetime, _native  # noqa: F401
from ._op_functions import function_of

_families: dict[str, ModuleType] = {}


def _add(op: _native.OpFunction) -> None:
    if op.family not in _families:
        family = ModuleType(f"{__name__}.{op.family}", f"The ops of the family {op.family}.")
        _families[op.family] = globals()[op.family] = sys.modules[family.__name__] = family
    family = _families[op.family]
    setattr(family, op.mode, function_of(op, family))


def __getattr__(name: str) -> ModuleType:
    raise AttributeError(f"there is no family {name!r} of ops; there are {', '.join(_families)}")


for _op in _native.op_functions():
    _add(_op)

__all__ = list(_families)
