"""Compares graphs by what they compute, and not by the identity of their values."""

from __future__ import annotations

from collections.abc import Hashable

from staged.ir.graph import Graph


def structure_of(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in names and source lines."""
    numbers = {var: at for at, var in enumerate(graph.inputs)}
    nodes = []
    for node in graph.nodes:
        params = [structure_of(p) if isinstance(p, Graph) else p for p in node.params.values()]
        operands = tuple(numbers[var] for var in node.inputs)
        nodes.append((node.primitive, node.scope, operands, *params))
        for var in node.outputs:
            numbers[var] = len(numbers)
    inputs = tuple(var.type for var in graph.inputs)
    return inputs, tuple(nodes), tuple(numbers[var] for var in graph.outputs)
