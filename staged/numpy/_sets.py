"""Functions whose result would have a length that depends on the data. `size` fixes that length.

It may be left out for an array that is not traced. A longer result is cut, and a shorter one is
filled up.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.tracing import Array, bind, type_of
from staged.numpy import _reductions
from staged.numpy._creation import arange, full, zeros
from staged.numpy._cumulative import cumsum, diff
from staged.numpy._elementwise import isnan, less, maximum, not_equal, where
from staged.numpy._indexing import take
from staged.numpy._shapes import expand_dims, moveaxis, pad, ravel, reshape, stack
from staged.numpy._sorting import argsort
from staged.numpy._updating import at
from staged.ops import indexing
from staged.ops.operands import as_shape, known, operand


def _placed(values: Array, places: Array, size: int, fill: Array) -> Array:
    """Each of `values` at its own place. Those out of range are dropped."""
    start, params = full(size, fill, values.dtype), {"combiner": None, "unique": True}
    return (
        bind(indexing.scatter, start, places, values, axis=0, batch=0, **params) if size else start
    )


def flatnonzero(a: Array, *, size: int | None = None, fill_value: Array = None) -> Array:
    """The row-major positions of the first `size` nonzero elements, and then `fill_value` or 0."""
    (count,) = as_shape(np.count_nonzero(known("nonzero", "size", a)) if size is None else size)
    mask = ravel(operand(a, dtypes.BOOL))
    places = where(mask, cumsum(mask) - 1, -1)
    return _placed(arange(mask.size), places, count, 0 if fill_value is None else fill_value)


def nonzero(a: Array, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """For each axis, the positions along it of the first `size` nonzero elements.

    After those comes 0, or `fill_value`, which may be a tuple with a value for each axis.
    """
    shape = operand(a).shape
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * len(shape)
    if not shape or len(fills) != len(shape):
        raise ShapeError(
            f"nonzero needs some axes, and one fill_value or one for each of {type_of(operand(a))}"
        )
    flat = flatnonzero(a, size=size, fill_value=-1)
    found = [
        flat // maximum(math.prod(shape[at + 1 :]), 1) % maximum(n, 1) for at, n in enumerate(shape)
    ]
    return tuple(
        where(flat < 0, operand(0 if fill is None else fill, x.dtype), x)
        for x, fill in zip(found, fills, strict=True)
    )


def argwhere(a: Array, *, size: int | None = None, fill_value: Array = None) -> Array:
    """The positions that `nonzero` gives, as a row for each element."""
    return stack(nonzero(a, size=size, fill_value=fill_value), 1)


def unique(
    ar: Array, return_index: bool = False, return_inverse: bool = False,
    return_counts: bool = False, axis: int | None = None, *, equal_nan: bool = True,
    size: int | None = None, fill_value: Array = None, sorted: bool = True,
) -> Any:  # fmt: skip
    """The least `size` distinct elements in order, or slices of a fixed size along `axis`.

    After those comes `fill_value`, or the least again. The options add, in this order: where each
    first appears, which of them each element is, and how often each appears. `sorted` is ignored.
    """
    if size is None:
        size = np.unique(known("unique", "size", ar), axis=axis, equal_nan=equal_nan).shape[
            axis or 0
        ]
    (size,), ar = as_shape(size), operand(ar)
    slices = ravel(ar) if axis is None else moveaxis(ar, axis, 0)
    count = slices.shape[0]
    if not count and size and fill_value is None:
        raise ShapeError(f"unique of the empty {type_of(ar)} needs a fill_value")
    rows = reshape(slices, (count, math.prod(slices.shape[1:])))
    order = arange(count)
    for turn, column in enumerate(reversed(range(rows.shape[1]))):
        keys = rows[:, column]
        order = take(order, argsort(take(keys, order))) if turn else argsort(keys)
    rows = take(rows, order, 0)
    differs = not_equal(rows[1:], rows[:-1]) & ~(
        isnan(rows[1:]) & isnan(rows[:-1]) & bool(equal_nan)
    )
    is_first = pad(_reductions.any(differs, 1), (1, 0), constant_values=True)[:count]
    numbers = cumsum(is_first) - 1
    starts = _placed(arange(count), where(is_first, numbers, -1), size + 1, count)
    is_found = less(starts[:-1], count)
    firsts = take(order, where(is_found, starts[:-1], 0)) if count else zeros(size, order.dtype)
    values = take(slices, firsts, 0) if count else zeros((size, *slices.shape[1:]), ar.dtype)
    if fill_value is not None:
        values = where(
            expand_dims(is_found, range(1, values.ndim)), values, operand(fill_value, ar.dtype)
        )
    inverse = _placed(numbers, order, count, 0)
    extras = firsts, reshape(inverse, ar.shape) if axis is None else inverse, diff(starts)
    asked = [
        x
        for x, flag in zip(extras, (return_index, return_inverse, return_counts), strict=True)
        if flag
    ]
    values = moveaxis(values, 0, axis or 0)
    return (values, *asked) if asked else values


def bincount(
    x: Array, weights: Array = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """How often each integer below `length` appears in the vector `x`, or the sum of its `weights`.

    As in JAX, negative ones count as 0, and those from `length` on are dropped.
    """
    if length is None:
        length = max(minlength, int(np.max(known("bincount", "length", x), initial=-1)) + 1)
    x = operand(x)
    if x.dtype.kind not in "biu":
        raise DTypeError(f"bincount needs integers, got {type_of(x)}")
    weights = operand(1 if weights is None else weights)
    if x.ndim != 1 or weights.shape not in ((), x.shape):
        raise ShapeError(
            f"bincount needs a vector and its weights, got {type_of(x)} and {type_of(weights)}"
        )
    dtype = dtypes.INT32 if weights.dtype == dtypes.BOOL else weights.dtype
    return operand(at(zeros(length, dtypes.accumulator(dtype)))[maximum(x, 0)].add(weights), dtype)
