"""Asks an index rule which elements of its operands it reads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from staged.ir import scalar
from staged.ir.dtypes import Shape
from staged.ir.graph import Node, Var
from staged.ir.index import Axis, Coords
from staged.ir.primitive import Operand
from staged.ir.sizes import moves
from staged.ir.tensor_type import TensorType


class AxisPool:
    """Names the axes of one kernel in order of first use, so that equal kernels are equal."""

    def __init__(self) -> None:
        self._count = 0
        self._reductions: dict[Shape, tuple[Axis, ...]] = {}
        self._lookups: dict[tuple[Node, Coords], Axis] = {}

    def new(self, letter: str, size: int) -> Axis:
        self._count += moves(size)
        return Axis(f"{letter}{self._count - 1}" if moves(size) else "_", size)

    def share_with_reductions(self, axes: tuple[Axis, ...]) -> None:
        """Reductions of this shape run over these very axes, so a row's values are shared."""
        self._reductions.setdefault(tuple(axis.size for axis in axes), axes)

    def for_reduction(self, shape: Shape) -> list[Axis]:
        moving = tuple(size for size in shape if moves(size))
        if moving not in self._reductions:
            self._reductions[moving] = tuple(self.new("r", size) for size in moving)
        axes = iter(self._reductions[moving])
        return [next(axes) if moves(size) else self.new("r", 1) for size in shape]

    def for_lookup(self, node: Node, coords: Coords, size: int) -> Axis:
        if (node, coords) not in self._lookups:
            self._lookups[node, coords] = self.new("t", size)
        return self._lookups[node, coords]


@dataclass(frozen=True)
class NodeElement:
    """One element of a node's result, within the kernel that `pool` belongs to."""

    node: Node
    coords: Coords
    pool: AxisPool

    @property
    def type(self) -> TensorType:
        return self.node.output.type

    def reduction_axes(self, shape: Shape) -> list[Axis]:
        return self.pool.for_reduction(shape)

    def lookup_axis(self, size: int) -> Axis:
        return self.pool.for_lookup(self.node, self.coords, size)

    def expression(self, operands: list[Operand]) -> scalar.Expr:
        assert self.node.primitive.index is not None
        return self.node.primitive.index(self, *operands, **self.node.params)

    def reads(self) -> list[tuple[Var, Coords]]:
        found: list[tuple[Var, Coords]] = []

        def record(var: Var, coords: Coords) -> scalar.Expr:
            found.append((var, coords))
            return scalar.make("operand", var.type.dtype)

        self.expression([Operand(var.type, partial(record, var)) for var in self.node.inputs])
        return found
