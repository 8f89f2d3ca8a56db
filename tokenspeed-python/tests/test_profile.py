import inspect
from pathlib import Path

import numpy as np
import pytest

from support import HOST_TREE, calls, frames, read_json, run_python
from tokenspeed_rs import profiling
from tokenspeed_rs.profiling import ProfilingConfig, ProfilingState, kernel_scope, scope


def test_a_profile_has_the_settings_of_its_config() -> None:
    config = ProfilingConfig(output="runs/one", data="trace", backend="host", output_format="chrome_trace")
    session = profiling.start_profiling(config)
    assert isinstance(session, int)
    assert ProfilingState.get().active
    assert profiling.start_profiling(ProfilingConfig(output="other")) == session
    with kernel_scope("gemm", "mm", "torch.float16", kernel_name="mine", M=3):
        pass

    profiling.stop_profiling()
    assert not ProfilingState.get().active
    events = read_json("runs/one.chrome_trace")["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["gemm.mm[mine]"]
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_a_missing_backend_warns_and_the_program_runs_on() -> None:
    done = run_python(
        """
        from tokenspeed_rs import profiling
        with profiling.profiling(profiling.ProfilingConfig(backend="roctracer")) as session:
            print(session, profiling.ProfilingState.get().active)
        """,
        {"TOKENSPEED_KERNEL_ROCTRACER_PATH": "missing.so"},
    )
    assert done.stdout == "None False\n"
    assert "UserWarning" in done.stderr
    assert "roctracer" in done.stderr


@pytest.mark.parametrize("field", ["data", "backend", "mode", "hook", "output_format"])
def test_an_unknown_setting_is_refused_by_name(field: str) -> None:
    with pytest.raises(ValueError, match=r'unknown .*"typo"; expected'):
        profiling.start_profiling(ProfilingConfig(**{field: "typo"}))
    assert not ProfilingState.get().active


def test_a_scope_is_one_shared_object_while_nothing_is_recorded() -> None:
    first = kernel_scope("gemm", "mm", np.float16, kernel_name="mine", M=16)
    assert first is kernel_scope(family="norm", mode="rms", dtype=None)
    with pytest.raises(KeyError), first:
        raise KeyError


def test_a_scope_checks_its_arguments_on_and_off() -> None:
    assert str(inspect.signature(kernel_scope)) == "(family, mode, dtype, *, kernel_name='', **metrics)"
    with pytest.raises(TypeError, match="dtype"):
        kernel_scope("gemm", "mm")
    with profiling.profiling(HOST_TREE), pytest.raises(TypeError, match="positional"):
        kernel_scope("gemm", "mm", "bf16", "mine")


def test_a_scope_has_its_name_dtype_and_shape() -> None:
    with profiling.profiling(HOST_TREE), scope("step", {"tokens": 8}):
        for _ in range(3):
            with kernel_scope("gemm", "mm", "torch.float16", kernel_name="mine", M=32, N=64, K=128):
                pass
        with pytest.raises(KeyError), kernel_scope("norm", "rms", "bf16", rows=2):
            raise KeyError

    assert calls() == {
        "step": 1,
        "step/gemm.mm[mine]/<fp16: K=128, M=32, N=64>": 3,
        "step/norm.rms/<bf16: rows=2>": 1,
    }
    assert frames()["step"]["tokens"] == 8


@pytest.mark.parametrize(
    ("dtype", "value", "name"),
    [
        (np.float16, np.int64(7), "<fp16: x=7>"),
        (np.dtype("float32"), 2.0, "<fp32: x=2>"),
        ("bf16", True, "<bf16: x=true>"),
        ("bf16", -1, "<bf16: x=-1>"),
        ("bf16", 2**64 - 1, "<bf16: x=18446744073709551615>"),
        ("bf16", 2**64, "<bf16: x=18446744073709551616>"),
        ("bf16", 0.125, "<bf16: x=0.125>"),
        ("bf16", (8, 128), "<bf16: x=(8, 128)>"),
        ("bf16", np.array(3), "<bf16: x=<tensor>>"),
        ("bf16", None, "<bf16: x=None>"),
        ("torch.float64", 1, "<dtype=torch.float64, x=1>"),
        (None, 1, "<x=1>"),
    ],
)
def test_a_scope_takes_any_dtype_and_value(dtype: object, value: object, name: str) -> None:
    with profiling.profiling(HOST_TREE), kernel_scope("a", "b", dtype, x=value):
        pass
    assert calls() == {f"a.b/{name}": 1}


def test_an_inner_profile_leaves_the_outer_one_running() -> None:
    with profiling.profiling(HOST_TREE) as outer:
        with profiling.profiling(ProfilingConfig(output="inner")) as inner:
            assert inner == outer
        with scope("after"):
            pass
    assert calls() == {"after": 1}


def test_a_scope_may_outlive_its_profile() -> None:
    profiling.start_profiling(HOST_TREE)
    with scope("long"):
        profiling.stop_profiling()
        profiling.start_profiling(ProfilingConfig(output="second", backend="host"))
    with scope("short"):
        pass
    profiling.stop_profiling()
    assert calls() == {"long": 1}
    assert calls("second.hatchet") == {"short": 1}


def test_a_scope_decorates_a_function_before_the_profile_starts() -> None:
    @scope("level")
    def descend(depth: int) -> int:
        return depth and 1 + descend(depth - 1)

    with profiling.profiling(HOST_TREE):
        assert descend(1) == 1
    assert calls() == {"level": 1, "level/level": 1}


def test_the_config_of_the_variables_yields_to_an_output(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TOKENSPEED_KERNEL_PROFILE_OUTPUT", "theirs")
    monkeypatch.setenv("TOKENSPEED_KERNEL_PROFILE_DATA", "trace")
    assert profiling.profile_config_from_env() == ProfilingConfig("theirs", "trace", "host")
    assert profiling.profile_config_from_env("mine").output == "mine"
