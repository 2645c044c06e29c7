"""Evaluates a graph with NumPy. This defines what every target must compute."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph


def interpret(graph: Graph, arguments: Sequence[NDArray]) -> list[NDArray]:
    values = dict(zip(graph.inputs, arguments, strict=True))
    last_use = {var: node for node in graph.nodes for var in node.inputs}
    for var in graph.outputs:
        last_use.pop(var, None)
    for node in graph.nodes:
        results = node.primitive.run([values[var] for var in node.inputs], node.params)
        values.update(zip(node.outputs, results, strict=True))
        for var in node.inputs:
            if last_use.get(var) is node:
                values.pop(var, None)
    return [values[var] for var in graph.outputs]
