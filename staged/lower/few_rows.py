"""Products of a few rows with a matrix that changes at each call, such as a cache of keys.

Packing the matrix would cost more than the product, so a processor reads it where it lies.
"""

from __future__ import annotations

from collections.abc import Collection

from staged.ir.dtypes import FLOAT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.sizes import ceil_div, maximum, most, varies
from staged.ops import contractions, reductions
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import invariant_values

MOST_ROWS = 8
#: A narrower head does not fill a vector. A matrix that is wider both ways is weights.
NARROWEST_HEAD, WIDEST_HEAD = 16, 256
_PART = 128  # Along the depth. It is the same for any number of threads, and so are the results.
_FEWEST_PARTS = 4


def is_streamed(node: Node, is_frozen: bool) -> bool:
    """Whether it multiplies a few rows by a long and narrow matrix that is not frozen."""
    if node.primitive is not contractions.dot or is_frozen or node.output.type.dtype != FLOAT32:
        return False
    _, rows, columns, depth = contractions.extents(node)
    narrow, long = sorted((most(columns), most(depth)))
    is_cache = NARROWEST_HEAD <= narrow <= WIDEST_HEAD and long > max(narrow, _PART)
    return is_cache and not varies(rows) and rows <= MOST_ROWS


def split_depths(graph: Graph, frozen: Collection[Var]) -> Graph:
    """Sums a long depth in parts, as there are too few results to share among threads."""
    if not any(_is_deep(node, False) for node in graph.nodes):
        return graph
    invariant = invariant_values(graph, frozen)

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
        if not _is_deep(node, bool(invariant.intersection(node.inputs[1:]))):
            return None
        batch, rows, columns, depth = contractions.extents(node)
        parts = maximum(ceil_div(depth, _PART), 1)
        length = ceil_div(depth, parts)
        lhs = new.pad_end(new.reshape(inputs[0], (batch, rows, depth)), 2, parts * length, 0)
        rhs = new.pad_end(new.reshape(inputs[1], (batch, depth, columns)), 1, parts * length, 0)
        lhs = new.transpose(new.reshape(lhs, (batch, rows, parts, length)), (0, 2, 1, 3))
        rhs = new.reshape(rhs, (batch, parts, length, columns))
        total = new.emit(
            reductions.reduce_sum, new.emit(contractions.dot, lhs, rhs, batch=2), axes=(1,)
        )
        return [new.reshape(total, node.output.type.shape)]

    return rewrite(graph, rule)


def _is_deep(node: Node, is_frozen: bool) -> bool:
    if not is_streamed(node, is_frozen) or not node.output.type.size:
        return False
    return most(contractions.extents(node)[3]) >= _FEWEST_PARTS * _PART
