"""Composites, such as softmax: one named `call` node, whose nested graph defines its meaning.

A call may also say how it is differentiated. With `recomputed`, its pullback runs the body again.
A custom rule takes the first `given` operands, then what it is to push or pull, and then the other
operands. Only the first `varied` are differentiated, and the `closed` after `given` must not be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec

from staged.errors import InternalError
from staged.errors.source import user_line
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import interpret
from staged.ir.primitive import Kind, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import (
    Array,
    bind,
    current_trace,
    is_plain_tracer,
    is_tracing,
    origin,
    trace_function,
)

_Params = ParamSpec("_Params")
#: The params that hold a custom rule's graph.
RULES = "tangent", "cotangent"


def _call_type(*types: TensorType, name: str, body: Graph, **_: Any) -> list[TensorType]:
    if list(types) != [var.type for var in body.inputs]:
        raise InternalError(f"the operands of {name} do not match its body")
    return [var.type for var in body.outputs]


call = Primitive(
    "call",
    Kind.CALL,
    _call_type,
    lambda *arrays, name, body, **_: interpret(body, arrays),
    several_results=True,
)


def is_plain_call(node: Node) -> bool:
    """Whether it is a call that means no more than its body, even to a derivative."""
    return node.primitive is call and node.params.keys() == {"name", "body"}


def composite(function: Callable[_Params, Array]) -> Callable[_Params, Array]:
    """Makes a function that returns one array appear in graphs under its own name."""

    @functools.wraps(function)
    def named(*args: _Params.args, **kwargs: _Params.kwargs) -> Array:
        if not is_tracing():
            return function(*args, **kwargs)
        given, traced = [*args, *kwargs.values()], current_trace().composites
        key: Any = function, user_line(), *kwargs, *_signature(given)
        if key in traced:
            body, places = traced[key]
            return bind(call, *(given[at] for at in places), name=function.__name__, body=body)[0]
        body, captured = trace_function(lambda: [function(*args, **kwargs)], ())
        positions = {id(x): at for at, x in enumerate(given)}
        if all(id(x) in positions for x in captured):
            traced[key] = body, [positions[id(x)] for x in captured]
        return bind(call, *captured, name=function.__name__, body=body)[0]

    return named


def _signature(given: Sequence[Any]) -> Iterator[Hashable]:
    """Equal for arguments that give the same body, so that like layers are traced only once."""
    seen: dict[Var, int] = {}
    for x in given:
        if is_plain_tracer(x):
            yield origin(x)[1].type, x.weak_type, seen.setdefault(origin(x)[1], len(seen))
        else:
            yield repr(x) if x is None or type(x) in (bool, int, float, str) else object()
