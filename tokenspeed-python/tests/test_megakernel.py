from typing import Any

import pytest

from support import BENCH, read_json, run
from tokenspeed_rs import mega_kernel_profile
from tokenspeed_rs.megakernel import DiagnosticAction, TorchMegaKernelProfiler, host_launch, schedule


def launch(tasks: int = 1) -> None:
    with host_launch("mine", ["load", "multiply"], workers=2, capacity=4) as tracers:
        for tracer in tracers:
            for task in range(tasks):
                tracer.begin(1, 7, task)
            tracer.end()


def steps(trace: dict[str, Any]) -> list[int]:
    return [invocation["step"] for invocation in trace["megaKernelCycleTrace"]["invocations"]]


def test_without_a_schedule_every_launch_is_in_one_window() -> None:
    launch()
    with mega_kernel_profile(max_pending_calls=1) as profiler:
        launch()
        profiler.step()
        launch(tasks=5)

    trace = profiler.export_chrome_trace("new/cycles.json")
    assert trace == read_json("new/cycles.json")
    assert steps(trace) == [0, 1]
    assert trace["megaKernelCycleTrace"]["recordCount"] == 2 * (1 + 4)
    assert trace["megaKernelCycleTrace"]["droppedRecordCount"] == 2
    assert "multiply" in run(BENCH, "summary", "new/cycles.json").stdout


def test_a_schedule_makes_windows_for_the_callback() -> None:
    windows = {}
    actions = []

    def keep(profiler: TorchMegaKernelProfiler) -> None:
        windows[profiler.step_num] = steps(profiler.export_chrome_trace("window.json"))

    plan = schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)
    with mega_kernel_profile(schedule=plan, on_trace_ready=keep) as profiler:
        for _ in range(10):
            actions.append(profiler.current_action.name)
            launch()
            profiler.step()

    assert actions == ["NONE", *["NONE", "WARMUP", "RECORD", "RECORD_AND_SAVE"] * 2, "NONE"]
    assert windows == {4: [3, 4], 8: [7, 8]}


def test_detailed_names_have_the_owner_and_waits_are_marked() -> None:
    def names(detailed: bool) -> list[str]:
        with (
            mega_kernel_profile(detailed_task_names=detailed) as profiler,
            host_launch("mine", ["load"], workers=1, capacity=2) as [tracer],
        ):
            tracer.begin_wait(0, 37, 5)
            tracer.begin(0, 37, 5)
        events = profiler.export_chrome_trace("cycles.json")["traceEvents"]
        return [event["name"] for event in events if event["ph"] == "X"]

    wait, task = names(detailed=False)
    assert "wait" in wait
    assert task == "load"
    assert "37" in names(detailed=True)[1]


def test_an_exception_discards_the_open_window(capfd: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(KeyError), mega_kernel_profile() as profiler:
        launch()
        raise KeyError
    with pytest.raises(RuntimeError, match="no completed"):
        profiler.export_chrome_trace("cycles.json")
    assert capfd.readouterr().err == ""


def test_an_exception_cancels_its_launch_alone() -> None:
    with mega_kernel_profile() as profiler:
        with pytest.raises(KeyError), host_launch("mine", ["load"], workers=1, capacity=1) as [tracer]:
            raise KeyError
        with pytest.raises(RuntimeError, match="has ended"):
            tracer.end()
        profiler.step()
        launch()
    assert steps(profiler.export_chrome_trace("cycles.json")) == [1]


def test_a_callback_that_raises_loses_no_window() -> None:
    def fail(_: TorchMegaKernelProfiler) -> None:
        raise KeyError

    with mega_kernel_profile(schedule=lambda _: DiagnosticAction.RECORD_AND_SAVE, on_trace_ready=fail) as profiler:
        launch()
        with pytest.raises(KeyError):
            profiler.step()
        assert profiler.step_num == 1
    assert steps(profiler.export_chrome_trace("cycles.json")) == [0]


def test_a_process_has_one_profiler_and_it_steps_only_in_its_block() -> None:
    with mega_kernel_profile() as profiler:
        with pytest.raises(RuntimeError, match="already active"), mega_kernel_profile():
            pass
        profiler.step()
    with pytest.raises(RuntimeError, match="inside its context"):
        profiler.step()


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("schedule", 3, TypeError),
        ("schedule", lambda _: "record", TypeError),
        ("on_trace_ready", "print", TypeError),
        ("detailed_task_names", 1, TypeError),
        ("max_pending_calls", 0, ValueError),
        ("max_pending_calls", True, ValueError),
    ],
)
def test_a_bad_option_is_refused_by_name(option: str, value: object, error: type[Exception]) -> None:
    options: dict[str, Any] = {option: value}
    with pytest.raises(error, match=option):
        mega_kernel_profile(**options)
