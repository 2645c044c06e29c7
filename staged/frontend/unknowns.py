"""What is known only while a call runs: sizes that depend on data, and fresh random numbers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable

import numpy as np

from staged.frontend.static_values import LONGEST_ARGUMENT, Needs, known_value, producer
from staged.ir.dtypes import BOOL, NDArray, is_integer
from staged.ir.graph import Var
from staged.ir.sizes import symbols_in, varies
from staged.ir.tracing import (
    Array,
    Trace,
    Tracer,
    bind,
    current_trace,
    is_tracing,
    origin,
    outermost_trace,
)
from staged.ops import elementwise, views
from staged.ops.runs import Run

#: A size of more symbols gets one of its own, as reasoning about it would be slow.
MOST_SYMBOLS = 8


class _Numbering:
    """Gives one number to the values of a trace that are computed alike."""

    def __init__(self) -> None:
        self._numbers: dict[Var, int] = {}
        self._recipes: dict[Hashable, int] = {}
        self._nodes_seen = 0

    def of(self, trace: Trace, wanted: Var) -> int:
        for node in trace.nodes[self._nodes_seen :]:
            recipe = node.primitive, *node.params.items(), *map(self._of, node.inputs)
            for at, var in enumerate(node.outputs):
                self._numbers[var] = self._recipes.setdefault((recipe, at), len(self._recipes))
        self._nodes_seen = len(trace.nodes)
        return self._of(wanted)

    def _of(self, var: Var) -> int:
        if var not in self._numbers:
            self._numbers[var] = self._recipes.setdefault(var, len(self._recipes))
        return self._numbers[var]


_numberings: weakref.WeakKeyDictionary[Trace, _Numbering] = weakref.WeakKeyDictionary()


def finds_sizes() -> bool:
    """Whether a size may depend on data here, and new data then compiles nothing."""
    unknowns = current_trace().unknowns if is_tracing() else None
    return unknowns is not None and unknowns.are_symbols


def found_size(count: Array, limit: int | None = None) -> int | None:
    """The value of an integer scalar, as a size. If there is a `limit`, it is from 0 to that.

    None where no size may depend on data: in a loop, a branch, a transform or an export.
    """
    if (known := known_value(count, Needs.CONSTANTS, fixes=not finds_sizes())) is not None:
        size: int = known.item()
        if len(set(symbols_in(size))) <= MOST_SYMBOLS or not finds_sizes():
            return size
    trace = current_trace()
    if trace.unknowns is None:
        return None
    number = _numberings.setdefault(trace, _Numbering()).of(trace, origin(count)[1])
    return trace.unknowns.size(count, number, 1 if count.dtype == BOOL else limit)


def found_values(value: Array, allowed: Needs) -> NDArray | None:
    """As `known_value`, but what needs more than is `allowed` in a few integers becomes sizes."""
    is_short = not varies(*value.shape) and value.size <= LONGEST_ARGUMENT
    if not (is_short and is_integer(value.dtype) and isinstance(value, Tracer)):
        return known_value(value, Needs.ARGUMENTS, fixes=True)
    if finds_sizes():
        known = known_value(value, allowed)
    else:
        known = known_value(value, Needs.ARGUMENTS, fixes=True)
    if known is not None or current_trace().unknowns is None:
        return known
    if (joined := _from_parts(value, allowed)) is not None:
        return joined
    flat = bind(views.reshape, value, shape=(value.size,))
    runs = (Run(at, 1, 1) for at in range(value.size))
    counts = (
        bind(views.reshape, bind(views.strided_slice, flat, runs=(x,)), shape=()) for x in runs
    )
    return np.array(list(map(found_size, counts)), object).reshape(value.shape)


def _from_parts(value: Tracer, allowed: Needs) -> NDArray | None:
    """A shape is mostly joined from parts, of which only some depend on data."""
    node, trace = producer(value), origin(value)[0]
    if node is None or not all(is_integer(var.type.dtype) for var in node.inputs):
        return None
    is_cast = node.primitive is elementwise.convert
    keeps = is_cast and np.can_cast(node.inputs[0].type.dtype, value.dtype)
    if not (keeps or node.primitive in (views.concatenate, views.reshape)):
        return None
    parts = [found_values(Tracer(trace, var, node.source), allowed) for var in node.inputs]
    arrays = [part.astype(object) for part in parts if part is not None]
    if len(arrays) < len(parts):
        return None
    return arrays[0] if keeps else node.primitive.run(arrays, node.params)[0]


def fresh_key() -> Array | None:
    """A key for `staged.random` that differs from call to call. None in an export."""
    trace = outermost_trace() if is_tracing() else None
    if trace is not None and trace.unknowns is not None:
        return trace.unknowns.entropy()
    return None if trace is not None and trace.is_kept else np.frombuffer(os.urandom(8), np.uint32)
