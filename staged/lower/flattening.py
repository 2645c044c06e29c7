"""Inlines the nested graphs of loops and branches, and leaves markers in their place.

The flat graph goes through packing, the split and fusion like any other, so weights used in a loop
are still prepared once. `staged.lower.ordering` then puts each kernel back into a region.

    carry(enclosing loop's carry)                   -> the values at the start of a trip
    loop(*initial, *carried, *next, go on)          -> the values after the last trip
    branch(*if true, *if false, condition)          -> the values of the side that ran
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from staged.ir.dtypes import INT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind, Primitive, no_meaning
from staged.ir.sizes import Symbol, substituted, symbols_in
from staged.lower.measuring import Measures, after, measure
from staged.ops import control, elementwise, indexing, views
from staged.passes.pipeline import optimised
from staged.passes.rewrite import Rewriter, rewrite

#: Three operands, a result and the size. With fewer, a measured size is taken at its limit.
_BINDINGS_TO_MEASURE = 5


def _marker(name: str, infer: Callable[..., Any]) -> Primitive:
    return Primitive(name, Kind.CONTROL, infer, no_meaning, several_results=True, pinned=True)


carry = _marker("carry", lambda *enclosing, types, loop: types)
loop = _marker("loop", lambda *types, loop, trips: types[: len(types) // 3])
branch = _marker("branch", lambda *types: types[: len(types) // 2])


def flatten(graph: Graph, bindings: int) -> Graph:
    """`bindings` is the most buffers that one kernel may have."""
    if not any(node.subgraphs for node in graph.nodes):
        return graph
    # Simplified again, now that a nested graph can see the literals and views that it was passed.
    return optimised(rewrite(graph, _Flattener(bindings >= _BINDINGS_TO_MEASURE).rule))


def parts(marker: Node) -> list[tuple[Var, Var]]:
    """For each result, a loop's initial and carried values, or a branch's two."""
    count = len(marker.outputs)
    return list(zip(marker.inputs[:count], marker.inputs[count : 2 * count], strict=True))


def loops_around(graph: Graph) -> dict[Var, frozenset[int]]:
    """For each value, the loops in which it may change from trip to trip."""
    around, measures = dict.fromkeys(graph.inputs, frozenset[int]()), Measures(graph)
    for node in graph.nodes:
        loops = frozenset[int]().union(
            *(around[v] for v in (*node.inputs, *measures.needed_by(node)))
        )
        if node.primitive is carry or node.primitive is loop:
            loops ^= {node.params["loop"]}
        around.update(dict.fromkeys(node.outputs, loops))
    return around


class _Flattener:
    """The rewrite that inlines nested graphs. It tracks which loop it is inside."""

    def __init__(self, measures: bool) -> None:
        self._measures = measures
        self._numbers = itertools.count()
        self._enclosing: tuple[Var, ...] = ()
        self._symbols: dict[tuple[Var, Symbol], Symbol] = {}

    def rule(self, new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        params, source = node.params, node.source

        def inline(name: str, values: Sequence[Var]) -> list[Var]:
            results = new.apply(params[name], values, self.rule)
            new.source = source
            return results

        if node.primitive is control.cond:
            sides = [*inline("on_true", inputs[1:]), *inline("on_false", inputs[1:])]
            copies = self._copies(new, sides, "result of a branch")
            return new.emit_all(branch, *copies, self._flag(new, inputs[0]))
        if node.primitive is control.while_loop:
            count = len(node.outputs)

            def trip(state: Sequence[Var]) -> list[Var]:
                values = [*state, *inputs[count:]]
                return [*inline("body", values), *inline("test", values)]

            return self._loop(new, inputs[:count], trip)
        if node.primitive is control.scan:
            return self._scan(new, node, inputs, lambda values: inline("body", values))
        if node.primitive is control.sized:
            return self._sized(new, node, inputs)
        return None

    def _sized(self, new: Rewriter, node: Node, inputs: list[Var]) -> list[Var]:
        """Each count gets a symbol of its own. Layers that share a count can share kernels."""
        (old,) = symbols_in(node.params["size"])
        if not self._measures and old.limit is not None:
            return new.apply(
                substituted(node.params["body"], {old: old.limit}), inputs[1:], self.rule
            )
        fresh = Symbol(f"{old.name}{len(self._symbols)}", old.low, old.high, old.limit)
        size = self._symbols.setdefault((inputs[0], old), fresh).size
        measured = new.emit(measure, inputs[0], size=size)
        results = new.apply(substituted(node.params["body"], {old: size}), inputs[1:], self.rule)
        new.source = node.source
        return [new.emit(after, result, measured) for result in results]

    def _copies(self, new: Rewriter, values: Sequence[Var], reason: str) -> list[Var]:
        return [new.emit(views.copy, var, reason=reason, tag=next(self._numbers)) for var in values]

    def _flag(self, new: Rewriter, condition: Var) -> Var:
        return self._copies(new, [new.convert(condition, INT32)], "decides a jump")[0]

    def _loop(
        self,
        new: Rewriter,
        initial: Sequence[Var],
        trip: Callable[[Sequence[Var]], list[Var]],
        trips: int | None = None,
    ) -> Sequence[Var]:
        """Emits a loop. `trip` returns the next values, and last whether to make the trip."""
        number, types = next(self._numbers), tuple(var.type for var in initial)
        initial = self._copies(new, initial, "carried by a loop")
        # The carry reads the enclosing loop's, or this loop could be hoisted and then never end.
        state = new.emit_all(carry, *self._enclosing, types=types, loop=number)
        enclosing, self._enclosing = self._enclosing, state[:1]
        *updated, go_on = trip(state)
        self._enclosing = enclosing
        updated = self._copies(new, updated, "carried by a loop")
        flag = self._flag(new, go_on)
        return new.emit_all(loop, *initial, *state, *updated, flag, loop=number, trips=trips)

    def _scan(
        self, new: Rewriter, node: Node, inputs: list[Var], body: Callable[[list[Var]], list[Var]]
    ) -> Sequence[Var]:
        count, length = node.params["carried"], node.params["length"]
        stop = count + node.params["sliced"]
        stacks = [
            new.emit(views.broadcast, new.constant(0, var.type.dtype), shape=var.type.shape)
            for var in node.outputs[count:]
        ]
        if not length:
            return [*inputs[:count], *stacks]

        def trip(state: Sequence[Var]) -> list[Var]:
            *state, counter = state
            step = counter
            if node.params["reverse"]:
                step = new.emit(elementwise.sub, new.constant(length - 1, INT32), counter)
            slices = [
                new.emit(indexing.take, xs, step, axis=0, batch=0) for xs in inputs[count:stop]
            ]
            results = body([*state[:count], *slices, *inputs[stop:]])
            written = [
                new.emit(
                    indexing.scatter, stack, step, y, axis=0, batch=0, combiner=None, unique=True
                )
                for stack, y in zip(state[count:], results[count:], strict=True)
            ]
            following = new.emit(elementwise.add, counter, new.constant(1, INT32))
            go_on = new.emit(elementwise.less, counter, new.constant(length, INT32))
            return [*results[:count], *written, following, go_on]

        initial = [*inputs[:count], *stacks, new.constant(0, INT32)]
        return self._loop(new, initial, trip, length)[:-1]
