"""Interprets a graph quickly, in its own dtypes, and says beforehand how long that would take.

It generates no code and packs no weights, so it is the cheapest reference for a check.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from staged.ir.dtypes import FLOAT32, NDArray
from staged.ir.graph import Graph, Node
from staged.ir.primitive import Kind, Primitive
from staged.ir.sizes import most
from staged.lower.numerics.exponentials import ERFC_EXPONENT
from staged.ops import contractions, control, elementwise, indexing, sorting
from staged.ops.fourier import dft

#: Rough rates of an ordinary processor, for each second. They decide nothing about a result.
_FLOPS, _ELEMENTS, _COMPILED_ELEMENTS, _NODES = 1e11, 1e9, 1e10, 5e4
#: Loops that would keep the interpreter longer than this many seconds are compiled.
_LONGEST_OVERHEAD = 0.5
#: Compiled code may never store a tensor that the interpreter would.
_MOST_BYTES = 1 << 28
_AT_ONCE = 1 << 14
_STEPS_OF_A_LINE = 32


def _erf(x: NDArray) -> NDArray:
    """In float32, by the polynomial of generated code, a cache's worth at a time."""
    if x.dtype != FLOAT32:
        return np.asarray(elementwise.erf.evaluate(x))
    result = np.array(x, order="C")
    for start in range(0, result.size, _AT_ONCE):
        part = result.reshape(-1)[start : start + _AT_ONCE]
        size = np.minimum(np.abs(part), 4)
        exponent = size * np.polyval(np.array(ERFC_EXPONENT[::-1], FLOAT32), size) + size
        np.copysign(np.expm1(-exponent), part, out=part)
    return result


def _in_float32(primitive: Primitive) -> Primitive:
    evaluate = functools.partial(primitive.evaluate, wide=FLOAT32)
    return replace(primitive, name=f"quick {primitive.name}", evaluate=evaluate)


_QUICK = {
    contractions.dot: _in_float32(contractions.dot),
    contractions.conv: _in_float32(contractions.conv),
    elementwise.erf: replace(elementwise.erf, name="quick erf", evaluate=_erf),
}


def quickened(graph: Graph) -> Graph:
    """The same graph for the interpreter, without the float64 that makes it a slow oracle."""

    def quick(node: Node) -> Node:
        if nested := {name: quickened(body) for name, body in node.subgraphs.items()}:
            return replace(node, params={**node.params, **nested})
        return replace(node, primitive=_QUICK[node.primitive]) if node.primitive in _QUICK else node

    return Graph(graph.inputs, tuple(map(quick, graph.nodes)), graph.outputs)


class Estimate(NamedTuple):
    """How best to run a graph once, and how long that takes, without any compiling."""

    is_interpreted: bool
    seconds: float
    compiled_seconds: float


def estimate(graph: Graph) -> Estimate:
    """A `while` loop counts as one trip, and is never interpreted."""
    flops = elements = repeats = 0
    is_interpreted = True
    for node, trips in _runs(graph, 1):
        repeats += trips - 1
        is_interpreted &= node.primitive is not control.while_loop
        if node.primitive.kind is Kind.CONTRACTION:
            flops += 2 * trips * most(node.output.type.size * contractions.extents(node)[3])
        if node.primitive.kind not in (Kind.VIEW, Kind.CALL):
            # Of a table, only the rows that are taken are touched.
            read = () if node.primitive is indexing.take else node.inputs[:1]
            types = [var.type for var in (*read, *node.outputs)]
            elements += trips * _steps(node) * max(most(type.size) for type in types)
            is_interpreted &= all(most(type.nbytes) <= _MOST_BYTES for type in types)
    is_interpreted &= repeats / _NODES <= _LONGEST_OVERHEAD
    slow, quick = (flops / _FLOPS + elements / rate for rate in (_ELEMENTS, _COMPILED_ELEMENTS))
    return Estimate(is_interpreted, slow if is_interpreted else quick, quick)


def _steps(node: Node) -> int:
    """About how many elementwise ops the interpreter spends on each element."""
    if node.primitive.kind is not Kind.COMPOUND:
        return 1
    is_along_lines = node.primitive in (dft, sorting.sort, sorting.argsort)
    return _STEPS_OF_A_LINE if is_along_lines else most(node.inputs[0].type.shape[-1]) // 4 + 1


def _runs(graph: Graph, trips: int) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        yield node, trips
        for body in node.subgraphs.values():
            yield from _runs(body, trips * most(node.params.get("length", 1)))
