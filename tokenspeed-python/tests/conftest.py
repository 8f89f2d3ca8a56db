"""The tests run against the installed wheel, each in an empty folder and with nothing recording."""

import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from tokenspeed_rs import profiling

# A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.chdir(tmp_path)
    # So that a machine with a GPU gives the same trees.
    monkeypatch.setenv("TOKENSPEED_KERNEL_PROFILE_BACKEND", "host")
    yield
    profiling.ProfilingState.reset()
    profiling.ShapeCapture.reset()
