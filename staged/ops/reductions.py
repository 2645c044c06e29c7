"""Primitives that combine elements along axes. Narrow floats are widened before they get here."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import NDArray, Shape
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.sizes import fits
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, product_of_others

#: The elementwise op that each reduction folds with.
COMBINERS: dict[Primitive, str] = {}


def _reduction(name: str, combiner: str, ufunc: np.ufunc) -> Primitive:
    rounds = combiner in ("add", "mul")

    def infer(x: TensorType, axes: Shape) -> TensorType:
        if rounds and dtypes.is_narrow(x.dtype):
            raise DTypeError(f"{name} of {x} must accumulate in float32")
        if not rounds and dtypes.is_complex(x.dtype):
            raise DTypeError(f"{x} has no {combiner}, as complex numbers have no order")
        if not rounds and not all(fits(1, x.shape[axis]) for axis in axes):
            raise ShapeError(f"{x} has no {combiner} along {axes}: there are no elements")
        return TensorType(tuple(n for axis, n in enumerate(x.shape) if axis not in axes), x.dtype)

    def evaluate(x: NDArray, axes: Shape) -> NDArray:
        # Any order of summation is allowed, so the oracle takes the most accurate result.
        wide = dtypes.in_64_bits(x.dtype) if rounds and dtypes.is_inexact(x.dtype) else x.dtype
        wide = dtypes.accumulator(wide)
        return np.asarray(ufunc.reduce(x, axes, wide.type)).astype(x.dtype, copy=False)

    def index(element: Element, x: Operand, axes: Shape) -> scalar.Expr:
        if not x.type.size:
            return scalar.constant(scalar.identity(combiner, x.type.dtype), x.type.dtype)
        reduced = element.reduction_axes(tuple(x.type.shape[axis] for axis in axes))
        coords = list(element.coords)
        for position, axis in zip(axes, reduced, strict=True):
            coords.insert(position, axis.index)
        return scalar.reduce(combiner, reduced, x.at(tuple(coords)))

    def weighted(xp: Any, t: Array, out: Array, x: Array, axes: Shape) -> Array:
        """`t` times each element's partial derivative."""
        if combiner == "add":
            return t
        if combiner == "mul":
            zero = x == 0
            zeros, rest = zero.sum(axes, keepdims=True), xp.where(zero, 1, x)
            return t * product_of_others(xp, x, rest.prod(axes, keepdims=True), zeros)
        chosen = x == xp.expand_dims(out, axes)
        return xp.where(chosen, t / chosen.sum(axes, keepdims=True), 0)

    def derivative(xp: Any, at: int, t: Array, out: Array, x: Array, axes: Shape) -> Array:
        return weighted(xp, t, out, x, axes).sum(axes)

    def pullback(xp: Any, at: int, t: Array, out: Array, x: Array, axes: Shape) -> Array:
        return weighted(xp, xp.expand_dims(t, axes), out, x, axes)

    def batching(xp: Any, batched: Batched, x: Array, axes: Shape) -> Array:
        return bind(primitive, x, axes=tuple(axis + 1 for axis in axes))

    rules: dict[str, Any] = {"derivative": derivative, "pullback": pullback, "batching": batching}
    primitive = Primitive(name, Kind.REDUCTION, infer, evaluate, index, **rules)
    COMBINERS[primitive] = combiner
    return primitive


# `axes` is in increasing order.
reduce_sum = _reduction("reduce_sum", "add", np.add)
reduce_prod = _reduction("reduce_prod", "mul", np.multiply)
reduce_max = _reduction("reduce_max", "max", np.maximum)
reduce_min = _reduction("reduce_min", "min", np.minimum)
