"""Leaves out the taps of a convolution that are only padding.

A transposed convolution has a block of features for each position within its stride. Where the
stride does not divide the window, some blocks have fewer taps, and each becomes a convolution of
its own. To the precision rule they were one site.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import literal_value
from staged.ir.sizes import varies
from staged.ops import contractions, elementwise, views
from staged.ops.guard import watch
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter, rewrite

#: Fewer features would leave a tile's lanes idle, which costs more than the zeros.
_FEWEST_FEATURES = 32
_MOST_BLOCKS = 8
_LONGEST_CHAIN = 16


def drop_spare_taps(graph: Graph) -> Graph:
    # The filters of a transposed convolution are flipped, which few graphs do.
    runs = (run for node in graph.nodes for run in node.params.get("runs", ()))
    return rewrite(graph, _in_blocks) if any(run.step == -1 for run in runs) else graph


def _unpadded(new: Rewriter, var: Var, depth: int = 0) -> NDArray | None:
    """Where `var` is not padding, if it is a view of an array that is padded with zeros."""
    node = new.producers.get(var)
    if node is None or depth == _LONGEST_CHAIN or varies(*var.type.shape):
        return None
    if node.primitive is views.pad and literal_value(new.producers.get(node.inputs[1])) == 0:
        return np.pad(np.ones(node.inputs[0].type.shape, bool), node.params["widths"])
    if node.primitive in (elementwise.convert, watch):
        return _unpadded(new, node.inputs[0], depth + 1)
    if node.primitive not in (views.reshape, views.transpose, views.strided_slice):
        return None
    found = _unpadded(new, node.inputs[0], depth + 1)
    return None if found is None else node.primitive.run([found], node.params)[0]


def _in_blocks(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
    if node.primitive is not contractions.conv or node.params["groups"] > 1:
        return None
    if (is_tap := _unpadded(new, inputs[1])) is None or not is_tap.size:
        return None
    rank, used = is_tap.ndim - 2, np.asarray(is_tap.any(-2))
    # For each axis of the window, how many of its first taps each feature lacks.
    lacking = [used.any(tuple({*range(rank)} - {axis})).argmax(0).tolist() for axis in range(rank)]
    blocks = [
        (skipped, len(list(its))) for skipped, its in itertools.groupby(zip(*lacking, strict=True))
    ]
    if not 1 < len(blocks) <= _MOST_BLOCKS or min(count for _, count in blocks) < _FEWEST_FEATURES:
        return None
    parts, first = list[Var](), 0
    for skipped, count in blocks:
        x, filters = inputs[0], new.slice(inputs[1], rank + 1, Run(first, count))
        for axis, (taps, gap) in enumerate(zip(skipped, node.params["dilations"], strict=True)):
            x = new.slice(x, axis + 1, Run(taps * gap, x.type.shape[axis + 1] - taps * gap))
            filters = new.slice(filters, axis, Run(taps, filters.type.shape[axis] - taps))
        parts += new.copy(node, [x, filters])
        first += count
    return [new.emit(views.concatenate, *parts, axis=rank + 1)]
