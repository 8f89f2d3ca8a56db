"""The Python function of an op, and its custom operator for `torch.compile`."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

from . import _native

# It is source text, so that Python itself binds the arguments: `inspect` would take longer than a launch.
_TEMPLATE = """
def {mode}({signature}, stream=None):
    torch = _sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        if stream is not None:
            raise ValueError("compiled code chooses the stream itself")
        _{mode}_define()
        torch.ops.tokenspeed_rs.{family}_{mode}({names})
    else:
        _{mode}_call({names}, stream)
    return {outputs}
"""


@dataclass(frozen=True)
class _Parameter:
    name: str
    kind: str
    """`input`, `output` or `in_place` for an operand, and a type's name for a scalar."""
    is_required: bool
    dims: str = ""
    choices: Sequence[str] = ()
    default: object = None

    @property
    def is_written(self) -> bool:
        return self.kind in ("output", "in_place")

    def schema(self) -> str:
        """As PyTorch declares an operator's parameter."""
        # A plain `int` would have the code compiled again for each value.
        spellings = {"input": "Tensor", "int": "SymInt"}
        kind = f"Tensor({self.name}!)" if self.is_written else spellings.get(self.kind, self.kind)
        return f"{kind}{'' if self.is_required else '?'} {self.name}"

    def description(self) -> str:
        notes = [f"{self.kind.replace('_', ' ')} {self.dims}".strip()]
        if self.choices:
            notes.append(f"one of {', '.join(self.choices)}")
        if self.default is not None:
            notes.append(f"by default {self.default!r}")
        elif not self.is_required:
            notes.append("optional")
        return f"    {self.name}: {', '.join(notes)}"


def function_of(op: _native.OpFunction, family: ModuleType) -> Callable[..., object]:
    """Its required parameters come in their declared order, and all others are keywords."""
    parameters = [_Parameter(**fields) for fields in op.parameters()]
    required = [each.name for each in parameters if each.is_required]
    optional = [f"{each.name}=None" for each in parameters if not each.is_required]
    outputs = [each.name for each in parameters if each.is_required and each.is_written]

    @functools.cache
    def define_once() -> None:
        _define_custom_operator(op, parameters)

    def define() -> None:
        define_once()

    # This is `torch.compiler.assume_constant_result`, without importing PyTorch: the tracer really calls it.
    cast(Any, define)._dynamo_marked_constant = True

    source = _TEMPLATE.format(
        family=op.family,
        mode=op.mode,
        signature=", ".join([*required, "*", *optional]),
        names=", ".join(each.name for each in parameters),
        outputs=", ".join(outputs),
    )
    namespace = vars(family)
    namespace.update({"_sys": sys, f"_{op.mode}_call": op, f"_{op.mode}_define": define})
    exec(compile(source, f"<{family.__name__}.{op.mode}>", "exec"), namespace)  # noqa: S102

    function: Callable[..., object] = namespace[op.mode]
    lines = [f"Runs the op {op.family}.{op.mode}, and returns its outputs.", "", "Args:"]
    lines += [each.description() for each in parameters]
    lines.append("    stream: a CUDA stream's handle, by default the current one of the tensors' library")
    function.__doc__ = "\n".join(lines)
    return function


def _define_custom_operator(op: _native.OpFunction, parameters: list[_Parameter]) -> None:
    import torch

    name = f"tokenspeed_rs::{op.family}_{op.mode}"
    schema = f"({', '.join(each.schema() for each in parameters)}) -> ()"
    written = [each.name for each in parameters if each.is_written]
    current_stream = None
    torch.library.custom_op(name, lambda *args: op(*args, current_stream), mutates_args=written, schema=schema)
