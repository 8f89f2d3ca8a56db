"""The decorator `kernel`."""

import functools
import inspect
import itertools
import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType, MappingProxyType, SimpleNamespace
from typing import Any, Literal, ParamSpec, TypeVar, cast

from . import _bench, _compiling, _native, _streams
from .profiling import ShapeCapture

_P = ParamSpec("_P")
_R = TypeVar("_R")

_Configs = Sequence[str] | Mapping[str, Sequence[object]]
_PRIORITIES = range(20)
_FIRST_ARCH_OF_FEATURE = {
    "tensor_core:f16": 70,
    "tensor_core:int8": 80,
    "memory:async_copy": 80,
    "tensor_core:f8": 89,
    "memory:tma": 90,
    "compute:cluster": 90,
    "tensor_core:f4": 100,
}


class Op(SimpleNamespace):
    """One call of a kernel: an attribute for each operand and scalar of its op, or `None` if the call lacks it."""

    shape: dict[str, Any]
    """The call's sizes, and its options that are not at their defaults."""

    config: Any
    """The configuration that is asked for: a name or `None`, or for a grid a mapping that may be empty."""

    device: str
    """Such as `cpu` or `cuda:0`."""

    stream: int | None
    """The handle of the CUDA stream to work on. It is the current one of PyTorch, Triton and CuPy."""


