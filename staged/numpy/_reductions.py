"""Reductions. Those of float16 and bfloat16 arrays accumulate in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.primitive import Primitive
from staged.ir.tracing import Array, bind
from staged.numpy import _elementwise as elementwise
from staged.numpy._creation import arange
from staged.numpy._promotion import as_axes, as_axis, inexact, operand
from staged.numpy._shapes import expand_dims, ravel, reshape
from staged.ops import reductions
from staged.ops.calls import composite


def _reduce(primitive: Primitive, a: Array, axis: Any, keepdims: bool) -> Array:
    axes = tuple(sorted(as_axes(axis, a.ndim)))
    result = bind(primitive, a, axes=axes) if axes else a
    return expand_dims(result, axes) if keepdims else result


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[at] for at in as_axes(axis, a.ndim))


def _accumulate(primitive: Primitive, a: Array, axis: Any, dtype: Any, keepdims: bool) -> Array:
    a = operand(a, None if dtype is None else dtypes.canonical(dtype))
    result = a.dtype
    if dtype is None and not dtypes.is_float(result) and result.itemsize < 4:
        result = dtypes.UINT32 if result.kind == "u" else dtypes.INT32
    wide = operand(a, dtypes.accumulator(result))
    return operand(_reduce(primitive, wide, axis, keepdims), result)


def sum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _accumulate(reductions.reduce_sum, a, axis, dtype, keepdims)


def prod(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _accumulate(reductions.reduce_prod, a, axis, dtype, keepdims)


def max(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce(reductions.reduce_max, operand(a), axis, keepdims)


def min(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce(reductions.reduce_min, operand(a), axis, keepdims)


def any(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(a, axis, dtypes.BOOL, keepdims=keepdims)


def all(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return prod(a, axis, dtypes.BOOL, keepdims=keepdims)


def widened(a: Array, dtype: Any = None) -> tuple[Array, DType]:
    """`a` in the dtype that its statistics are computed in, and the dtype that they return in."""
    a = operand(a)
    result = inexact(a.dtype if dtype is None else dtypes.canonical(dtype))
    return operand(a, dtypes.accumulator(result)), result


def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a, result = widened(a, dtype)
    return operand(elementwise.divide(sum(a, axis, keepdims=keepdims), _count(a, axis)), result)


def var(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Array:
    a, result = widened(a, dtype)
    squares = elementwise.square(elementwise.subtract(a, mean(a, axis, keepdims=True)))
    freedom = _count(a, axis) - ddof
    total = sum(squares, axis, keepdims=keepdims)
    return operand(elementwise.divide(total, freedom if freedom > 0 else math.nan), result)


def std(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Array:
    a, result = widened(a, dtype)
    return operand(elementwise.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims)), result)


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
