"""Lays out the operands of contractions for the register tile.

The right operand becomes [batch, panel, depth, column in panel], so that a tile reads it in
order. Packing is written in ordinary views and a `store`, followed by the views that undo it.
The graph's meaning is unchanged, and frozen weights are packed by the prepare graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from staged.ir.graph import Graph, Node, Var
from staged.ir.index import ceil_div
from staged.ir.primitive import Kind
from staged.lower.kernel import Panel
from staged.lower.layout import Layouts
from staged.ops import contractions, views
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import static_values

# Below these, a tile would be mostly padding, or packing would cost more than it saves.
_FEWEST_COLUMNS = 4
_FEWEST_ROWS_TO_PACK_AT_EACH_CALL = 4
_FEW_CHANNELS = 8


def pack(
    graph: Graph, frozen: Collection[Var], choose_panel: Callable[[Node, bool], Panel]
) -> tuple[Graph, dict[Var, Panel]]:
    """Also returns the panel of each contraction that is to be tiled, by its result.

    `choose_panel` is told whether the right operand is frozen.
    """
    static, layouts = static_values(graph, frozen), Layouts(graph)
    panels: dict[Var, Panel] = {}

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
        if node.primitive.kind is not Kind.CONTRACTION or node.output in static:
            return None
        batch, rows, columns, depth = contractions.extents(node)
        if not batch * rows * columns * depth:
            return None
        lhs, rhs = inputs
        fewest_rows = 1 if node.inputs[1] in static else _FEWEST_ROWS_TO_PACK_AT_EACH_CALL
        fills_register = node.output.type.dtype.itemsize >= 4
        if columns < _FEWEST_COLUMNS or rows < fewest_rows or depth == 1 or not fills_register:
            return None
        # A convolution's window is contiguous along (width, channel) only once it is padded.
        short_runs = new.producer(lhs, views.pad) and lhs.type.shape[-1] < _FEW_CHANNELS
        if short_runs or not layouts.is_row_major(node.inputs[0]):
            lhs = new.emit(views.store, lhs, reason="laid out for a contraction")
        panel = choose_panel(node, node.inputs[1] in static)
        (result,) = new.copy(node, [lhs, _in_panels(new, node, rhs, panel)])
        panels[result] = panel
        return [result]

    return rewrite(graph, rule), panels


def _in_panels(new: Rewriter, node: Node, rhs: Var, panel: Panel) -> Var:
    batch, _, columns, depth = contractions.extents(node)
    width, count = panel.width, ceil_div(columns, panel.width)
    # A convolution's batch is its groups, which lie between the depth and the columns.
    order = (1, 0, 2) if node.primitive is contractions.conv and batch > 1 else (0, 1, 2)
    sizes = (batch, depth, columns)

    matrices = new.transpose(new.reshape(rhs, tuple(sizes[axis] for axis in order)), order)
    padded = new.pad_end(matrices, 2, count * width, 0)
    shape: tuple[int, ...]
    if panel.pairs:
        shape, into = (batch, depth // 2, 2, count, width), [0, 3, 1, 4, 2]
    else:
        shape, into = (batch, depth, count, width), [0, 2, 1, 3]
    panels = new.transpose(new.reshape(padded, shape), into)
    packed = new.emit(views.store, panels, reason="packed for a contraction")

    back = [into.index(axis) for axis in range(len(into))]
    matrices = new.reshape(new.transpose(packed, back), padded.type.shape)
    if columns % width:
        matrices = new.emit(views.strided_slice, matrices, ranges=tuple(map(range, sizes)))
    return new.reshape(new.transpose(matrices, order), rhs.type.shape)
