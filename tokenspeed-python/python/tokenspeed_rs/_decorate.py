"""Scopes and ranges as decorators."""

import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any

Region = AbstractContextManager[object]


def decorate(func: Callable[..., Any], region: Region, is_range: bool) -> Callable[..., Any]:
    """Puts each call of `func` in `region`."""

    def call(*args: object, **kwargs: object) -> object:
        with region:
            return func(*args, **kwargs)

    async def await_in_scope(*args: object, **kwargs: object) -> object:
        with region:
            return await func(*args, **kwargs)

    async def await_in_range(*args: object, **kwargs: object) -> object:
        return await _each_step_in(region, func(*args, **kwargs))

    if not inspect.iscoroutinefunction(func):
        return functools.wraps(func)(call)
    return functools.wraps(func)(await_in_range if is_range else await_in_scope)


@types.coroutine
def _each_step_in(region: Region, coroutine: Coroutine[object, object, object]) -> Generator[object, object, object]:
    """Awaits `coroutine`, and leaves `region` whenever it waits. NVTX can close only a thread's innermost range."""
    resume: Callable[[Any], object] = coroutine.send
    message: object = None
    while True:
        try:
            with region:
                awaited = resume(message)
        except StopIteration as end:
            return end.value

        try:
            message = yield awaited
            resume = coroutine.send
        except BaseException as error:  # noqa: BLE001
            message = error
            resume = coroutine.throw
