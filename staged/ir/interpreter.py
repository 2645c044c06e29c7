"""Evaluates a graph with NumPy. This defines what every target must compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.support.deferred import DeferredArray, fetched

#: The value of a graph's input.
Argument = NDArray | DeferredArray


def interpret(
    graph: Graph,
    arguments: Sequence[Argument],
    inspect: Callable[[Node, list[NDArray]], None] | None = None,
    run: Callable[[Node, list[NDArray]], list[NDArray]] = lambda node, x: node.primitive.run(
        x, node.params
    ),
) -> list[NDArray]:
    """The graph's results. `inspect` is shown each node's, but not those within nested graphs.

    `run` gives a node's results. A deferred argument is in memory only from the first node that
    reads it to the last.
    """
    values: dict[Var, Any] = dict(zip(graph.inputs, arguments, strict=True))
    last_use = {var: node for node in graph.nodes for var in (*node.inputs, *node.outputs)}
    for var in graph.outputs:
        last_use.pop(var, None)
    for node in graph.nodes:
        for var in node.inputs:
            values[var] = fetched(values[var])
        results = run(node, [values[var] for var in node.inputs])
        if inspect is not None:
            inspect(node, results)
        values.update(zip(node.outputs, results, strict=True))
        for var in (*node.inputs, *node.outputs):
            if last_use.get(var) is node:
                values.pop(var, None)
    return [fetched(values[var]) for var in graph.outputs]
