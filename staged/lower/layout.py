"""Chooses how each tensor would lie in memory if it were stored.

A layout is row-major with at most one axis moved to the end. A contraction writes its columns
last, and what follows keeps that axis last through any view. So NCHW code runs channels-last
with no transposition between its layers.
"""

from __future__ import annotations

from dataclasses import dataclass

from staged.ir.dtypes import Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.index import Coords, Index, ravel
from staged.ir.primitive import Kind
from staged.ir.sizes import moves
from staged.lower.probe import AxisPool, NodeElement
from staged.ops import views


@dataclass(frozen=True)
class _Preference:
    """The axis that a value would have last in memory, and whether a contraction chose it."""

    axis: int
    from_contraction: bool = False


class Layouts:
    """The order in memory of each value's axes, inferred forwards through a graph."""

    def __init__(self, graph: Graph) -> None:
        self._preferences: dict[Var, _Preference | None] = {}
        self._row_major = set(graph.outputs)
        for var in graph.inputs:
            self._preferences[var] = _last_axis(var.type.shape)
        for node in graph.nodes:
            self._preferences.update(
                (var, self._infer(node, var.type.shape)) for var in node.outputs
            )

    def _infer(self, node: Node, shape: Shape) -> _Preference | None:
        kind = node.primitive.kind
        if (
            kind in (Kind.CONTRACTION, Kind.UPDATE, Kind.LINE, Kind.MIXING)
            or node.primitive is views.store
            or node.primitive.pinned
        ):
            return _last_axis(shape, kind is Kind.CONTRACTION)
        if node.primitive is views.broadcast or 0 in shape or node.primitive.index is None:
            return None
        wishes = [(wish, var) for var in node.inputs if (wish := self._preferences[var])]
        if not wishes:
            return None
        wish, operand = max(wishes, key=lambda pair: pair[0].from_contraction)
        if kind is Kind.ELEMENTWISE:
            return wish
        pool = AxisPool()
        axes = [pool.new("i", size) for size in shape]
        element = NodeElement(node, tuple(axis.index for axis in axes), pool)
        for var, coords in element.reads():
            if var is operand:
                along = coords[wish.axis]
                moving = [at for at, axis in enumerate(axes) if axis in along.axes]
                return _Preference(moving[-1], wish.from_contraction) if moving else None
        return None

    def order(self, var: Var) -> tuple[int, ...]:
        """The axes of `var` from the slowest in memory to the fastest."""
        axes = range(len(var.type.shape))
        wish = self._preferences[var]
        if wish is None or var in self._row_major or wish.axis == _last_moving(var.type.shape):
            return tuple(axes)
        return (*(axis for axis in axes if axis != wish.axis), wish.axis)

    def is_row_major(self, var: Var) -> bool:
        return self.order(var) == tuple(range(len(var.type.shape)))

    def offset(self, var: Var, coords: Coords) -> Index:
        order = self.order(var)
        return ravel([coords[axis] for axis in order], [var.type.shape[axis] for axis in order])


def _last_moving(shape: Shape) -> int | None:
    return max((axis for axis, size in enumerate(shape) if moves(size)), default=None)


def _last_axis(shape: Shape, from_contraction: bool = False) -> _Preference | None:
    axis = _last_moving(shape)
    return None if axis is None else _Preference(axis, from_contraction)
