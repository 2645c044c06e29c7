"""Reductions. Those of float16 and bfloat16 arrays accumulate in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.primitive import Primitive
from staged.ir.tracing import Array, bind
from staged.numpy import _elementwise as elementwise
from staged.numpy._creation import arange
from staged.numpy._promotion import as_axes, as_axis, broadcast, inexact, operand, promote
from staged.numpy._shapes import expand_dims, ravel, reshape
from staged.numpy._special import isclose
from staged.ops import reductions
from staged.ops.calls import composite


def _reduce(primitive: Primitive, a: Array, axis: Any, keepdims: bool) -> Array:
    axes = tuple(sorted(as_axes(axis, a.ndim)))
    result = bind(primitive, a, axes=axes) if axes else a
    return expand_dims(result, axes) if keepdims else result


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[at] for at in as_axes(axis, a.ndim))


def _masked(a: Array, where: Array, neutral: Any) -> Array:
    return a if where is None else elementwise.where(where, a, operand(neutral, a.dtype))


def summed_dtype(dtype: dtypes.DType) -> dtypes.DType:
    """Booleans and small integers are summed in 32 bits, unless a dtype is asked for."""
    if dtypes.is_float(dtype) or dtype.itemsize >= 4:
        return dtype
    return dtypes.UINT32 if dtype.kind == "u" else dtypes.INT32


def _accumulate(
    primitive: Primitive, a: Array, axis: Any, dtype: Any, keepdims: bool, where: Array
) -> Array:
    a = operand(a, None if dtype is None else dtypes.canonical(dtype))
    result = summed_dtype(a.dtype) if dtype is None else a.dtype
    wide = _masked(
        operand(a, dtypes.accumulator(result)), where, primitive is reductions.reduce_prod
    )
    return operand(_reduce(primitive, wide, axis, keepdims), result)


def sum(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    return _accumulate(reductions.reduce_sum, a, axis, dtype, keepdims, where)


def prod(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    return _accumulate(reductions.reduce_prod, a, axis, dtype, keepdims, where)


def _extreme(
    primitive: Primitive, a: Array, axis: Any, keepdims: bool, initial: Any, where: Array
) -> Array:
    a, is_max = operand(a), primitive is reductions.reduce_max
    if initial is None:
        if where is not None:
            raise ArgumentError("max and min need `initial` to use `where`, as a mask may hide all")
        return _reduce(primitive, a, axis, keepdims)
    initial = operand(initial, a.dtype)
    if not _count(a, axis):
        return broadcast(initial, sum(a, axis, keepdims=keepdims).shape)
    result = _reduce(
        primitive, _masked(a, where, dtypes.extremes(a.dtype)[not is_max]), axis, keepdims
    )
    return (elementwise.maximum if is_max else elementwise.minimum)(result, initial)


def max(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    return _extreme(reductions.reduce_max, a, axis, keepdims, initial, where)


def min(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    return _extreme(reductions.reduce_min, a, axis, keepdims, initial, where)


def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(operand(a, dtypes.BOOL), axis, keepdims=keepdims)


def allclose(
    a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    return all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Array, a2: Array) -> Array:
    a, b = promote(a1, a2)
    return all(elementwise.equal(a, b)) if a.shape == b.shape else operand(False)


def any(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(a, axis, dtypes.BOOL, keepdims=keepdims)


def all(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return prod(a, axis, dtypes.BOOL, keepdims=keepdims)


def widened(a: Array, dtype: Any = None) -> tuple[Array, DType]:
    """`a` in the dtype that its statistics are computed in, and the dtype that they return in."""
    a = operand(a)
    result = inexact(a.dtype if dtype is None else dtypes.canonical(dtype))
    return operand(a, dtypes.accumulator(result)), result


def mean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    a, result = widened(a, dtype)
    count = _count(a, axis)
    if where is not None:
        count = count_nonzero(broadcast(operand(where), a.shape), axis, keepdims=keepdims)
    return operand(elementwise.divide(sum(a, axis, keepdims=keepdims, where=where), count), result)


def var(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Array:
    """`ddof` and `correction` are NumPy's and the array API's names for the same thing."""
    a, result = widened(a, dtype)
    squares = elementwise.square(elementwise.subtract(a, mean(a, axis, keepdims=True)))
    freedom = _count(a, axis) - (ddof or correction)
    total = sum(squares, axis, keepdims=keepdims)
    return operand(elementwise.divide(total, freedom if freedom > 0 else math.nan), result)


def std(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Array:
    a, result = widened(a, dtype)
    return operand(
        elementwise.sqrt(var(a, axis, ddof=ddof or correction, keepdims=keepdims)), result
    )


def _first_position(extreme: Callable[..., Array], a: Array, axis: Any, keepdims: bool) -> Array:
    a = operand(a)
    if axis is None:
        position = _first_position(extreme, ravel(a), 0, False)
        return reshape(position, (1,) * a.ndim) if keepdims else position
    axis = as_axis(axis, a.ndim)
    found = elementwise.equal(a, extreme(a, axis, keepdims=True))
    if dtypes.is_float(a.dtype):
        found = elementwise.bitwise_or(found, elementwise.isnan(a))
    positions = reshape(arange(a.shape[axis]), (-1,) + (1,) * (a.ndim - axis - 1))
    return min(elementwise.where(found, positions, a.shape[axis]), axis, keepdims=keepdims)


@composite
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first largest element, or of the first NaN."""
    return _first_position(max, a, axis, keepdims)


@composite
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first smallest element, or of the first NaN."""
    return _first_position(min, a, axis, keepdims)
