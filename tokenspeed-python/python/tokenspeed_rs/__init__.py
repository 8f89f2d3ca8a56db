"""Profile, verify and time GPU kernels for LLM inference."""

import importlib
from typing import TYPE_CHECKING

from . import megakernel
from ._native import Operand, Unsupported, __version__
from .megakernel import mega_kernel_profile

__all__ = [
    "Expected",
    "Op",
    "Operand",
    "Spec",
    "Unsupported",
    "__version__",
    "declare_op",
    "kernel",
    "mega_kernel_profile",
    "megakernel",
    "nvtx",
    "ops",
    "profiling",
]

# Importing the rest starts what the variables ask for. The command `tokenspeed-bench` imports this package
# too, and must first check that such a recording would not replace one of its inputs.
if TYPE_CHECKING:
    from . import nvtx, ops, profiling
    from ._declare import Expected, Spec, declare_op
    from ._kernel import Op, kernel
else:

    def __getattr__(name: str) -> object:
        if name in ("nvtx", "ops", "profiling"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in ("Op", "kernel"):
            return getattr(importlib.import_module(f"{__name__}._kernel"), name)
        if name in ("Expected", "Spec", "declare_op"):
            return getattr(importlib.import_module(f"{__name__}._declare"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
