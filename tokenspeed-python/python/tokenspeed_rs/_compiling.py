"""Telling a kernel that is being compiled from one that hangs, for the bench's `--timeout`."""

import functools
import sys
import threading
import time
import traceback
from types import FrameType

from . import _native

_LOOK_INTERVAL_S = 0.5
# A compiler can hang too.
_LONGEST_COMPILATION_S = 600
_COMPILERS = (
    "cupy.cuda.compiler",
    "torch._dynamo.convert_frame",
    "torch._inductor.runtime.compile_tasks",
    "torch.utils.cpp_extension",
    "triton.compiler",
    "triton.runtime.build",
)
# Each call of this function times one configuration.
_AUTOTUNER_TRIAL = ("triton.runtime.autotuner", "_bench")


@functools.cache
def watch(thread: int) -> None:
    """From now on, the time that the thread spends in a compiler does not count."""
    threading.Thread(target=_watch, args=(thread,), name="tokenspeed-compiling", daemon=True).start()


def _watch(thread: int) -> None:
    compiling_s = 0.0
    last_trial = None
    while True:
        time.sleep(_LOOK_INTERVAL_S)
        stack = _stack_of(thread)
        is_compiling = any(_module(frame).startswith(_COMPILERS) for frame in stack)
        compiling_s = compiling_s + _LOOK_INTERVAL_S if is_compiling else 0.0
        trial = next(filter(_is_trial, stack), None)
        if 0 < compiling_s < _LONGEST_COMPILATION_S or trial is not last_trial:
            _native.restart_timeout()
        last_trial = trial
        # The frames hold their tensors.
        del stack


def _stack_of(thread: int) -> list[FrameType]:
    innermost = sys._current_frames().get(thread)
    return [] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_trial(frame: FrameType) -> bool:
    return (_module(frame), frame.f_code.co_name) == _AUTOTUNER_TRIAL
