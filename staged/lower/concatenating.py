"""Concatenations of many parts, for which one kernel would read every part at every position.

On a processor each part gets a launch that writes it into its place, and those launches run
together. Where a launch costs more, parts are joined a few at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import INT64
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Element, Kind, Operand, Primitive, no_meaning
from staged.ir.sizes import varies
from staged.lower.fusion import Fused
from staged.lower.ordering import Step
from staged.ops import views
from staged.ops.rules import replaced
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import invariant_values

_WIDEST = 8
#: The runtime finds a task's launch by walking through those that are joined.
_MOST_JOINED = 64
_BLANK = "about to be filled"


def _place_index(
    element: Element, x: Operand, start: Operand, part: Operand, axis: int, **_: int
) -> scalar.Expr:
    first = element.lookup_axis(x.type.shape[axis] - part.type.shape[axis] + 1)
    old = x.at(replaced(element.coords, axis, element.coords[axis] + first.index))
    return scalar.make(
        "update", old.dtype, start.at(()), part.at(element.coords), old, bound=(first,)
    )


#: place(x, start, part): `x` with `part` from `start` on along `axis`. It has a scatter's params.
_place = Primitive("place", Kind.UPDATE, lambda x, *_, **params: x, no_meaning, _place_index)


def divide_concatenations(
    graph: Graph, frozen: Collection[Var], most_buffers: int, places: bool
) -> Graph:
    widest = min(_WIDEST, most_buffers - 1)

    def is_wide(node: Node) -> bool:
        return node.primitive is views.concatenate and len(node.inputs) > widest

    if not any(map(is_wide, graph.nodes)):
        return graph
    invariant = invariant_values(graph, frozen)

    def rule(new: Rewriter, node: Node, parts: list[Var]) -> Sequence[Var] | None:
        if not is_wide(node):
            return None
        if places and node.output not in invariant and node.output.type.size:
            return [_placed(new, node, parts)]
        while len(parts) > widest:
            parts = [
                new.copy(node, parts[at : at + widest])[0] for at in range(0, len(parts), widest)
            ]
            if node.output not in invariant:
                parts = [new.emit(views.store, x, reason="part of a concatenation") for x in parts]
        return new.copy(node, parts)

    return rewrite(graph, rule)


def _placed(new: Rewriter, node: Node, parts: list[Var]) -> Var:
    type, axis, start = node.output.type, node.params["axis"], 0
    zeros = new.spread(new.constant(0, type.dtype), type.shape)
    whole = new.emit(views.copy, zeros, reason=_BLANK, tag=len(new.producers))
    for part in (part for part in parts if part.type.size):
        # A scalar would be in the code. An array is a weight, so like parts share a kernel.
        place = new.reshape(new.constant(start if varies(start) else np.array([start]), INT64), ())
        whole = new.emit(_place, whole, place, part, axis=axis, batch=0, unique=True)
        start += part.type.shape[axis]
    return whole


def join_parts(steps: Sequence[Step], graph: Graph) -> list[Step]:
    """Drops the launches that clear what is about to be filled, and joins those that fill it."""
    before = {node.output: node.inputs[0] for node in graph.nodes if node.primitive is _place}
    copied = {node.output: node.inputs[0] for node in graph.nodes if node.primitive is views.copy}
    done: list[Step] = []
    last, count = None, 0
    for step in steps:
        written = next(iter(step.reasons)) if isinstance(step, Fused) else None
        if isinstance(step, Fused) and _BLANK in step.reasons.values():
            continue
        follows = written in before and copied[before[written]] is last and last in before
        count = (count + 1) % _MOST_JOINED if follows else 0
        done.append(replace(step, joins=True) if count and isinstance(step, Fused) else step)
        last = written
    return done
