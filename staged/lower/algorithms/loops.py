"""Loops and branches for the algorithms, whose bodies close over what they need."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import staged.numpy as snp
from staged.ir.dtypes import INT32
from staged.ir.graph import Graph
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind, trace_function, type_of
from staged.ops import control

_Body = Callable[..., Sequence[Array]]


def repeat(trips: int, step: _Body, *carried: Array) -> list[Array]:
    """`carried = step(at, *carried)`, for each `at` below `trips`."""
    if trips == 1:
        return list(step(snp.zeros((), INT32), *carried))
    types = [*map(type_of, carried), TensorType((), INT32)]
    body, captured = trace_function(lambda *values: step(values[-1], *values[:-1]), types)
    counts = {"carried": len(carried), "sliced": 1, "length": trips, "reverse": False}
    return list(bind(control.scan, *carried, snp.arange(trips), *captured, body=body, **counts))


def repeat_while(step: _Body, *carried: Array) -> list[Array]:
    """`carried = step(*carried)`, for as long as the first of them is positive."""
    body, captured = trace_function(step, list(map(type_of, carried)))
    test, _ = trace_function(lambda first, *_: [first > 0], [var.type for var in body.inputs])
    return list(bind(control.while_loop, *carried, *captured, test=test, body=body))


def only_if(flag: Array, change: Callable[[Array], Array], x: Array) -> Array:
    """`change(x)` if `flag` holds, and otherwise `x`, at no cost."""
    taken, captured = trace_function(lambda x: [change(x)], [type_of(x)])
    kept = Graph(taken.inputs, (), taken.inputs[:1])
    return bind(control.cond, flag, x, *captured, on_true=taken, on_false=kept)[0]
