"""Copies a graph into the running trace, node by node, for a transform to act on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.ir import dtypes
from staged.ir.graph import Graph, Node, Var
from staged.ir.tracing import Array, bind
from staged.ops.elementwise import stop_gradient

_Filter = Callable[[Var], bool] | None


def bind_node(node: Node, operands: Sequence[Array]) -> list[Array]:
    results = bind(node.primitive, *operands, **node.params)
    return list(results) if node.primitive.several_results else [results]


def is_differentiable(var: Var) -> bool:
    return dtypes.is_inexact(var.type.dtype) and var.type.size != 0


def affected(graph: Graph, inputs: Sequence[bool], passes: _Filter = None) -> set[Var]:
    """The values that depend on the marked inputs, through those that satisfy `passes`."""
    found = set(filter(passes, (v for v, mark in zip(graph.inputs, inputs, strict=True) if mark)))
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs) and not (passes and node.primitive is stop_gradient):
            found.update(filter(passes, node.outputs))
    return found


def affected_in_a_loop(
    body: Graph, inputs: Sequence[bool], carried: int, passes: _Filter = None
) -> list[bool]:
    """Which of a loop body's inputs depend on the marked ones, after any number of trips."""
    marks = list(inputs)
    while True:
        found = affected(body, marks, passes)
        spread = [marks[at] or body.outputs[at] in found for at in range(carried)]
        if spread == marks[:carried]:
            return marks
        marks[:carried] = spread
