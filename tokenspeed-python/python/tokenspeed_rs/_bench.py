"""The command `tokenspeed-bench`.

The bench runs inside the interpreter, and a worker is the same command line started again. So each
worker loads the files of `--with` too, and registers the same kernels.
"""

import faulthandler
import importlib.util
import shlex
import signal
import sys
import traceback
from pathlib import Path

from . import _native

USAGE_ERROR = 2

is_running = False
"""Whether this process is the command, or one of its workers."""

kernels: list[str] = []
"""The names of the Python kernels that have been registered."""


class UsageError(Exception):
    pass


def main() -> int:
    global is_running
    is_running = True

    # Python's handler only sets a flag, which nothing reads while the bench runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # Python finds its virtual environment by the name that it is started under.
    process_args = [sys.executable, *sys.orig_argv[1:]]
    try:
        files, args = _split_with(sys.argv)
        _load_all(files)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return USAGE_ERROR

    script = shlex.join([args[0], *(f"--with={file}" for file in files)])
    return _native.run_bench(script, args, process_args)


def users_traceback(error: BaseException) -> str:
    """The frames of `error` from the first that is not this package's."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_tb(frames))


def _split_with(args: list[str]) -> tuple[list[Path], list[str]]:
    """The files given to `--with`, and all other arguments."""
    files = []
    others = []
    remaining = iter(args)
    for arg in remaining:
        flag, equals, file = arg.partition("=")
        if arg == "--":
            others += [arg, *remaining]
        elif flag == "--with":
            file = file if equals else next(remaining, "")
            if not file.endswith(".py"):
                raise UsageError(f"--with takes a .py file, not {file!r}; `cargo xtask bench --with` takes a crate")
            files.append(Path(file))
        else:
            others.append(arg)
    return files, others


def _load_all(files: list[Path]) -> None:
    if not files:
        return
    # What a file or its kernels print must not end up inside a table or JSON.
    sys.stdout = sys.stderr
    # A kernel that crashes the worker shows where in Python it was. So does one that hangs, at the bench's signal.
    faulthandler.enable()
    faulthandler.register(signal.SIGURG, all_threads=False)

    # A file may change the current folder while it loads.
    for file in [file.absolute() for file in files]:
        _load(file)


def _load(file: Path) -> None:
    """Imports `file` with its folder on the path, as Python does for a script."""
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"--with: there is no file {file}")
    namesake = getattr(sys.modules.get(file.stem), "__file__", None)
    if namesake is not None and Path(namesake).resolve() == file.resolve():
        return

    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    sys.path.insert(0, str(file.parent))
    known = len(kernels)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(file):
            frames = frames.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames))
        raise UsageError(f"--with: cannot load {file}\n{details.rstrip()}") from error

    if len(kernels) == known:
        hint = "a kernel is a function of `op` with the decorator `tokenspeed_rs.kernel`"
        print(f"warning: {file} has no kernel for the bench; {hint}", file=sys.stderr)
