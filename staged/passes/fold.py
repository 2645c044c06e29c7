"""Evaluates what depends on literals alone.

Folding takes no target and never calls the compiler: it runs each primitive's NumPy rule, in
the node's own dtype. Operands and results are small, so its cost is bounded.
"""

from __future__ import annotations

from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import LARGEST_LITERAL, Literal, literal, literal_value
from staged.ops import views
from staged.ops.guard import watch
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import varies_by_call


def fold(graph: Graph) -> Graph:
    return rewrite(graph, _fold_node)


def _fold_node(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    # A broadcast is free in an address, and would cost a load as an array.
    if not inputs or node.primitive is views.broadcast or node.subgraphs or node.primitive.pinned:
        return None
    if node.primitive is watch:  # It must stay, for the prepare graph to check the range.
        return None
    arrays = [a for var in inputs if (a := literal_value(new.producers.get(var))) is not None]
    if len(arrays) < len(inputs) or varies_by_call(node):
        return None
    if any(var.type.size > LARGEST_LITERAL for var in node.outputs):
        return None
    results = node.primitive.run(arrays, node.params)
    return [new.emit(literal, value=Literal.of(result)) for result in results]
