"""NVTX ranges for Nsight. They are off until `TOKENSPEED_NVTX=1` or `set_nvtx_enabled(True)`.

`nvtx_range(name, color=..., category=...)` is a context manager and a decorator. The switch is read each
time that a range opens, so a function can be decorated before ranges are turned on.
"""

from . import _lifetime  # noqa: F401
from ._native import nvtx_range, set_nvtx_enabled

__all__ = ["NVTX_DOMAIN", "nvtx_range", "set_nvtx_enabled"]

NVTX_DOMAIN: str = "tokenspeed"
