"""Recognises an int32 operand that is 8-bit codes less a zero point, behind any views."""

from __future__ import annotations

from typing import NamedTuple

from staged.ir.dtypes import INT32, DType, is_integer
from staged.ir.graph import Node, Var
from staged.ir.index import Coords, axes_of
from staged.ir.literal import literal_value
from staged.lower.fusion.anchors import only_moves
from staged.lower.probe import AxisPool, NodeElement
from staged.ops import elementwise, views
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter


class Coded(NamedTuple):
    """An operand that is `codes - zero`. `zero` is an int32 that broadcasts, or a number."""

    codes: Var
    zero: Var | int

    def as_dtype(self, new: Rewriter, dtype: DType) -> Coded:
        """The same operand in codes of `dtype`, which are 128 more or less if they have to be."""
        own = self.codes.type.dtype
        if dtype == own or dtype.itemsize > own.itemsize:
            return Coded(new.convert(self.codes, dtype), self.zero)
        flipped = new.combine(elementwise.bitwise_xor, self.codes, 128 if own.kind == "u" else -128)
        shift = 128 if dtype.kind == "u" else -128
        if isinstance(self.zero, int):
            return Coded(new.convert(flipped, dtype), self.zero + shift)
        return Coded(new.convert(flipped, dtype), new.combine(elementwise.add, self.zero, shift))


def coded(new: Rewriter, var: Var) -> Coded | None:
    """`var` as codes. An array of zero points has the whole shape, as views of a smaller one."""
    passed: list[Node] = []
    while (view := new.producers.get(var)) and only_moves(view) and not view.primitive.pinned:
        if view.primitive is views.pad and _number(new, view.inputs[1]) != 0:
            return None
        passed.append(view)
        var = view.inputs[0]
    zero: Var | int = 0
    if difference := new.producer(var, elementwise.sub):
        var, zero = difference.inputs
        zero = number if (number := _number(new, zero)) is not None else zero
    widening = new.producer(var, elementwise.convert)
    if not widening or not var.type.shape or var.type.dtype != INT32:
        return None
    (codes,) = widening.inputs
    if not is_integer(codes.type.dtype) or codes.type.dtype.itemsize > 1:
        return None
    is_array = isinstance(zero, Var) and bool(zero.type.shape)
    for view in reversed(passed):
        if view.primitive is views.pad:
            if (fill := _code_of_zero(new, zero, codes.type.dtype)) is None:
                return None
            (codes,) = new.copy(view, [codes, fill])
            continue
        (codes,) = new.copy(view, [codes])
        if is_array and isinstance(zero, Var):
            (zero,) = new.copy(view, [zero])
    return Coded(codes, zero)


def _number(new: Rewriter, var: Var) -> int | None:
    value = literal_value(new.producers.get(var))
    return None if value is None or value.shape else int(value)


def _code_of_zero(new: Rewriter, zero: Var | int, dtype: DType) -> Var | None:
    """What padding must hold: the zero point, if that is one for all and is itself a code."""
    if isinstance(zero, int):
        low = 0 if dtype.kind == "u" else -128
        return new.constant(zero, dtype) if low <= zero < low + 256 else None
    widening = new.producer(zero, elementwise.convert)
    is_code = widening and not zero.type.shape and widening.inputs[0].type.dtype == dtype
    return widening.inputs[0] if widening and is_code else None


def constant_along(new: Rewriter, zero: Var | int, axes: tuple[int, ...]) -> Var | int | None:
    """Zero points with these axes cut to a length of 1, or None if they may vary along them."""
    if isinstance(zero, int) or not zero.type.shape:
        return zero
    pool, var = AxisPool(), zero
    every = [pool.new("i", size) for size in zero.type.shape]
    coords: Coords = tuple(axis.index for axis in every)
    while (view := new.producers.get(var)) and only_moves(view) and view.primitive is not views.pad:
        ((var, coords),) = NodeElement(view, coords, pool).reads()
    if not axes_of(coords).isdisjoint(every[at] for at in axes):
        return None
    for axis in axes:
        zero = new.slice(zero, axis, Run(0, 1))
    return zero
