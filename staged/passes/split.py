"""Separates what depends on frozen weights alone, and so runs once, from what runs at each call."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ops import views


@dataclass(frozen=True)
class Split:
    #: From the frozen inputs to the prepared weights.
    prepare: Graph
    #: From the other inputs, followed by the prepared weights, to the results.
    main: Graph


def static_values(graph: Graph, frozen: Collection[Var]) -> set[Var]:
    """The values that are the same at every call."""
    static = set(frozen)
    for node in graph.nodes:
        if static.issuperset(node.inputs) and not node.primitive.pinned:
            static.update(node.outputs)
    return static


def split(graph: Graph, frozen: Collection[Var]) -> Split:
    static = static_values(graph, frozen)
    recomputed: set[Var] = set()
    stored: set[Var] = set()
    for node in graph.nodes:
        if node.outputs[0] not in static:
            continue
        if not stored.isdisjoint(node.inputs):  # Views that read a packed weight back.
            recomputed.update(node.outputs)
            stored.update(node.outputs)
        elif node.primitive is views.store:
            stored.update(node.outputs)
        elif _cheaper_than_loading(node, recomputed):
            recomputed.update(node.outputs)

    prepared = static - recomputed
    each_call = [node for node in graph.nodes if node.outputs[0] not in prepared]
    main = Graph.pruned((), each_call, graph.outputs)
    read = [*(var for node in main.nodes for var in node.inputs), *main.outputs]
    weights = [var for var in dict.fromkeys(read) if var in prepared]
    arguments = [var for var in graph.inputs if var not in static]
    return Split(
        Graph.pruned([var for var in graph.inputs if var in static], graph.nodes, weights),
        Graph((*arguments, *weights), main.nodes, main.outputs),
    )


def _cheaper_than_loading(node: Node, recomputed: set[Var]) -> bool:
    """Scalars, ranges and broadcasts, and cheap functions of them, never become arrays."""
    kind = node.primitive.kind
    if kind is Kind.CONSTANT:
        return not node.output.type.shape or "value" not in node.params
    if kind not in (Kind.VIEW, Kind.ELEMENTWISE) or node.primitive.cost > 1:
        return False
    if node.primitive in (views.broadcast, views.windows):
        return True
    arrays = [var for var in node.inputs if var.type.shape] or node.inputs
    return recomputed.issuperset(arrays)
