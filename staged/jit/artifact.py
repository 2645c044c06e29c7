"""All that a call needs of the compiler's work, and its stored form."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged.errors import InternalError
from staged.ir import dtypes, index
from staged.ir.graph import Graph, TensorType, Var
from staged.ir.literal import Literal
from staged.ir.primitive import PRIMITIVES, Primitive
from staged.ir.structure import Structure
from staged.ops.guard import Watch
from staged.program import (
    Binding,
    Jump,
    Launch,
    NativeCode,
    NativeKernel,
    Place,
    Program,
    Shader,
    Space,
)


@dataclass(frozen=True)
class Plan:
    """It names inputs by their positions in the traced graph, so it serves any equal trace."""

    program: Program
    code: NativeCode | tuple[Shader, ...]
    prepare: Graph
    #: The inputs of `prepare`, and those that are passed at each call.
    frozen: tuple[int, ...]
    arguments: tuple[int, ...]
    #: Pairs of a result's position and the input whose buffer holds it.
    donations: tuple[tuple[int, int], ...]
    #: The watch behind each block of the guard's status. If there are any, it is the last result.
    watches: tuple[str, ...]


def _record(kind: type, *names: str) -> tuple[Callable[[Any], Any], Callable[..., Any]]:
    names = names or tuple(field.name for field in dataclasses.fields(kind))
    return lambda value: [getattr(value, name) for name in names], kind


_RECORDS = (
    Binding, Jump, Launch, Literal, NativeCode, NativeKernel, Place, Plan, Program, Shader,
    Structure, TensorType, Var, Watch,
)  # fmt: skip
#: How to take each type apart and put it together. Reading can make nothing else.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **{kind: _record(kind) for kind in _RECORDS},
    np.dtype: (lambda dtype: [dtypes.name(dtypes.canonical(dtype))], dtypes.canonical),
    bytes: (lambda data: [base64.b64encode(data).decode()], base64.b64decode),
    range: _record(range, "start", "stop", "step"),
    Space: _record(Space, "value"),
    Graph: (lambda graph: [Structure.of(graph)], Structure.graph),
    Primitive: (lambda primitive: [primitive.name], PRIMITIVES.__getitem__),
    index.Axis: _record(index.Axis, "name", "size"),
    index.Clamp: _record(index.Clamp, "inner", "low", "high"),
    index.Index: _record(index.Index, "terms", "constant"),
    index.Quotient: _record(index.Quotient, "inner", "divisor"),
    index.Remainder: _record(index.Remainder, "inner", "divisor"),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _CODECS.items()}


def _taken_apart(value: Any) -> Any:
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    kind = np.dtype if isinstance(value, np.dtype) else type(value)
    if kind not in _CODECS:
        raise InternalError(f"a {kind.__name__} has no stored form")
    return {kind.__name__: _CODECS[kind][0](value)}


def _in_tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_in_tuples(item) if type(item) is list else item for item in items])


def _put_together(stored: dict[str, Any]) -> Any:
    ((name, parts),) = stored.items()
    return _MAKERS[name](*_in_tuples(parts))


def to_json(value: Plan | Graph) -> bytes:
    """A graph loses its names and source lines. Its floats are written as their bits."""
    return json.dumps(value, default=_taken_apart, separators=(",", ":")).encode()


def from_json(text: bytes) -> Plan:
    plan: Plan = json.loads(text, object_hook=_put_together)
    return plan
