"""The decorator `declare_op`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _bench, _native
from ._kernel import Op

_Reference = TypeVar("_Reference", bound=Callable[[Op], object])
_Shape = Mapping[str, int]
_Dim = str | int | Callable[[_Shape], int]


@dataclass(frozen=True)
class Spec:
    """An operand of a declared op."""

    dims: Sequence[_Dim]
    """Each is the name of a size, a number, or a function of the shape."""

    dtype: object = None
    """By default the problem's."""

    range: tuple[float, float] | Callable[[_Shape], tuple[float, float]] | None = None
    """Its generated values lie from the first up to, but not including, the second."""


@dataclass(frozen=True)
class Expected:
    """An output of a reference with its own tolerance. A bound is a number, or one for each element."""

    values: object

    errors: object = None
    """What a kernel may err by, besides the rounding of its output."""

    intermediate_errors: object = None
    """What a kernel with `tolerance="common"` may err by besides."""


_Operands = Mapping[str, Spec | Sequence[_Dim]]


def declare_op(
    *,
    family: str,
    mode: str,
    inputs: _Operands,
    outputs: _Operands,
    shapes: Sequence[_Shape],
    verify_shapes: Sequence[_Shape] | None = None,
    dtypes: Sequence[object] = ("bf16", "fp16", "fp32"),
    weights: Sequence[str] = (),
    flops: Callable[[_Shape], float] | None = None,
) -> Callable[[_Reference], _Reference]:
    """Declares the op `family.mode` for the bench, with the decorated function as its reference.

    The reference gets an `op` whose inputs are on the CPU, in float64 or int64. It returns the output in one of
    those types, or a dict by role if there are several. An output may be wrapped in `Expected`.

    Args:
        inputs: The dims or the `Spec` of each role.
        outputs: The same. A role that is an input too is changed in place.
        shapes: What the bench times by default. Each has all of the op's sizes.
        verify_shapes: What `verify` checks by default, if not `shapes`.
        dtypes: Those that a problem may have.
        weights: The inputs that a kernel's `prepare` gets.
        flops: The arithmetic of a shape, for the roofline.
    """

    def decorate(reference: _Reference) -> _Reference:
        declaration = _Declaration(
            family=family,
            mode=mode,
            inputs=_specs(inputs),
            outputs=_specs(outputs),
            shapes=[dict(shape) for shape in shapes],
            verify_shapes=[dict(shape) for shape in verify_shapes or shapes],
            dtypes=dtypes,
            weights=weights,
            count_flops=flops,
            reference=reference,
        )
        declaration.check()
        if _bench.is_running:
            _native.declare_op(declaration)
        return reference

    return decorate


def _specs(operands: _Operands) -> dict[str, Spec]:
    return {role: given if isinstance(given, Spec) else Spec(given) for role, given in operands.items()}


@dataclass
class _Declaration:
    """declared_ops.rs reads its attributes and calls its methods."""

    family: str
    mode: str
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    shapes: list[dict[str, int]]
    verify_shapes: list[dict[str, int]]
    dtypes: Sequence[object]
    weights: Sequence[str]
    count_flops: Callable[[_Shape], float] | None
    reference: Callable[[Op], object]

    @property
    def sizes(self) -> list[str]:
        return list(self.shapes[0])

    @property
    def roles(self) -> list[str]:
        return list(self.inputs | self.outputs)

    def check(self) -> None:
        if not (self.shapes and self.outputs and self.dtypes):
            raise ValueError("an op needs at least one shape, one output and one dtype")
        for role, spec in (self.inputs | self.outputs).items():
            if role in Op.__annotations__ or not role.isidentifier():
                raise ValueError(f"{role!r} cannot be the name of an operand")
            if isinstance(spec.dims, str):
                raise TypeError(f"the dims of {role} must be a list, not {spec.dims!r}")
            if unknown := [dim for dim in spec.dims if isinstance(dim, str) and dim not in self.sizes]:
                raise ValueError(f"{role} has the dimension {unknown[0]!r}, but the shapes have only {self.sizes}")
            if list(spec.dims) != list(self.inputs.get(role, spec).dims):
                raise ValueError(f"{role} has other dims as an input than as an output")
        if unknown := [role for role in self.weights if role not in self.inputs or role in self.outputs]:
            raise ValueError(f"the weight {unknown[0]!r} must be an input, and no output")

    def operands(self, shape: _Shape) -> list[dict[str, object]]:
        described: list[dict[str, object]] = []
        for role in self.roles:
            spec = self.inputs.get(role) or self.outputs[role]
            fields = {
                "role": role,
                "dtype": spec.dtype,
                "dims": [_size(dim, shape) for dim in spec.dims],
                "range": spec.range(shape) if callable(spec.range) else spec.range,
                "is_read": role in self.inputs,
                "is_written": role in self.outputs,
            }
            described.append(fields)
        return described

    def flops(self, shape: _Shape) -> float:
        return 0.0 if self.count_flops is None else float(self.count_flops(shape))

    def expected(self, fields: dict[str, Any]) -> list[Expected]:
        written = [role for role in self.roles if role in self.outputs]
        result = self.reference(Op(**fields))
        by_role = result if isinstance(result, Mapping) else {written[0]: result}
        if set(by_role) != set(written):
            raise ValueError(f"the reference must return a dict with the keys {written}")
        outputs = [by_role[role] for role in written]
        return [output if isinstance(output, Expected) else Expected(output) for output in outputs]


def _size(dim: _Dim, shape: _Shape) -> int:
    if callable(dim):
        return dim(shape)
    return shape[dim] if isinstance(dim, str) else dim
