"""Makes reads safe where an array is empty at some calls only, as `x[1:]` may be.

A kernel with no results is not launched, and a reduction of nothing reads nothing. That leaves
padding and concatenation, which read at a clamped position and then discard the value. Their
operands are stored, and the arena keeps room for one element along each axis of a tensor.
"""

from __future__ import annotations

from staged.ir.graph import Graph, Node, Var
from staged.ir.sizes import least, varies
from staged.ops import views
from staged.passes.rewrite import Rewriter, rewrite

MAY_BE_EMPTY = "may be empty where it is read"


def store_what_may_be_empty(graph: Graph) -> Graph:
    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> tuple[Var, ...] | None:
        if not _at_risk(node):
            return None
        stored = {
            at: new.emit(views.store, inputs[at], reason=MAY_BE_EMPTY) for at in _at_risk(node)
        }
        return new.copy(node, [stored.get(at, var) for at, var in enumerate(inputs)])

    return rewrite(graph, rule) if any(map(_at_risk, graph.nodes)) else graph


def _at_risk(node: Node) -> list[int]:
    """The positions of the operands that may be empty while the result is not."""
    if node.primitive not in (views.pad, views.concatenate):
        return []
    return [
        at
        for at, var in enumerate(node.inputs)
        for own, whole in zip(var.type.shape, node.output.type.shape, strict=False)
        if varies(own) and least(own) < 1 and own != whole and var.type.size
    ]
