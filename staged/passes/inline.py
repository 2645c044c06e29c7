"""Replaces each composite by its body."""

from __future__ import annotations

from staged.ir.graph import Graph, Node, Var
from staged.ops.calls import call
from staged.passes.rewrite import Rewriter, rewrite


def inline(graph: Graph) -> Graph:
    return rewrite(graph, _inline_call)


def _inline_call(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    if node.primitive is not call:
        return None
    return new.apply(node.params["body"], inputs, _inline_call, within=new.scope)
