"""Turns what a graph prints into further results, which the host prints after the call.

So printing needs nothing of a target, and a call that is run again or checked prints only once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from staged.ir.dtypes import INT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.sizes import most
from staged.ops import control, elementwise, indexing
from staged.ops.calls import RULES
from staged.passes.inline import inline
from staged.passes.rewrite import Rewriter

#: A `while_loop` has room for what this many trips print, or for this many bytes.
_MOST_TRIPS, _MOST_BYTES = 10_000, 16 << 20


class Printer(NamedTuple):
    """Prints a graph's last `length` results."""

    length: int
    show: Callable[[Sequence[Any]], object]

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return values[: len(values) - self.length], values[len(values) - self.length :]


def _in_turn(*printers: Printer) -> Printer:
    def show(arrays: Sequence[Any]) -> None:
        for printer in printers:
            printer.show(arrays[: printer.length])
            arrays = arrays[printer.length :]

    return Printer(sum(printer.length for printer in printers), show)


def with_printed_results(graph: Graph) -> tuple[Graph, Printer]:
    """A graph without effects, and what prints its further results."""
    graph, new = inline(graph), Rewriter()
    printed: list[Var] = []
    printers: list[Printer] = []

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var]:
        if not node.has_effect:
            return new.copy(node, inputs)
        rules = {control.scan: _scan, control.cond: _cond, control.while_loop: _while}
        found, printer = rules.get(node.primitive, _print)(new, node, inputs)
        printed.extend(found[len(node.outputs) :])
        printers.append(printer)
        return found[: len(node.outputs)]

    outputs = new.apply(graph, graph.inputs, rule)
    return new.finish(graph.inputs, [*outputs, *printed]), _in_turn(*printers)


def silenced(graph: Graph) -> Graph:
    """The graph without its effects, to be run a second time. Its derivative rules keep theirs."""
    if not graph.has_effect:
        return graph
    nodes = []
    for node in (node for node in graph.nodes if node.primitive.kind is not Kind.EFFECT):
        nested = {name: silenced(x) for name, x in node.subgraphs.items() if name not in RULES}
        nodes.append(replace(node, params={**node.params, **nested}))
    return Graph.pruned(graph.inputs, nodes, graph.outputs, keeps_effects=False)


_Found = tuple[Sequence[Var], Printer]


def _zeros(new: Rewriter, variables: Sequence[Var], *leading: int) -> list[Var]:
    types = (var.type for var in variables)
    return [new.spread(new.constant(0, x.dtype), (*leading, *x.shape)) for x in types]


def _copied(new: Rewriter, graph: Graph, inputs: Sequence[Var]) -> list[Var]:
    return new.apply(graph, inputs, lambda new, node, operands: new.copy(node, operands))


def _print(new: Rewriter, node: Node, inputs: list[Var]) -> _Found:
    return inputs, Printer(len(inputs), lambda arrays: node.primitive.run(arrays, node.params))


def _scan(new: Rewriter, node: Node, inputs: list[Var]) -> _Found:
    body, trip = with_printed_results(node.params["body"])

    def show(arrays: Sequence[Any]) -> None:
        for at in range(arrays[-1])[:: -1 if node.params["reverse"] else 1]:
            trip.show([x[at, ...] for x in arrays[:-1]])

    found = *new.copy(node, inputs, {"body": body}), new.constant(node.params["length"], INT32)
    return found, Printer(trip.length + 1, show)


def _cond(new: Rewriter, node: Node, inputs: list[Var]) -> _Found:
    sides = {name: with_printed_results(graph) for name, graph in node.subgraphs.items()}

    def padded(name: str) -> Graph:
        own, graph = Rewriter(), sides[name][0]
        results, printed = sides[name][1].split(_copied(own, graph, graph.inputs))
        for other, (its, printer) in sides.items():
            results = (
                *results,
                *(printed if other == name else _zeros(own, printer.split(its.outputs)[1])),
            )
        return own.finish(graph.inputs, results)

    def taken(name: str, flag: bool) -> Printer:
        return Printer(sides[name][1].length, sides[name][1].show if flag else lambda _: None)

    def show(arrays: Sequence[Any]) -> None:
        _in_turn(*(taken(name, (name == "on_true") == arrays[-1]) for name in sides)).show(arrays)

    found = *new.copy(node, inputs, {name: padded(name) for name in sides}), inputs[0]
    return found, Printer(len(found) - len(node.outputs), show)


def _while(new: Rewriter, node: Node, inputs: list[Var]) -> _Found:
    """The loop carries a row for each trip, and a count. Its test prints in the body, and after."""
    (test, before), (body, after) = (with_printed_results(node.params[x]) for x in ("test", "body"))
    trip, count = _in_turn(before, after), len(node.outputs)
    printed = [*test.outputs[1:], *body.outputs[count:]]
    room = min(_MOST_TRIPS, _MOST_BYTES // (1 + sum(most(v.type.nbytes) for v in printed)) + 1)
    empty = [*_zeros(new, printed, room), new.constant(0, INT32)]
    own, (*logs, counter) = Rewriter(), [Var(var.type) for var in empty]
    stepped = _copied(own, body, body.inputs)
    rows = [*_copied(own, test, body.inputs)[1:], *stepped[count:]]
    params = {"axis": 0, "batch": 0, "combiner": None, "unique": True}
    filled = [
        own.emit(indexing.scatter, x, counter, row, **params)
        for x, row in zip(logs, rows, strict=True)
    ]

    def widened(variables: Sequence[Var], more: Sequence[Var]) -> list[Var]:
        return [*variables[:count], *more, *variables[count:]]

    following = [*stepped[:count], *filled, own.combine(elementwise.add, counter, 1)]
    graphs = {
        "body": own.finish(widened(body.inputs, [*logs, counter]), following),
        "test": Graph.pruned(widened(test.inputs, [*logs, counter]), test.nodes, test.outputs[:1]),
    }
    found = new.copy(node, widened(inputs, empty), graphs)

    def show(arrays: Sequence[Any]) -> None:
        for at in range(min(arrays[-1], room)):
            trip.show([x[at, ...] for x in arrays[:-1]])
        if arrays[-1] > room:
            print(f"[{arrays[-1] - room:,} more trips of the loop at {node.source} are not shown]")

    last = _copied(new, test, [*found[:count], *inputs[count:]])[1:]
    return [*found, *last], _in_turn(Printer(len(empty), show), before)
