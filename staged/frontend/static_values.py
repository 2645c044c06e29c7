"""Works out small values while tracing, for a frontend whose shapes are themselves tensors."""

from __future__ import annotations

import contextlib
import enum
import itertools
import weakref
from typing import Any

import numpy as np

from staged.frontend.size_arithmetic import NeedsSizes, is_symbolic, whole
from staged.frontend.symbolic_values import (
    Value,
    at_present_sizes,
    has_sizes,
    holds_sizes,
    run_at_present_sizes,
    run_on_sizes,
)
from staged.ir.dtypes import BOOL, DType, NDArray, is_float
from staged.ir.graph import Node, Var
from staged.ir.sizes import least, same
from staged.ir.tracing import Array, Trace, Tracer, origin
from staged.ops import calls, control
from staged.support.deferred import fetched

#: The most elements in a value. This is for arithmetic on shapes, and never for running a model.
_LARGEST = 1 << 16
LONGEST_ARGUMENT = 64


class Needs(enum.IntEnum):
    """What it takes to know a value."""

    CONSTANTS = 0
    #: Scalars and short vectors among the call's arguments, whose values then join the signature.
    ARGUMENTS = 1
    DATA = 2


class _Knowledge:
    """What is known of one trace's values. It catches up with the trace whenever it is asked."""

    def __init__(self) -> None:
        self.needs: dict[Var, Needs] = {}
        self.producers: dict[Var, Node] = {}
        self.values: dict[Var, Value] = {}
        self.nodes_seen = 0


_of_traces: weakref.WeakKeyDictionary[Trace, _Knowledge] = weakref.WeakKeyDictionary()


def needs_of(value: Tracer) -> Needs:
    trace, wanted = origin(value)
    known = _of_traces.setdefault(trace, _Knowledge())

    def of(var: Var) -> Needs:
        if var not in known.needs:
            known.needs[var] = _input_needs(trace, var)
        return known.needs[var]

    for node in trace.nodes[known.nodes_seen :]:
        is_cheap = node.primitive not in (control.while_loop, control.scan, control.cond) and all(
            least(var.type.size) <= _LARGEST for var in node.outputs
        )
        needs = max(map(of, node.inputs), default=Needs.CONSTANTS) if is_cheap else Needs.DATA
        for var in node.outputs:
            known.needs[var], known.producers[var] = needs, node
    known.nodes_seen = len(trace.nodes)
    return of(wanted)


def _input_needs(trace: Trace, var: Var) -> Needs:
    if var in trace.captured:
        return (
            needs_of(outer) if isinstance(outer := trace.captured[var], Tracer) else Needs.CONSTANTS
        )
    is_short = len(var.type.shape) <= 1 and least(var.type.size) <= LONGEST_ARGUMENT
    return Needs.ARGUMENTS if is_short and var in trace.readers else Needs.DATA


class _TooLong(Exception):
    """A value whose length varies is, in the present call, one that counts as data."""


def producer(value: Tracer) -> Node | None:
    needs_of(value)
    trace, var = origin(value)
    return _of_traces[trace].producers.get(var)


def known_value(
    value: Array, allowed: Needs, fixes: bool = False, wholes: bool = False
) -> NDArray | None:
    """The contents of `value`, computed now. None if that needs more than is `allowed`.

    Where they follow from varying sizes, it is an array of objects, among them `Size`s. If it
    `fixes`, sizes are fixed where nothing else will do, and bools are decided. Then, or with
    `wholes`, a float that is whole may be a size too.
    """
    if not isinstance(value, Tracer):
        return value  # type: ignore[no-any-return]
    if needs_of(value) > allowed:
        return None
    trace, wanted = origin(value)
    with contextlib.suppress(NeedsSizes, _TooLong):
        found = _computed(trace, wanted, fixing=False)
        if isinstance(found, np.ndarray):
            return _presented(found, value.dtype, fixes, wholes)
    if fixes:
        with contextlib.suppress(_TooLong):
            return _presented(_computed(trace, wanted, fixing=True), value.dtype, fixes)
    return None


def _presented(value: NDArray, dtype: DType, fixes: bool, wholes: bool = False) -> NDArray:
    if not holds_sizes(value):
        return value
    if dtype == BOOL and fixes:
        return np.array([x > 0 for x in value.flat]).reshape(value.shape)
    if not is_float(dtype):
        return value
    if not (fixes or wholes):
        raise NeedsSizes
    try:
        sizes = [whole(x) if is_symbolic(x) else x for x in value.flat]
    except NeedsSizes:
        if not fixes:
            raise
        return at_present_sizes(value, dtype)
    return np.array(sizes, object).reshape(value.shape)


def _computed(trace: Trace, wanted: Var, fixing: bool) -> Any:
    """The value of `wanted`. If `fixing`, it is an array, and sizes are fixed as that takes."""
    known, pending = _of_traces[trace], [wanted]
    values: dict[Var, Any] = {} if fixing else known.values
    while pending:
        if (var := pending.pop()) in values:
            continue
        if (node := known.producers.get(var)) is None:
            values[var] = _input_value(trace, var, fixing)
        elif missing := list(itertools.filterfalse(values.__contains__, node.inputs)):
            pending += [var, *missing]
        else:
            results = _run(node, [values[operand] for operand in node.inputs], fixing)
            values.update(zip(node.outputs, results, strict=True))
    return values[wanted]


def _input_value(trace: Trace, var: Var, fixing: bool) -> Any:
    if var not in trace.readers:
        outer = trace.captured[var]
        return _computed(*origin(outer), fixing) if isinstance(outer, Tracer) else fetched(outer)
    if var.type.size > LONGEST_ARGUMENT:
        raise _TooLong
    found = trace.readers[var]()
    same(var.type.size, found.size)  # Its values join the signature, and so its length must.
    return found


def _run(node: Node, operands: list[Any], fixing: bool) -> list[Any]:
    if not (any(map(holds_sizes, operands)) or has_sizes(node)):
        return node.primitive.run(operands, node.params)
    if node.primitive is calls.call:
        body = node.params["body"]
        values = dict(zip(body.inputs, operands, strict=True))
        for inner in body.nodes:
            results = _run(inner, [values[var] for var in inner.inputs], fixing)
            values.update(zip(inner.outputs, results, strict=True))
        return [values[var] for var in body.outputs]
    if not fixing:
        return [run_on_sizes(node, operands)]
    with contextlib.suppress(NeedsSizes):
        if isinstance(found := run_on_sizes(node, operands), np.ndarray):
            return [found]
    if any(var.type.size > _LARGEST for var in node.outputs):
        raise _TooLong
    return run_at_present_sizes(node, operands)
