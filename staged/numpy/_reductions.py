"""Reductions. Those of float16 and bfloat16 arrays accumulate in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.primitive import Primitive
from staged.ir.sizes import Symbolic, least, same
from staged.ir.tracing import Array, bind
from staged.numpy import _elementwise as elementwise
from staged.numpy._creation import arange
from staged.numpy._shapes import expand_dims, pad, ravel, reshape
from staged.numpy._special import isclose
from staged.ops import reductions
from staged.ops.calls import composite
from staged.ops.complex_parts import squared_modulus
from staged.ops.operands import as_axes, as_axis, broadcast, operand, promote, widened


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
    neutral = primitive is reductions.reduce_prod
    wide = _masked(operand(a, dtypes.accumulator(result)), where, neutral)
    return operand(_reduce(primitive, wide, axis, keepdims), result)


def sum(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """The sum along `axis`, which is one axis, several, or None for all.

    Elements outside the mask `where` are left out, and `keepdims` keeps the axes with size 1.
    Unless `dtype` is given, booleans and integers of under 32 bits give int32, or uint32 if
    unsigned, where NumPy gives 64 bits. float16 and bfloat16 accumulate in float32, and are rounded
    once. There is no `initial`.
    """
    return _accumulate(reductions.reduce_sum, a, axis, dtype, keepdims, where)


def prod(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """The product along `axis`, with the options and the dtypes of `sum`."""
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
    neutral = dtypes.extremes(a.dtype)[not is_max]
    a, axes = _masked(a, where, neutral), as_axes(axis, a.ndim)
    ends = [(0, int(at in axes and least(size) < 1)) for at, size in enumerate(a.shape)]
    result = _reduce(primitive, pad(a, ends, constant_values=neutral), axis, keepdims)
    return (elementwise.maximum if is_max else elementwise.minimum)(result, initial)


def max(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    """The largest element along `axis`, which is one axis, several, or None for all. NaN wins.

    `initial` takes part as one more element. It is needed for an empty axis, and with the mask
    `where`. Equal largest elements share the gradient.
    """
    return _extreme(reductions.reduce_max, a, axis, keepdims, initial, where)


def min(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    """The smallest element along `axis`, with the options of `max`. NaN wins."""
    return _extreme(reductions.reduce_min, a, axis, keepdims, initial, where)


def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many elements along `axis` are not zero, as int32."""
    return sum(operand(a, dtypes.BOOL), axis, keepdims=keepdims)


def allclose(
    a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere, as a scalar array and not a Python bool."""
    return all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Array, a2: Array) -> Array:
    """Whether the shapes and all the elements are equal, as a scalar array. NaN equals nothing."""
    a, b = promote(a1, a2)
    is_alike = a.ndim == b.ndim and False not in map(same, a.shape, b.shape)
    return all(elementwise.equal(a, b)) if is_alike else operand(False)


def any(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether some element along `axis` is nonzero. False if there are none."""
    return sum(a, axis, dtypes.BOOL, keepdims=keepdims)


def all(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether every element along `axis` is nonzero. True if there are none."""
    return prod(a, axis, dtypes.BOOL, keepdims=keepdims)


def mean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """The average along `axis`, of the elements within the mask `where` if there is one.

    The result is always a float, even if `dtype` is not: integers give float32, or float64 if they
    have 64 bits. float16 and bfloat16 are computed in float32, and rounded once.
    """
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
    """The sum of squared deviations from the mean along `axis`, divided by `count - ddof`.

    It is NaN where that divisor is not positive. `correction` is the array API's name for `ddof`.
    The dtypes are those of `mean`.
    """
    a, result = widened(a, dtype)
    squares = squared_modulus(elementwise.subtract(a, mean(a, axis, keepdims=True)))
    result = dtypes.real_part(result)
    freedom = _count(a, axis) - (ddof or correction)
    total = sum(squares, axis, keepdims=keepdims)
    if isinstance(freedom, Symbolic):
        freedom = operand(freedom, total.dtype)
        return operand(total / elementwise.where(freedom > 0, freedom, math.nan), result)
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
    """The standard deviation along `axis`: the square root of `var`, with the same options."""
    a, result = widened(a, dtype)
    variance = var(a, axis, ddof=ddof or correction, keepdims=keepdims)
    return operand(elementwise.sqrt(variance), dtypes.real_part(result))


def _first_position(extreme: Callable[..., Array], a: Array, axis: Any, keepdims: bool) -> Array:
    a = operand(a)
    if axis is None:
        position = _first_position(extreme, ravel(a), 0, False)
        return reshape(position, (1,) * a.ndim) if keepdims else position
    axis = as_axis(axis, a.ndim)
    found = elementwise.equal(a, extreme(a, axis, keepdims=True))
    if dtypes.is_float(a.dtype):
        found = elementwise.bitwise_or(found, elementwise.isnan(a))
    positions = reshape(arange(a.shape[axis]), (a.shape[axis],) + (1,) * (a.ndim - axis - 1))
    return min(elementwise.where(found, positions, a.shape[axis]), axis, keepdims=keepdims)


@composite
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position along `axis` of the first largest element, or of the first NaN.

    With `axis=None` it is a position in the flattened array. It is int32, not NumPy's int64, unless
    the axis is too long for that.
    """
    return _first_position(max, a, axis, keepdims)


@composite
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """As `argmax`, but for the first smallest element. A NaN still wins."""
    return _first_position(min, a, axis, keepdims)
