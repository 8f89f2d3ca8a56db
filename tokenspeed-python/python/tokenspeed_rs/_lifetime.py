"""Importing this starts what the variables ask for, and has the files written however Python ends."""

import atexit
import multiprocessing
import multiprocessing.util

from . import _bench, _native

# multiprocessing runs a child's finalizers from the highest priority down, and its own go to -100.
_LAST = -1000


def _finish_files_with_child(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _native.finish_files, exitpriority=_LAST)


# After a KeyboardInterrupt Python dies of SIGINT, which skips the library's own exit handler.
atexit.register(_native.finish_files)

# A forked child of multiprocessing ends with `os._exit`, which skips both.
multiprocessing.util.register_after_fork(_native, _finish_files_with_child)
if multiprocessing.parent_process() is not None:
    _finish_files_with_child()

# The bench reads the variables itself, once it has checked them against its own files.
if not _bench.is_running:
    _native.bootstrap()
