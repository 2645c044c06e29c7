"""Separates what depends on frozen weights alone, and so runs once, from what runs at each call."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.sizes import symbols_in
from staged.ops import views


@dataclass(frozen=True)
class Split:
    """A graph in two parts: `prepare` runs once on the frozen weights, and `main` at each call."""

    #: From the frozen inputs to the prepared weights.
    prepare: Graph
    #: From the other inputs, followed by the prepared weights, to the results.
    main: Graph


def varies_by_call(node: Node) -> bool:
    """Whether a size that varies is among its types or its params."""
    return next(symbols_in(node), None) is not None


def invariant_values(graph: Graph, frozen: Collection[Var]) -> set[Var]:
    """The values that are the same at every call: they follow from frozen inputs and literals."""
    invariant = set(frozen)
    for node in graph.nodes:
        if invariant.issuperset(node.inputs) and not (
            node.primitive.pinned or varies_by_call(node)
        ):
            invariant.update(node.outputs)
    return invariant


def split(graph: Graph, frozen: Collection[Var]) -> Split:
    invariant = invariant_values(graph, frozen)
    recomputed: set[Var] = set()
    stored: set[Var] = set()
    for node in graph.nodes:
        if node.outputs[0] not in invariant:
            continue
        if not stored.isdisjoint(node.inputs):  # Views that read a packed weight back.
            recomputed.update(node.outputs)
            stored.update(node.outputs)
        elif node.primitive is views.store:
            stored.update(node.outputs)
        elif _cheaper_than_loading(node, recomputed):
            recomputed.update(node.outputs)

    prepared = invariant - recomputed
    each_call = [node for node in graph.nodes if node.outputs[0] not in prepared]
    main = Graph.pruned((), each_call, graph.outputs)
    read = [*(var for node in main.nodes for var in node.inputs), *main.outputs]
    weights = [var for var in dict.fromkeys(read) if var in prepared]
    arguments = [var for var in graph.inputs if var not in invariant]
    return Split(
        Graph.pruned([var for var in graph.inputs if var in invariant], graph.nodes, weights),
        Graph((*arguments, *weights), main.nodes, main.outputs),
    )


def _cheaper_than_loading(node: Node, recomputed: set[Var]) -> bool:
    """Whether an invariant node is better recomputed at each call than stored as a weight.

    That holds for scalars, ranges and broadcasts, and for cheap functions of them.
    """
    kind = node.primitive.kind
    if kind is Kind.CONSTANT:
        return not node.output.type.shape or "value" not in node.params
    if kind not in (Kind.VIEW, Kind.ELEMENTWISE) or node.primitive.cost > 1:
        return False
    if node.primitive in (views.broadcast, views.windows):
        return True
    arrays = [var for var in node.inputs if var.type.shape] or node.inputs
    return recomputed.issuperset(arrays)
