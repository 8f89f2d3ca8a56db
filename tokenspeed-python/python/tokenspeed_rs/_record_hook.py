"""The `sitecustomize` that `tokenspeed-bench record` gives every Python that it runs.

That Python may be of another version and lack our package, so this imports nothing of ours by name. It does
nothing until the program imports PyTorch.
"""

from __future__ import annotations

import atexit
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
# install.rs has the same names.
MODULE_VARIABLE = "TOKENSPEED_RECORD_MODULE"
LIBRARY_COPY = os.path.join(FOLDER, "libtokenspeed_record.so")
PYTORCH_SOURCE = os.path.join(FOLDER, "_tokenspeed_record_pytorch.py")


@functools.lru_cache(maxsize=None)  # noqa: UP033 (Python 3.8)
def recorder() -> Any:
    """The library that the CUDA driver calls too: the package's module if it loads here, or else the copy."""
    import ctypes

    try:
        library = ctypes.CDLL(os.environ.get(MODULE_VARIABLE) or LIBRARY_COPY)
    except OSError:
        library = ctypes.CDLL(LIBRARY_COPY)

    # After a KeyboardInterrupt Python dies of SIGINT, and forked workers end with `os._exit`. Both skip
    # the library's own exit handler.
    atexit.register(library.tokenspeed_finish_files)
    call_before(os, "_exit", lambda *_, **__: library.tokenspeed_finish_files())
    return library


def call_before(owner: object, name: str, first: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*args: object, **kwargs: object) -> object:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, both)


def watch_pytorch(torch: Any) -> None:
    import ctypes
    import runpy

    def make_way(_config: object, activities: set[object], *_: object, **__: object) -> None:
        if torch.profiler.ProfilerActivity.CUDA in activities:
            recorder().tokenspeed_give_up_cupti()

    call_before(torch.autograd.profiler, "_prepare_profiler", make_way)
    layout = runpy.run_path(PYTORCH_SOURCE)["find_layout"](torch)
    recorder().tokenspeed_watch_pytorch(ctypes.byref(layout))


def turn_proton_off(module: Any) -> None:
    """Proton has its own copy of CUPTI, which cannot subscribe once ours has, even after `cuptiFinalize`."""
    original = module.start

    @functools.wraps(original)
    def start(*args: object, **kwargs: object) -> object:
        if kwargs.get("backend") == "instrumentation":
            return original(*args, **kwargs)
        warn("Proton is off under `record`, because CUPTI takes one tool at a time")
        # It returns this too when TRITON_PROTON_DISABLE is set.
        return None

    module.start = start


def warn(message: str) -> None:
    print(f"tokenspeed: warning: {message}", file=sys.stderr)


class AfterImport:
    """Calls a function as soon as a module has been imported."""

    def __init__(self, name: str, action: Callable[[ModuleType], None], loss: str) -> None:
        self.name = name
        self.action = action
        self.loss = loss

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self.name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.act(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec

    def act(self, module: ModuleType) -> None:
        try:
            self.action(module)
        except Exception as error:  # noqa: BLE001 (the program must run on)
            warn(f"{self.loss}: {error}")


def run_hidden_sitecustomize() -> None:
    """Takes this folder off the path, and runs the file that Python would have found without it."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path[:0] = [
        AfterImport("torch", watch_pytorch, "PyTorch's operators and their shapes are not recorded"),
        AfterImport("triton.profiler.profile", turn_proton_off, "Proton will find CUPTI taken"),
    ]
    run_hidden_sitecustomize()
