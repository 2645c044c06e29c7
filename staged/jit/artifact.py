"""All that a call needs of the compiler's work, and its stored form."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from staged.errors import InternalError
from staged.ir import dtypes, index
from staged.ir.graph import Graph, Var
from staged.ir.literal import Literal
from staged.ir.primitive import PRIMITIVES, Primitive
from staged.ir.sizes.algebra import Extreme, Floor, Size, Symbol
from staged.ir.structure import Structure
from staged.ir.tensor_type import TensorType
from staged.lower.undo import LoggedUpdate
from staged.ops.guard import Watch
from staged.ops.runs import Run
from staged.targets.program import (
    Binding,
    Code,
    Jump,
    Launch,
    NativeCode,
    NativeKernel,
    Place,
    Program,
    Shader,
    SourceCode,
    SourceKernel,
    Space,
)


@dataclass(frozen=True)
class Artifact:
    """A program, its code and its prepare graph: what the disk cache stores.

    It names inputs by their positions in the traced graph, so it serves any equal trace.
    """

    program: Program
    code: Code
    prepare: Graph
    #: The positions of the inputs that `prepare` reads, and of those that each call passes.
    frozen: tuple[int, ...]
    arguments: tuple[int, ...]
    #: Pairs of a result's position and the input whose buffer holds it.
    donations: tuple[tuple[int, int], ...]
    #: Each watch's name, and how many words of the guard's status, the last result, are its own.
    watches: tuple[tuple[str, int], ...]
    #: The updates that the results before the status can undo.
    logged: tuple[LoggedUpdate, ...]


def _record(kind: type, *names: str) -> tuple[Callable[[Any], Any], Callable[..., Any]]:
    names = names or tuple(field.name for field in dataclasses.fields(kind))
    return lambda value: [getattr(value, name) for name in names], kind


_RECORDS = (
    Binding, Jump, Launch, Literal, NativeCode, NativeKernel, Place, Artifact, Program, Run,
    Shader, SourceCode, SourceKernel, Structure, TensorType, Var, Watch, LoggedUpdate,
)  # fmt: skip
#: How to take each type apart and put it together. Reading an entry can make no other type.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **{kind: _record(kind) for kind in _RECORDS},
    np.dtype: (lambda dtype: [dtypes.name(dtypes.canonical(dtype))], dtypes.canonical),
    bytes: (lambda data: [base64.b64encode(data).decode()], base64.b64decode),
    range: _record(range, "start", "stop", "step"),
    Space: _record(Space, "value"),
    Graph: (lambda graph: [Structure.of(graph)], Structure.graph),
    Primitive: (lambda primitive: [primitive.name], PRIMITIVES.__getitem__),
    Size: _record(Size, "terms"),
    Symbol: _record(Symbol, "name", "low", "high", "limit"),
    Floor: (lambda atom: list(atom.operands), Floor),
    Extreme: (
        lambda atom: [atom.choose is min, *atom.operands],
        lambda is_least, *operands: Extreme(min if is_least else max, *operands),
    ),
    index.Axis: _record(index.Axis, "name", "size"),
    index.Clamp: _record(index.Clamp, "inner", "low", "high"),
    index.Index: _record(index.Index, "terms", "constant"),
    index.Quotient: _record(index.Quotient, "inner", "divisor"),
    index.Remainder: _record(index.Remainder, "inner", "divisor"),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _CODECS.items()}


#: Sizes share their parts many times over, so each is written once and then referred to.
_SHARED = Size, Symbol, Floor, Extreme


def _taken_apart(numbers: dict[Any, int], value: Any) -> Any:
    if type(value) in _SHARED:
        if value in numbers:
            return {"": numbers[value]}
        numbers[value] = len(numbers)
        return {"": numbers[value], type(value).__name__: _CODECS[type(value)][0](value)}
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    kind = np.dtype if isinstance(value, np.dtype) else type(value)
    if kind not in _CODECS:
        raise InternalError(f"a {kind.__name__} has no stored form")
    return {kind.__name__: _CODECS[kind][0](value)}


def _in_tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_in_tuples(item) if type(item) is list else item for item in items])


def _put_together(shared: dict[int | None, Any], stored: dict[str, Any]) -> Any:
    number = stored.pop("", None)
    for name, parts in stored.items():
        shared[number] = _MAKERS[name](*_in_tuples(parts))
    return shared[number]


def to_json(value: Any) -> bytes:
    """A graph loses its names and source lines. Its floats are written as their bits."""
    return json.dumps(value, default=partial(_taken_apart, {}), separators=(",", ":")).encode()


def from_json(text: bytes) -> Artifact:
    artifact: Artifact = json.loads(text, object_hook=partial(_put_together, {}))
    return artifact
