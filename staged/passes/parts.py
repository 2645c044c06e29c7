"""Divides a graph into parts that run in turn, and hand values on."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ops import elementwise, views
from staged.passes.split import invariant_values


def divide(graph: Graph, goals: Sequence[Sequence[Var]], frozen: Collection[Var]) -> list[Graph]:
    """A graph for each list of results. Each value is computed as late as it can be.

    A part's inputs are some of the graph's, and some results of earlier parts, which follow their
    goals. What costs nothing to compute again is not handed on.
    """
    invariant = invariant_values(graph, frozen)
    owners: dict[Node, int] = {}
    inputs: list[list[Var]] = []
    parts: list[list[Node]] = []
    outputs = [list(wanted) for wanted in goals]
    for number, wanted in enumerate(goals):
        needed, nodes, carried = set(wanted), [], []
        for node in reversed(graph.nodes):
            if not (used := [var for var in node.outputs if var in needed]):
                continue
            if node in owners:
                carried += used
                outputs[owners[node]] += [var for var in used if var not in outputs[owners[node]]]
                continue
            nodes.append(node)
            needed.update(node.inputs)
            if not (_is_free(node) or used[0] in invariant):
                owners[node] = number
        inputs.append([*(var for var in graph.inputs if var in needed), *carried])
        parts.append(nodes[::-1])
    return list(map(Graph, map(tuple, inputs), map(tuple, parts), map(tuple, outputs)))


def _is_free(node: Node) -> bool:
    is_view = node.primitive.kind is Kind.VIEW and node.primitive is not views.concatenate
    return is_view or node.primitive.kind is Kind.CONSTANT or node.primitive is elementwise.convert
