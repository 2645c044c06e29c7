"""Composites: a name with a body, where the body is the meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from staged.errors import InternalError
from staged.ir.graph import Graph, TensorType
from staged.ir.interpreter import interpret
from staged.ir.primitive import Kind, Primitive
from staged.ir.tracing import Array, bind, is_tracing, trace_function

_Params = ParamSpec("_Params")


def _call_type(*types: TensorType, name: str, body: Graph) -> list[TensorType]:
    if list(types) != [var.type for var in body.inputs]:
        raise InternalError(f"the operands of {name} do not match its body")
    return [var.type for var in body.outputs]


call = Primitive(
    "call",
    Kind.CALL,
    _call_type,
    lambda *arrays, name, body: interpret(body, arrays),
    several_results=True,
)


def composite(function: Callable[_Params, Array]) -> Callable[_Params, Array]:
    """Makes a function that returns one array appear in graphs under its own name."""

    @functools.wraps(function)
    def named(*args: _Params.args, **kwargs: _Params.kwargs) -> Array:
        if not is_tracing():
            return function(*args, **kwargs)
        body, captured = trace_function(lambda: [function(*args, **kwargs)], ())
        return bind(call, *captured, name=function.__name__, body=body)[0]

    return named
