"""Ranges, as the stand-in for an NVTX tool prints them."""

import asyncio
import inspect
from pathlib import Path

import pytest

from support import run, run_python
from tokenspeed_rs.nvtx import nvtx_range

TOOL_SOURCE = Path(__file__).parents[2] / "tokenspeed-tests/tests/data/nvtx.c"
PRELUDE = "import asyncio\nfrom tokenspeed_rs.nvtx import *\n"
POP = "pop tokenspeed"


@pytest.fixture(scope="module")
def tool(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    library = tmp_path_factory.mktemp("nvtx") / "tool.so"
    run("cc", "-shared", "-fPIC", "-o", library, TOOL_SOURCE).check_returncode()
    return {"NVTX_INJECTION64_PATH": str(library)}


def seen(program: str, variables: dict[str, str]) -> list[str]:
    done = run_python(PRELUDE + program, variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def push(name: str, rgb: str = "0000ff", category: int = 0) -> str:
    return f"push tokenspeed {name} ff{rgb} {category}"


def test_ranges_are_off_until_the_variable_is_set(tool: dict[str, str]) -> None:
    program = """
with nvtx_range("outer", color="yellow", category="model"), nvtx_range("inner", color="no such color"):
    pass
"""
    assert seen(program, tool) == []
    expected = ["category 1 model", push("outer", "ffff00", 1), push("inner"), POP, POP]
    assert seen(program, tool | {"TOKENSPEED_NVTX": "1"}) == expected


def test_a_decorator_reads_the_switch_at_each_call_and_closes_on_an_error(tool: dict[str, str]) -> None:
    program = """
@nvtx_range("divide")
def divide(by):
    return 1 / by

divide(1)
set_nvtx_enabled(True)
try:
    divide(0)
except ZeroDivisionError:
    pass
"""
    assert seen(program, tool) == [push("divide"), POP]


def test_the_switch_may_change_inside_a_range(tool: dict[str, str]) -> None:
    program = """
with nvtx_range("unseen"):
    set_nvtx_enabled(True)
with nvtx_range("seen"):
    set_nvtx_enabled(False)
"""
    assert seen(program, tool) == [push("seen"), POP]


def test_the_range_of_an_async_function_closes_while_it_waits(tool: dict[str, str]) -> None:
    program = """
async def wait():
    await asyncio.sleep(0)

async def main():
    await asyncio.gather(nvtx_range("a")(wait)(), nvtx_range("b")(wait)())

asyncio.run(main())
"""
    assert seen(program, tool | {"TOKENSPEED_NVTX": "1"}) == [push("a"), POP, push("b"), POP] * 2


def test_a_decorated_method_keeps_its_name_and_signature() -> None:
    class Model:
        @nvtx_range("forward")
        def forward(self, x: int, *, twice: bool = False) -> int:
            return x * (1 + twice)

    assert Model().forward(2, twice=True) == 4
    assert Model.forward.__name__ == "forward"
    assert list(inspect.signature(Model.forward).parameters) == ["self", "x", "twice"]


def test_a_decorated_coroutine_sees_its_cancellation_and_returns() -> None:
    @nvtx_range("wait")
    async def wait() -> str:
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            return "cancelled"
        return "woke"

    async def main() -> str:
        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        task.cancel()
        return await task

    assert asyncio.run(main()) == "cancelled"
