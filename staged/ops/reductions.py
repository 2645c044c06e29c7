"""Primitives that combine elements along axes. Narrow floats are widened before they get here."""

from __future__ import annotations

import math

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import NDArray, Shape
from staged.ir.graph import TensorType
from staged.ir.primitive import Element, Kind, Operand, Primitive

#: The elementwise op that each reduction folds with.
COMBINERS: dict[Primitive, str] = {}


def _reduction(name: str, combiner: str, ufunc: np.ufunc) -> Primitive:
    rounds = combiner in ("add", "mul")

    def infer(x: TensorType, axes: Shape) -> TensorType:
        if rounds and x.dtype in dtypes.NARROW_FLOATS:
            raise DTypeError(f"{name} of {x} must accumulate in float32")
        if not rounds and not math.prod(x.shape[axis] for axis in axes):
            raise ShapeError(f"{x} has no {combiner} along {axes}: there are no elements")
        return TensorType(tuple(n for axis, n in enumerate(x.shape) if axis not in axes), x.dtype)

    def evaluate(x: NDArray, axes: Shape) -> NDArray:
        # Any order of summation is allowed, so the oracle takes the most accurate result.
        wide = dtypes.FLOAT64 if rounds and x.dtype == dtypes.FLOAT32 else x.dtype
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

    primitive = Primitive(name, Kind.REDUCTION, infer, evaluate, index)
    COMBINERS[primitive] = combiner
    return primitive


# `axes` is in increasing order.
reduce_sum = _reduction("reduce_sum", "add", np.add)
reduce_prod = _reduction("reduce_prod", "mul", np.multiply)
reduce_max = _reduction("reduce_max", "max", np.maximum)
reduce_min = _reduction("reduce_min", "min", np.minimum)
