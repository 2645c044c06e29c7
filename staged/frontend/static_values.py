"""Works out small values while tracing, for a frontend whose shapes are themselves tensors."""

from __future__ import annotations

import enum
import itertools
import weakref

from staged.ir.dtypes import NDArray
from staged.ir.graph import Node, Var
from staged.ir.tracing import Array, Trace, Tracer
from staged.ops import control

#: In elements. This is for arithmetic on shapes, and must never become a way to run a model.
_LARGEST = 1 << 16
LONGEST_ARGUMENT = 64


class Needs(enum.IntEnum):
    """What it takes to know a value."""

    CONSTANTS = 0
    #: Scalars and short vectors among the call's arguments, whose values then join the signature.
    ARGUMENTS = 1
    DATA = 2


class _Knowledge:
    """Of one trace, and up to date with it whenever it is asked."""

    def __init__(self) -> None:
        self.needs: dict[Var, Needs] = {}
        self.producers: dict[Var, Node] = {}
        self.values: dict[Var, NDArray] = {}
        self.nodes_seen = 0


_of_traces: weakref.WeakKeyDictionary[Trace, _Knowledge] = weakref.WeakKeyDictionary()


def _needs(value: Tracer) -> Needs:
    trace = value._trace
    known = _of_traces.setdefault(trace, _Knowledge())

    def of(var: Var) -> Needs:
        if var not in known.needs:
            known.needs[var] = _input_needs(trace, var)
        return known.needs[var]

    for node in trace._nodes[known.nodes_seen :]:
        is_cheap = node.primitive not in (control.while_loop, control.scan, control.cond) and all(
            var.type.size <= _LARGEST for var in node.outputs
        )
        needs = max(map(of, node.inputs), default=Needs.CONSTANTS) if is_cheap else Needs.DATA
        for var in node.outputs:
            known.needs[var], known.producers[var] = needs, node
    known.nodes_seen = len(trace._nodes)
    return of(value._var)


def _input_needs(trace: Trace, var: Var) -> Needs:
    if var in trace.captured:
        return (
            _needs(outer) if isinstance(outer := trace.captured[var], Tracer) else Needs.CONSTANTS
        )
    is_short = len(var.type.shape) <= 1 and var.type.size <= LONGEST_ARGUMENT
    return Needs.ARGUMENTS if is_short and var in trace.readers else Needs.DATA


def known_value(value: Array, allowed: Needs) -> NDArray | None:
    """None if it needs more than is `allowed`."""
    if not isinstance(value, Tracer):
        return value  # type: ignore[no-any-return]
    if _needs(value) > allowed:
        return None
    trace, pending = value._trace, [value._var]
    values, producers = _of_traces[trace].values, _of_traces[trace].producers
    while pending:
        if (var := pending.pop()) in values:
            continue
        if (node := producers.get(var)) is None:
            is_argument = var in trace.readers
            found = (
                trace.readers[var]() if is_argument else known_value(trace.captured[var], allowed)
            )
            assert found is not None
            values[var] = found
        elif missing := list(itertools.filterfalse(values.__contains__, node.inputs)):
            pending += [var, *missing]
        else:
            results = node.primitive.run([values[operand] for operand in node.inputs], node.params)
            values.update(zip(node.outputs, results, strict=True))
    return values[value._var]