def kernel(
    *,
    family: str,
    mode: str,
    name: str | None = None,
    solution: str | None = None,
    priority: int = 10,
    tags: Sequence[str] = (),
    dtypes: Sequence[object] | Mapping[str, Sequence[object]] | None = None,
    device: Literal["cpu", "cuda"] | None = None,
    min_arch: int | None = None,
    max_arch: int | None = None,
    requires: Sequence[str] = (),
    available: Callable[[], object] | None = None,
    constraints: Sequence[str] = (),
    supports: Sequence[str] = (),
    configs: _Configs = (),
    prepare: Callable[[Op], object] | None = None,
    tolerance: Literal["strict", "common"] = "strict",
    dtype: object = None,
    shape: Callable[..., Mapping[str, object]] | None = None,
    profile_only: bool = False,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Marks a function as a kernel of the op `family.mode`.

    A function whose only parameter is called `op`, or that takes `op` and the result of `prepare`, is verified
    and timed by `tokenspeed-bench --with FILE.py`. Any other has its calls profiled and captured.

    Args:
        name: By default the function's.
        solution: The implementation that it belongs to. By default its module's name.
        priority: From 0 to 19.
        tags: Labels. `baseline` makes it the kernel that others are compared with.
        dtypes: The problem's dtypes that it takes, or each operand's. By default all.
        device: By default both.
        min_arch: The lowest compute capability, such as 90.
        max_arch: The highest.
        requires: Hardware features, such as `memory:tma`, each of which implies a `min_arch`.
        available: A function that raises `Unsupported` if the kernel cannot run here.
        constraints: Conditions on sizes, such as `"K % 16 == 0"`.
        supports: The op's options that it implements.
        configs: Its variants, as names or as a grid such as `{"BLOCK": [64, 128]}`.
        prepare: A function of the op's weights, which runs outside the timing.
        tolerance: `common` if it rounds an intermediate to the input's dtype.
        dtype: What any other function records, or a function of its arguments that gives it. By default the
            dtype of its first argument that has one.
        shape: The same for its shape. By default its integer arguments.
        profile_only: Never treat the function as a kernel of an op.
    """
    if priority not in _PRIORITIES:
        raise ValueError(f"a priority goes from 0 to {_PRIORITIES[-1]}, not to {priority!r}")
    if shape is not None and not callable(shape):
        raise TypeError(f"shape must be a function of the kernel's arguments, got {shape!r}")
    dtypes_by_role = {} if dtypes is None else dtypes if isinstance(dtypes, Mapping) else {"": dtypes}
    options = {
        "op": f"{family}.{mode}",
        "priority": priority,
        "device": device,
        "min_arch": _min_arch(min_arch, _listed("requires", requires)),
        "max_arch": max_arch,
        "tags": _listed("tags", tags),
        "dtypes": {role: _listed("dtypes", allowed) for role, allowed in dtypes_by_role.items()},
        "supports": _listed("supports", supports),
        "tolerance": tolerance,
    }
    configs_by_label = _configs_by_label(configs)
    conditions = {text: compile(text, "<constraint>", "eval") for text in _listed("constraints", constraints)}

    def decorate(func: Callable[_P, _R]) -> Callable[_P, _R]:
        kernel_name = name or func.__name__
        parameters = list(inspect.signature(func).parameters)
        takes_op = parameters[:1] == ["op"] and len(parameters) == (1 if prepare is None else 2)
        if profile_only or not takes_op or inspect.iscoroutinefunction(func):
            if prepare is not None and not profile_only:
                raise TypeError(f"{kernel_name} has a prepare step, so it must take (op, prepared)")
            return _recorded(func, _Recorder(func, family, mode, kernel_name, dtype, shape))

        if _bench.is_running:
            code = inspect.unwrap(func).__code__
            own = {
                "name": kernel_name,
                "module": func.__module__,
                "location": f"{code.co_filename}:{code.co_firstlineno}",
                "solution": solution or func.__module__,
                "configs": [label for label in configs_by_label if label is not None],
            }
            run_step = _step(func, available, conditions)
            prepare_step = prepare and _step(prepare, available, {})
            _native.register_kernel(run_step, prepare_step, Op, configs_by_label, options | own)
            _bench.kernels.append(kernel_name)
        return func

    return decorate


def _step(
    func: Callable[..., object], available: Callable[[], object] | None, conditions: Mapping[str, CodeType]
) -> Callable[..., object]:
    """What the bench calls for a kernel, or for its `prepare`."""

    def step(op: Op, *prepared: object) -> object:
        if available is not None:
            available()
        for text, condition in conditions.items():
            if not eval(condition, {}, op.shape):
                raise _native.Unsupported(f"needs {text}")
        _compiling.watch(threading.get_ident())
        if op.stream is not None:
            _streams.make_current(op.device, op.stream)
        return func(op, *prepared)

    return step


def _min_arch(stated: int | None, features: list[str]) -> int | None:
    archs = [] if stated is None else [stated]
    for feature in features:
        if feature not in _FIRST_ARCH_OF_FEATURE:
            raise ValueError(f"unknown feature {feature!r}; expected {', '.join(_FIRST_ARCH_OF_FEATURE)}")
        archs.append(_FIRST_ARCH_OF_FEATURE[feature])
    return max(archs, default=None)


def _listed(option: str, values: Sequence[_R]) -> list[_R]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"{option} takes a list, got {values!r}")
    return list(values)


def _configs_by_label(configs: _Configs) -> dict[str | None, object]:
    """The values of `Op.config`. That of `None` is for a call that asks for no configuration."""
    if not isinstance(configs, Mapping):
        return {label: label for label in [None, *_listed("configs", configs)]}

    axes = [_listed(f"the axis {axis} of configs", values) for axis, values in configs.items()]
    if not axes or not all(axes):
        raise ValueError(f"a grid of configs needs axes that have values, got {configs!r}")
    by_label: dict[str | None, object] = {None: MappingProxyType({})}
    for values in itertools.product(*axes):
        config = dict(zip(configs, values, strict=True))
        label = ",".join(f"{axis}={value}" for axis, value in config.items())
        by_label[label] = MappingProxyType(config)
    return by_label


class _Recorder:
    """Describes the calls of a function that is only profiled and captured."""

    def __init__(
        self,
        func: Callable[..., object],
        family: str,
        mode: str,
        name: str,
        dtype: object,
        shape: Callable[..., Mapping[str, object]] | None,
    ) -> None:
        parameters = inspect.signature(func).parameters.values()
        positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [each.name for each in parameters if each.kind in positional_kinds]
        self._defaults = {each.name: each.default for each in parameters}
        self._names = (family, mode, name)
        self._is_async = inspect.iscoroutinefunction(func)
        self._dtype = dtype
        # `numpy.float16` is callable too.
        self._dtype_of = cast(Callable[..., object], dtype) if inspect.isroutine(dtype) else None
        self._shape = shape

    def begin(self, args: tuple[object, ...], kwargs: dict[str, object]) -> AbstractContextManager[object]:
        """The block to make the call in."""
        # This is several times faster than `Signature.bind`, and leaves a wrong call to the function.
        arguments = self._defaults | dict(zip(self._positional, args, strict=False)) | kwargs

        if self._shape is None:
            shape = {name: value for name, value in arguments.items() if _is_integer(value)}
        else:
            shape = dict(self._shape(*args, **kwargs))

        if self._dtype is None:
            dtype = _first_dtype(*args, *kwargs.values())
        elif self._dtype_of is not None:
            dtype = self._dtype_of(*args, **kwargs)
        else:
            dtype = self._dtype

        capture = ShapeCapture.get()
        if self._is_async:
            # A capture knows callers by thread, so it would take other tasks' calls for this one's.
            capture.record(*self._names, dtype, shape)
        return _native.call_scope(*self._names, dtype, shape, capture.enabled and not self._is_async)


def _is_integer(value: object) -> bool:
    # The test of an abstract class is slow, and only NumPy's integers need it.
    if isinstance(value, int):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Integral)


def _first_dtype(*arguments: object) -> object:
    for argument in arguments:
        dtype = getattr(argument, "dtype", None)
        # NumPy's scalars have a dtype too.
        if dtype is not None and not isinstance(argument, numbers.Number | type):
            return dtype
    return None


def _recorded(func: Callable[..., Any], recorder: _Recorder) -> Callable[..., Any]:
    is_recording = _native.is_recording

    def call(*args: object, **kwargs: object) -> object:
        if not is_recording():
            return func(*args, **kwargs)
        with recorder.begin(args, kwargs):
            return func(*args, **kwargs)

    async def await_call(*args: object, **kwargs: object) -> object:
        if not is_recording():
            return await func(*args, **kwargs)
        with recorder.begin(args, kwargs):
            return await func(*args, **kwargs)

    return functools.wraps(func)(await_call if inspect.iscoroutinefunction(func) else call)
