"""The cycle profiler: each worker's tasks and waits inside one launch of a persistent kernel."""

import enum
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any

from . import _native

__all__ = ["DiagnosticAction", "TorchMegaKernelProfiler", "Tracer", "host_launch", "mega_kernel_profile", "schedule"]


class DiagnosticAction(enum.Enum):
    """What happens to the launches of one step."""

    NONE = 0
    """They run untraced."""
    WARMUP = 1
    """They are traced, and their records discarded."""
    RECORD = 2
    """They are traced into the open window."""
    RECORD_AND_SAVE = 3
    """The same, and the step finishes the window."""


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], DiagnosticAction]:
    """The schedule of torch.profiler.

    After `skip_first` steps come `repeat` cycles (0 for no end). Each has `wait` untraced steps, `warmup`
    discarded ones, and a window of `active` steps.
    """
    _check_count("wait", wait, least=0)
    _check_count("warmup", warmup, least=0)
    _check_count("active", active, least=1)
    _check_count("repeat", repeat, least=0)
    _check_count("skip_first", skip_first, least=0)
    counts = (wait, warmup, active, repeat, skip_first)
    return lambda step: DiagnosticAction(_native.scheduled_action(counts, step))


def _check_count(name: str, count: object, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        kind = "positive" if least else "non-negative"
        raise ValueError(f"{name} must be a {kind} integer, got {count!r}")


class TorchMegaKernelProfiler:
    """The context manager that `mega_kernel_profile` returns. It needs no PyTorch."""

    def __init__(
        self,
        *,
        schedule: Callable[[int], DiagnosticAction] | None,
        on_trace_ready: Callable[["TorchMegaKernelProfiler"], object] | None,
        detailed_task_names: bool,
        max_pending_calls: int,
    ) -> None:
        for name, callback in [("schedule", schedule), ("on_trace_ready", on_trace_ready)]:
            if not (callback is None or callable(callback)):
                raise TypeError(f"{name} must be callable or None, got {callback!r}")
        if not isinstance(detailed_task_names, bool):
            raise TypeError(f"detailed_task_names must be bool, got {detailed_task_names!r}")
        _check_count("max_pending_calls", max_pending_calls, least=1)

        self._schedule = schedule
        self._on_trace_ready = on_trace_ready
        self._detailed_task_names = detailed_task_names
        self._max_pending_calls = max_pending_calls
        self._step_num = 0
        self._action = self._action_at(0)
        self._running: _native.CycleProfiler | None = None
        self._window: _native.Window | None = None

    @property
    def step_num(self) -> int:
        """The current step, counted from 0."""
        return self._step_num

    @property
    def current_action(self) -> DiagnosticAction:
        """What happens to its launches."""
        return self._action

    def is_capture_enabled(self) -> bool:
        """Whether they are traced."""
        return self._action is not DiagnosticAction.NONE

    def __enter__(self) -> "TorchMegaKernelProfiler":  # noqa: PYI034 (Python 3.10 has no Self)
        """Starts at step 0. A process has one profiler at a time, which sees the launches of every thread."""
        action = self._action if self._step_num == 0 else self._action_at(0)
        self._running = _native.CycleProfiler(action.value, self._detailed_task_names, self._max_pending_calls)
        self._step_num = 0
        self._action = action
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Finishes an open window, or after an exception discards it."""
        running = self._running
        self._running = None
        if running is None:
            return
        if kind is not None:
            # The block's own exception is the one to report.
            with suppress(RuntimeError, MemoryError):
                running.finish()
            return
        try:
            running.finish()
        finally:
            self._publish(running.take_window())

    def step(self) -> None:
        """Ends the step, which may finish a window."""
        running = self._running
        if running is None:
            raise RuntimeError("step() must be called inside its context: use `with mega_kernel_profile() as profiler`")
        action = self._action_at(self._step_num + 1)
        running.step(action.value)
        try:
            # The callback sees the number of the step that finished its window.
            self._publish(running.take_window())
        finally:
            self._step_num += 1
            self._action = action

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the last finished window for Perfetto, and returns it."""
        if self._window is None:
            raise RuntimeError("no completed MegaKernel capture window: step past a window's end, or leave the context")
        trace: dict[str, Any] = json.loads(self._window.export(path))
        return trace

    def _action_at(self, step: int) -> DiagnosticAction:
        action = DiagnosticAction.RECORD if self._schedule is None else self._schedule(step)
        if not isinstance(action, DiagnosticAction):
            raise TypeError(f"a schedule must return DiagnosticAction, got {type(action).__name__}")
        return action

    def _publish(self, window: _native.Window | None) -> None:
        if window is None:
            return
        self._window = window
        if self._on_trace_ready is not None:
            self._on_trace_ready(self)


def mega_kernel_profile(
    *,
    schedule: Callable[[int], DiagnosticAction] | None = None,
    on_trace_ready: Callable[[TorchMegaKernelProfiler], object] | None = None,
    detailed_task_names: bool = False,
    max_pending_calls: int = 16,
) -> TorchMegaKernelProfiler:
    """A profiler of the tasks inside megakernels, to use in a `with` block.

    Args:
        schedule: The action for each step. Without one, every launch goes into one window.
        on_trace_ready: Is called with the profiler at each finished window.
        detailed_task_names: Puts the owner and the task's number in each event's name.
        max_pending_calls: How many launches may hold a buffer before the next one waits and reuses theirs.
    """
    return TorchMegaKernelProfiler(
        schedule=schedule,
        on_trace_ready=on_trace_ready,
        detailed_task_names=detailed_task_names,
        max_pending_calls=max_pending_calls,
    )


class Tracer:
    """The recorder of one worker of a `host_launch`."""

    def __init__(self, launch: _native.HostLaunch, worker: int) -> None:
        self._launch = launch
        self._worker = worker

    def begin(self, task_type: int, owner: int, task: int) -> None:
        """Starts a task, which ends any that is open.

        `task_type` indexes the launch's `task_types`. `owner` is what the task belongs to, such as a layer,
        and `task` its number there.
        """
        self._launch.begin(self._worker, task_type, owner, task)

    def begin_wait(self, task_type: int, owner: int, task: int) -> None:
        """The same for the time spent waiting before that task can start."""
        self._launch.begin_wait(self._worker, task_type, owner, task)

    def end(self) -> None:
        """Ends the open task or wait."""
        self._launch.end(self._worker)


@contextmanager
def host_launch(
    kernel_name: str, task_types: Sequence[str], *, workers: int, capacity: int, direction: str = "forward"
) -> Iterator[list[Tracer]]:
    """One launch of a kernel that runs on the host. It yields a recorder for each worker.

    They record only while a profiler traces the step, and keep `capacity` records each. An exception
    cancels the launch.
    """
    _check_count("workers", workers, least=1)
    _check_count("capacity", capacity, least=1)
    launch = _native.HostLaunch(kernel_name, task_types, workers, capacity, direction)
    try:
        yield [Tracer(launch, worker) for worker in range(workers)]
        launch.complete()
    finally:
        launch.cancel()
