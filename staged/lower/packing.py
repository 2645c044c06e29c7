"""Lays out the operands of contractions for the register tile.

The right operand becomes [batch, panel, depth, column in panel], so that a tile reads it in
order. Packing is written in ordinary views and a `store`, followed by the views that undo it.
The graph's meaning is unchanged, and frozen weights are packed by the prepare graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from staged.ir.dtypes import FLOAT32, INT32, DType, is_float
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import literal_value
from staged.ir.primitive import Kind
from staged.ir.sizes import most, round_up
from staged.lower.kernel import Panel
from staged.lower.layout import Layouts
from staged.ops import contractions, indexing, views
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import invariant_values

# With fewer columns a tile is mostly padding. With fewer rows, packing costs more than it saves.
_FEWEST_COLUMNS = 4
_FEWEST_ROWS_TO_PACK_AT_EACH_CALL = 4
_FEW_CHANNELS = 8
#: A product by groups has six operands, and its result may need a measured size.
_BINDINGS_FOR_GROUPS = 8
_SWAPPED = 0, 2, 1
_PACKED, _LAID_OUT = "packed for a contraction", "laid out for a contraction"


def is_worth_tiling(node: Node, invariant: Collection[Var]) -> bool:
    if node.primitive.kind is not Kind.CONTRACTION or node.output in invariant:
        return False
    batch, rows, columns, depth = map(most, contractions.extents(node))
    if not batch * rows * columns * depth:
        return False
    if "codes" in node.params:
        return True
    fewest_rows = 1 if node.inputs[1] in invariant else _FEWEST_ROWS_TO_PACK_AT_EACH_CALL
    fills_register = node.output.type.dtype.itemsize >= 4
    return columns >= _FEWEST_COLUMNS and rows >= fewest_rows and depth > 1 and fills_register


def pack(
    graph: Graph,
    frozen: Collection[Var],
    choose_panel: Callable[[Node, bool], Panel | None],
    bindings: int,
) -> tuple[Graph, dict[Var, Panel]]:
    """Packs the right operand of each contraction that is worth tiling.

    Returns the graph, and each such contraction's panel by its result. `choose_panel` is given the
    node, and whether its right operand is invariant. A kernel has at most `bindings` buffers.
    """
    invariant, layouts = invariant_values(graph, frozen), Layouts(graph)
    chosen = {
        node: panel
        for node in graph.nodes
        if is_worth_tiling(node, invariant)
        and (panel := choose_panel(node, node.inputs[1] in invariant))
    }
    # A table that is a product's weights too is read from the panels, so that it is held once.
    transposed = {n.output: n.inputs[0] for n in graph.nodes if n.primitive is views.transpose}
    tables = {
        transposed[node.inputs[1]]: node
        for node in chosen
        if "codes" in node.params and node.inputs[1] in invariant and node.inputs[1] in transposed
    }
    panels: dict[Var, Panel] = {}

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        if node.primitive is indexing.take and (owner := tables.get(node.inputs[0])):
            (words,) = _in_panels(new, owner, [new.transpose(inputs[0], _SWAPPED)], chosen[owner])
            return new.copy(node, [new.transpose(words, _SWAPPED), inputs[1]])
        if node not in chosen:
            return (
                _with_stored_padding(new, node, inputs)
                if node.outputs[0] not in invariant
                else None
            )
        (lhs, rhs, *others), panel = inputs, chosen[node]
        short_runs = _has_short_runs(new, lhs)
        if "codes" not in node.params and (short_runs or not layouts.is_row_major(node.inputs[0])):
            lhs = new.emit(views.store, lhs, reason=_LAID_OUT)
        if others:
            lhs, *others = _for_groups(new, node, [lhs, *others], panel, bindings)
        (result,) = new.copy(node, [lhs, *_in_panels(new, node, [rhs], panel), *others])
        panels[result] = panel
        return [result]

    return rewrite(graph, rule), panels


def _with_stored_padding(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
    """A filter of few channels has its vectors along the signal, where padding would break them."""
    if node.primitive is not contractions.conv or not _has_short_runs(new, inputs[0]):
        return None
    return new.copy(node, [new.emit(views.store, inputs[0], reason=_LAID_OUT), inputs[1]])


def _has_short_runs(new: Rewriter, lhs: Var) -> bool:
    """A convolution's window is contiguous along (width, channel) only once it is padded."""
    return bool(new.producer(lhs, views.pad)) and most(lhs.type.shape[-1]) < _FEW_CHANNELS


def _for_groups(
    new: Rewriter, node: Node, operands: list[Var], panel: Panel, bindings: int
) -> list[Var]:
    """All but the right operand of `word_groups`. With few bindings, each side's share a buffer."""
    lhs, left, right, sums, zero = operands
    if literal_value(new.producers.get(zero)) is None:
        zero = new.spread(zero, right.type.shape)
    arrays = [right, zero] if zero.type.shape else [right]
    if bindings >= _BINDINGS_FOR_GROUPS:
        packed = [
            found for x in arrays for found in _in_panels(new, node, [x], panel, is_by_group=True)
        ]
    else:
        lhs, left, sums = _stored(new, [lhs, left, sums], "shares a binding")
        packed = _in_panels(new, node, arrays, panel, is_by_group=True)
    return [lhs, left, packed[0], sums, packed[1] if packed[1:] else zero]


def _stored(new: Rewriter, arrays: Sequence[Var], reason: str) -> list[Var]:
    """The arrays, read back from one buffer. Several are held as 32-bit words."""
    if len(arrays) == 1:
        return [new.emit(views.store, arrays[0], reason=reason)]
    arrays = [new.convert(x, FLOAT32 if is_float(x.type.dtype) else INT32) for x in arrays]

    def cast(x: Var, dtype: DType) -> Var:
        return x if x.type.dtype == dtype else new.emit(views.bitcast, x, dtype=dtype)

    flat = [new.reshape(cast(x, INT32), (x.type.size,)) for x in arrays]
    whole = new.emit(views.store, new.emit(views.concatenate, *flat, axis=0), reason=reason)
    starts = itertools.accumulate((x.type.size for x in arrays), initial=0)
    return [
        cast(new.reshape(new.slice(whole, 0, Run(start, x.type.size)), x.type.shape), x.type.dtype)
        for x, start in zip(arrays, starts, strict=False)
    ]


def _in_panels(
    new: Rewriter, node: Node, arrays: Sequence[Var], panel: Panel, is_by_group: bool = False
) -> list[Var]:
    """Right operands of one shape, or their groups' scales, read back from their panels."""
    batch, _, columns, depth = contractions.extents(node)
    # A convolution's batch is its groups, which lie between the depth and the columns.
    order = (1, 0, 2) if "groups" in node.params and batch != 1 else (0, 1, 2)
    sizes = (batch, arrays[0].type.shape[1] if is_by_group else depth, columns)
    shape, into = panel.arrangement(*sizes)
    padded = (*sizes[:2], round_up(columns, panel.width))

    def packed(rhs: Var) -> Var:
        matrices = new.transpose(new.reshape(rhs, tuple(sizes[axis] for axis in order)), order)
        return new.transpose(new.reshape(new.pad_end(matrices, 2, padded[2], 0), shape), into)

    def unpacked(panels: Var) -> Var:
        matrices = new.transpose(panels, [into.index(axis) for axis in range(len(into))])
        matrices = new.slice(new.reshape(matrices, padded), 2, Run.whole(columns))
        return new.reshape(new.transpose(matrices, order), arrays[0].type.shape)

    return list(map(unpacked, _stored(new, list(map(packed, arrays)), _PACKED)))
