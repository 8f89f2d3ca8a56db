"""The current CUDA streams of other libraries."""

import functools
import importlib.util
import sys
from typing import Any

DEFAULT_STREAM = 0


def current_stream(tensor: object, ordinal: int) -> int:
    """The handle of the stream that the library of `tensor` would launch on."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return int(torch.cuda.current_stream(ordinal).cuda_stream)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(tensor, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(ordinal).ptr)
    return DEFAULT_STREAM


def make_current(device: str, handle: int) -> None:
    """Has PyTorch and CuPy launch on this stream. Triton follows PyTorch."""
    stream = _pytorch_stream(device, handle)
    if stream is not None:
        sys.modules["torch"].cuda.set_stream(stream)
    if cupy := sys.modules.get("cupy"):
        ordinal = int(device.removeprefix("cuda:"))
        cupy.cuda.Device(ordinal).use()
        cupy.cuda.ExternalStream(handle, ordinal).use()


@functools.cache
def _pytorch_stream(device: str, handle: int) -> Any:
    # A kernel that imports PyTorch only when it is called must find the stream set too.
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    # Tensors that a file made while it was loaded may still be on their way.
    torch.cuda.synchronize(device)
    return torch.cuda.ExternalStream(handle, device)
