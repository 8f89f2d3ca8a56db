"""Profiles and shape captures. Importing this module starts those that the variables ask for."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import (
    _lifetime,  # noqa: F401
    _native,
)
from ._native import kernel_scope, scope

__all__ = [
    "CapturedShape",
    "ProfilingConfig",
    "ProfilingState",
    "ShapeCapture",
    "bootstrap_profiling_from_env",
    "kernel_scope",
    "profile_config_from_env",
    "profiling",
    "proton_available",
    "scope",
    "shape_capture",
    "start_profiling",
    "start_shape_capture",
    "stop_profiling",
    "stop_shape_capture",
]

_Path = str | os.PathLike[str]

# What `kernel_scope` returns while nothing is recorded.
_NOOP_SCOPE = _native.NOOP_SCOPE

# Whether what the variables ask for has been started.
_BOOTSTRAPPED = any(_native.asked_for_by_env())


@dataclass
class ProfilingConfig:
    """The settings of one profile.

    Attributes:
        output: The file's path without its extension. `{rank}` and `{pid}` are filled in.
        data: `tree` or `trace`.
        backend: `cupti`, `roctracer` or `host`. By default CUPTI where there is an NVIDIA GPU, else `host`.
        mode: `pcsampling` or `periodic_flushing`.
        hook: `triton` attaches FLOPs and bytes to the scopes of kernels that are written in Rust.
        output_format: `hatchet`, `hatchet_msgpack` or `chrome_trace`. By default it follows `data`.
    """

    output: _Path = "profile"
    data: str = "tree"
    backend: str | None = None
    mode: str | None = None
    hook: str | None = "triton"
    output_format: str = ""


class ProfilingState:
    """A view of the process's profiler."""

    @classmethod
    def get(cls) -> "ProfilingState":
        return _PROFILING_STATE

    @classmethod
    def reset(cls) -> None:
        """Ends any profile, and writes its file."""
        stop_profiling()

    @property
    def active(self) -> bool:
        """Whether a profile is running."""
        return _native.is_profiling()

    @property
    def enabled(self) -> bool:
        """The same as `active`."""
        return self.active


@dataclass
class CapturedShape:
    """One record of a capture: `CapturedShape(**record)` takes an element of the file's array."""

    family: str
    mode: str
    kernel_name: str
    dtype: str
    shape_params: dict[str, Any]
    timestamp_ns: int
    inside: str | None = None
    """The op of the kernel that made this call."""
    count: int | None = None
    """How many calls it stands for, in a capture of counts."""


class ShapeCapture:
    """A view of the process's shape capture."""

    # The library's capture runs on meanwhile, and so keeps its records.
    _is_paused = False

    @classmethod
    def get(cls) -> "ShapeCapture":
        return _SHAPE_CAPTURE

    @classmethod
    def reset(cls) -> None:
        """Turns capture off, and forgets its records."""
        _native.clear_capture()
        if _native.is_capturing():
            # A capture ends only by being written.
            with tempfile.TemporaryDirectory() as folder:
                _native.stop_capture(os.path.join(folder, "discarded.json"))

    @property
    def enabled(self) -> bool:
        """Whether calls are being recorded. Setting it to false keeps the records so far."""
        return _native.is_capturing() and not ShapeCapture._is_paused

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        ShapeCapture._is_paused = not enabled
        if enabled:
            _native.start_capture()

    def record(self, family: str, mode: str, kernel_name: str, dtype: object, shape_params: Mapping[str, Any]) -> None:
        """Records one call, if capture is on."""
        if self.enabled:
            _native.record_call(family, mode, kernel_name, dtype, dict(shape_params))

    def dump(self, path: _Path) -> None:
        """Writes the records so far, and keeps them."""
        _native.dump_capture(path)

    def clear(self) -> None:
        """Forgets the records so far."""
        _native.clear_capture()


_PROFILING_STATE = ProfilingState()
_SHAPE_CAPTURE = ShapeCapture()


def bootstrap_profiling_from_env() -> None:
    """Starts what the variables ask for, once. The import has done that, unless they were set after it."""
    global _BOOTSTRAPPED
    _native.bootstrap()
    if _BOOTSTRAPPED:
        return
    wants_profile, wants_capture = _native.asked_for_by_env()
    _BOOTSTRAPPED = wants_profile or wants_capture
    if wants_profile:
        start_profiling(profile_config_from_env())
    if wants_capture:
        start_shape_capture()


def profile_config_from_env(output: _Path | None = None) -> ProfilingConfig:
    """What the `TOKENSPEED_KERNEL_PROFILE_*` variables say, with `output` in place of theirs."""
    config = ProfilingConfig(**_native.config_from_env())
    if output is not None:
        config.output = output
    return config


def proton_available() -> bool:
    """True: the profiler is part of this package, and needs no Proton."""
    return True


def start_profiling(config: ProfilingConfig | None = None) -> int | None:
    """Starts a profile, and returns its number. If one is running it goes on, and its number is returned.

    If the backend's library is missing, or another tool holds it, this warns and returns `None`.
    """
    try:
        return _native.start_profiling(config or ProfilingConfig())
    except _native.UnavailableError as error:
        warnings.warn(f"{error}; profiling is off", stacklevel=2)
        return None


def stop_profiling() -> None:
    """Waits for the GPU, ends any profile and writes its file. If that fails, it is tried again at exit."""
    _native.stop_profiling()


@contextmanager
def profiling(config: ProfilingConfig | None = None) -> Iterator[int | None]:
    """Profiles the block. Inside another profile, it leaves that one running."""
    is_nested = _native.is_profiling()
    try:
        yield start_profiling(config)
    finally:
        if not is_nested:
            stop_profiling()


def start_shape_capture() -> None:
    """Turns shape capture on. One that is never stopped is written at exit."""
    _SHAPE_CAPTURE.enabled = True


def stop_shape_capture(output_path: _Path = "shapes.json") -> None:
    """Ends any capture and writes its records. If that fails they are kept, and this can be called again."""
    _native.stop_capture(output_path)


@contextmanager
def shape_capture(output_path: _Path = "shapes.json") -> Iterator[None]:
    """Captures the block. Inside another capture, it writes all records so far and leaves that one running."""
    is_nested = _SHAPE_CAPTURE.enabled
    guard = _native.CaptureGuard(output_path)
    start_shape_capture()
    try:
        yield
    finally:
        guard.finish()
        if _native.is_capturing():
            # It was running or paused before the block, so it is not the guard's.
            write = _native.dump_capture if is_nested else _native.stop_capture
            write(output_path)
