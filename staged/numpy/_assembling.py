"""Conveniences for building arrays out of others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.tracing import Array, Tracer, type_of
from staged.numpy import _reductions, _shapes
from staged.numpy._creation import arange, asarray, eye, zeros
from staged.numpy._elementwise import add, divide, equal, floor, multiply, subtract, where
from staged.numpy._indexing import getitem, take
from staged.numpy._promotion import (
    as_axis,
    as_integer,
    as_shape,
    broadcast,
    common_shape,
    is_several,
    operand,
    promote,
)
from staged.numpy._shapes import (
    concatenate,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
    slice_axes,
    split,
)


def _at_least(rank: int, x: Array) -> Array:
    x = operand(x)
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def atleast_1d(x: Array, /) -> Array:
    return _at_least(1, x)


def atleast_2d(x: Array, /) -> Array:
    return _at_least(2, x)


def vstack(tup: Sequence[Array]) -> Array:
    return concatenate([atleast_2d(x) for x in tup], 0)


def hstack(tup: Sequence[Array]) -> Array:
    parts = [atleast_1d(x) for x in tup]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0)


def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = moveaxis(x, axis, 0)
    return tuple(getitem(x, at) for at in range(len(x)))


def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As `split`, but the first parts may be one longer."""
    ary = operand(ary)
    if not is_several(indices_or_sections) and as_integer(indices_or_sections, "sections") > 0:
        size, longer = divmod(ary.shape[as_axis(axis, ary.ndim)], indices_or_sections)
        indices_or_sections = [at * size + min(at, longer) for at in range(1, indices_or_sections)]
    return split(ary, indices_or_sections, axis)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    values = [operand(x) for x in arrays]
    return [broadcast(x, common_shape("broadcast_arrays", values)) for x in values]


def tile(A: Array, reps: Any) -> Array:
    counts = as_shape(reps)
    x = _at_least(len(counts), A)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    copies = broadcast(expand_dims(x, range(0, 2 * x.ndim, 2)), sum(pairs, ()))
    return reshape(copies, list(map(math.prod, pairs)))


def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    """Repeats each element. `repeats` is one count or one for each, known while tracing."""
    a = ravel(a) if axis is None else operand(a)
    at, counts = as_axis(axis or 0, a.ndim), as_shape(repeats)
    before, size, after = a.shape[:at], a.shape[at], a.shape[at + 1 :]
    if len(counts) == 1:
        copies = broadcast(expand_dims(a, at + 1), (*before, size, *counts, *after))
        return reshape(copies, (*before, size * counts[0], *after))
    if len(counts) != size:
        raise ShapeError(f"repeat has {len(counts)} counts for axis {at} of {type_of(a)}")
    return take(a, np.repeat(np.arange(size, dtype=np.int32), counts), at)


def meshgrid(*xi: Array, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"unknown indexing {indexing!r}", "The choices are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        expand_dims(ravel(x), [a for a in range(len(xi)) if a != axis])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return lines if sparse else broadcast_arrays(*lines)


def linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    (count,), result = as_shape(num), None if dtype is None else dtypes.canonical(dtype)
    ends = [operand(x, result) if result == dtypes.FLOAT64 else x for x in (start, stop)]
    start, stop = broadcast_arrays(*promote(*ends, to_float=True))
    result, wide = start.dtype if result is None else result, dtypes.accumulator(start.dtype)
    steps, last = expand_dims(arange(count), range(1, start.ndim + 1)), max(count - endpoint, 1)
    start, stop = operand(start, wide), operand(stop, wide)
    values = add(start, multiply(operand(steps, wide), divide(subtract(stop, start), last)))
    values = where(equal(steps, last), stop, values)
    return operand(moveaxis(values if dtypes.is_float(result) else floor(values), 0, axis), result)


def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    x, offset = moveaxis(a, (axis1, axis2), (-2, -1)), as_integer(offset, "offset")
    *outer, rows, columns = x.shape
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = offset if offset > 0 else -offset * columns
    taken = range(first, first + count * (columns + 1), columns + 1)
    return slice_axes(reshape(x, (*outer, rows * columns)), {len(outer): taken})


def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return _reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def diag(v: Array, k: int = 0) -> Array:
    """A matrix's diagonal, or the matrix that has this vector on it."""
    v = operand(v)
    if v.ndim != 1:
        return diagonal(v, k)
    row = _shapes.pad(v, (max(k, 0), max(-k, 0)))
    return where(eye(row.size, k=k, dtype=dtypes.BOOL), row, zeros((), v.dtype))


def isin(element: Array, test_elements: Array, *, invert: bool = False) -> Array:
    element, tests = promote(element, test_elements)
    return equal(_reductions.any(equal(expand_dims(element, -1), ravel(tests)), -1), not invert)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    return asarray(x if isinstance(x, Tracer) else np.from_dlpack(x))
