"""Evaluates a graph with NumPy. This defines what every target must compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node


def interpret(
    graph: Graph,
    arguments: Sequence[NDArray],
    inspect: Callable[[Node, list[NDArray]], None] | None = None,
) -> list[NDArray]:
    """`inspect` is shown the results of each node, but not of those in nested graphs."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    last_use = {var: node for node in graph.nodes for var in (*node.inputs, *node.outputs)}
    for var in graph.outputs:
        last_use.pop(var, None)
    for node in graph.nodes:
        results = node.primitive.run([values[var] for var in node.inputs], node.params)
        if inspect is not None:
            inspect(node, results)
        values.update(zip(node.outputs, results, strict=True))
        for var in (*node.inputs, *node.outputs):
            if last_use.get(var) is node:
                values.pop(var, None)
    return [values[var] for var in graph.outputs]
