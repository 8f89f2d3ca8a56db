import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import HOST_TREE, calls
from tokenspeed_rs import profiling
from tokenspeed_rs.profiling import ProfilingConfig, scope


@pytest.fixture(autouse=True)
def no_warning_of_order(capfd: pytest.CaptureFixture[str]) -> Iterator[None]:
    yield
    assert capfd.readouterr().err == ""


def work(name: str) -> None:
    with scope(name):
        pass


async def request(name: str, steps: int) -> None:
    with scope(name):
        for _ in range(steps):
            await asyncio.sleep(0)
            work(f"of {name}")


def test_each_thread_has_its_own_scopes() -> None:
    all_inside = threading.Barrier(2)

    def serve(name: str) -> None:
        with scope(name):
            all_inside.wait()
            work(f"of {name}")
            all_inside.wait()

    with profiling.profiling(HOST_TREE), ThreadPoolExecutor(2) as pool:
        list(pool.map(serve, "ab"))
    assert calls() == {"a": 1, "a/of a": 1, "b": 1, "b/of b": 1}


def test_a_scope_held_across_an_await_has_only_the_calls_of_its_task() -> None:
    async def unscoped() -> None:
        await asyncio.sleep(0)
        work("alone")

    async def serve() -> None:
        asyncio.get_running_loop().call_soon(work, "callback")
        await asyncio.gather(request("a", 2), request("b", 5), unscoped())

    with profiling.profiling(HOST_TREE), scope("main"):
        asyncio.run(serve())
    inside = {"a": 1, "a/of a": 2, "b": 1, "b/of b": 5, "alone": 1, "callback": 1}
    assert calls() == {"main": 1} | {f"main/{name}": count for name, count in inside.items()}


def test_a_task_nests_in_the_scope_that_made_it() -> None:
    async def parent(name: str) -> None:
        with scope(name):
            await asyncio.gather(request("child", 2), request("child", 1))
        await asyncio.create_task(request("later", 0))

    async def serve() -> None:
        await asyncio.gather(parent("a"), parent("b"))

    with profiling.profiling(HOST_TREE):
        asyncio.run(serve())
    assert calls() == {
        "a": 1,
        "a/child": 2,
        "a/child/of child": 3,
        "b": 1,
        "b/child": 2,
        "b/child/of child": 3,
        "later": 2,
    }


def test_many_tasks_are_in_one_decorated_function_and_may_be_cancelled() -> None:
    @scope("handle")
    async def handle(delay_s: float) -> None:
        try:
            await asyncio.sleep(delay_s)
        finally:
            work("clean up")

    async def serve() -> None:
        slow = asyncio.create_task(handle(600))
        await asyncio.gather(handle(0), handle(0.001))
        work("between")
        slow.cancel()
        await asyncio.wait([slow])

    with profiling.profiling(HOST_TREE):
        asyncio.run(serve())
    assert calls() == {"handle": 3, "handle/clean up": 3, "between": 1}


def test_a_profile_may_restart_while_a_task_is_in_a_scope() -> None:
    async def restart() -> None:
        with scope("old"):
            profiling.stop_profiling()
            profiling.start_profiling(ProfilingConfig(output="second", backend="host"))
            await request("a", 2)

    async def serve() -> None:
        await asyncio.gather(restart(), request("b", 3))

    with profiling.profiling(HOST_TREE):
        asyncio.run(serve())
    assert calls("second.hatchet") == {"a": 1, "a/of a": 2, "b": 1, "b/of b": 3}


def test_a_generator_may_leave_its_scope_on_another_thread() -> None:
    def stream() -> Iterator[int]:
        with scope("stream"):
            yield 1

    with profiling.profiling(HOST_TREE), ThreadPoolExecutor(1) as pool:
        tokens = stream()
        next(tokens)
        assert pool.submit(list, tokens).result() == []
        work("after")
    assert calls() == {"stream": 1, "after": 1}
