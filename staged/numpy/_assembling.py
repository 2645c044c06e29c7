"""Conveniences for building arrays out of others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.sizes import maximum, minimum, most
from staged.ir.tracing import Array, Tracer, type_of
from staged.numpy import _reductions, _shapes
from staged.numpy._creation import arange, asarray, eye, zeros
from staged.numpy._elementwise import add, divide, equal, floor, multiply, subtract, where
from staged.numpy._indexing import getitem, take
from staged.numpy._shapes import (
    concatenate,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
    slice_axes,
    split,
)
from staged.numpy._sorting import searchsorted, sort
from staged.ops.operands import (
    as_axis,
    as_integer,
    as_integers,
    as_shape,
    as_size,
    broadcast,
    common_shape,
    is_several,
    operand,
    promote,
)
from staged.ops.runs import Run, at_least

#: Comparing every pair with this many values costs less than a search.
_FEW = 256


def _at_least(rank: int, x: Array) -> Array:
    x = operand(x)
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def atleast_1d(x: Array, /) -> Array:
    """`x`, with a scalar made a vector of one. Unlike NumPy's, it takes one array."""
    return _at_least(1, x)


def atleast_2d(x: Array, /) -> Array:
    """`x`, with leading axes of size 1 until it has two. Unlike NumPy's, it takes one array."""
    return _at_least(2, x)


def vstack(tup: Sequence[Array]) -> Array:
    """Joins arrays along their first axis. A vector counts as one row."""
    return concatenate([atleast_2d(x) for x in tup], 0)


def hstack(tup: Sequence[Array]) -> Array:
    """Joins arrays along their second axis, or end to end if they are vectors or scalars."""
    parts = [atleast_1d(x) for x in tup]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0)


def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    """`arr` followed by `values` along `axis`. With `axis=None`, both are flattened first."""
    return concatenate([arr, values], axis)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, each without that axis: the inverse of `stack`."""
    x = moveaxis(x, axis, 0)
    return tuple(getitem(x, at) for at in range(len(x)))


def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As `split`, but a count need not divide the axis: the first parts are then one longer."""
    ary = operand(ary)
    if not is_several(indices_or_sections) and as_integer(indices_or_sections, "sections") > 0:
        size, longer = divmod(ary.shape[as_axis(axis, ary.ndim)], indices_or_sections)
        indices_or_sections = [
            at * size + minimum(at, longer) for at in range(1, indices_or_sections)
        ]
    return split(ary, indices_or_sections, axis)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    """A list of the arrays, broadcast to their common shape. Each keeps its dtype."""
    values = [operand(x) for x in arrays]
    return [broadcast(x, common_shape("broadcast_arrays", values)) for x in values]


def tile(A: Array, reps: Any) -> Array:
    """Copies of the whole of `A`, laid side by side `reps[i]` times along each axis.

    `reps` must be known while tracing. If it and the shape of `A` differ in length, the shorter
    gets leading 1s.
    """
    counts = as_shape(reps)
    x = _at_least(len(counts), A)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    copies = broadcast(expand_dims(x, range(0, 2 * x.ndim, 2)), sum(pairs, ()))
    return reshape(copies, list(map(math.prod, pairs)))


def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    """Repeats each element along `axis`. With `axis=None`, `a` is flattened first.

    `repeats` is one count, or one for each position. It must be known while tracing: JAX's
    `total_repeat_length` is not supported.
    """
    a = ravel(a) if axis is None else operand(a)
    at, counts = as_axis(axis or 0, a.ndim), as_shape(repeats)
    before, size, after = a.shape[:at], a.shape[at], a.shape[at + 1 :]
    if len(counts) == 1:
        copies = broadcast(expand_dims(a, at + 1), (*before, size, *counts, *after))
        return reshape(copies, (*before, size * counts[0], *after))
    if len(counts) != size:
        raise ShapeError(f"repeat has {len(counts)} counts for axis {at} of {type_of(a)}")
    return take(
        a, np.repeat(np.arange(len(counts), dtype=np.int32), as_integers(counts, "a count")), at
    )


def meshgrid(*xi: Array, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    """For each vector, an array of its value at every point of the grid that they all span.

    With `indexing="ij"` the grid's axes are in the vectors' order, and "xy" swaps the first two.
    With `sparse`, each result has size 1 along the other vectors' axes.
    """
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
    """`num` evenly spaced values from `start` to `stop`, which is left out unless `endpoint`.

    The ends may be traced, and may be arrays: the values then run along a new `axis`. Python
    numbers give float32, and an integer `dtype` rounds down. There is no `retstep`.
    """
    (count,), result = as_shape(num), None if dtype is None else dtypes.canonical(dtype)
    ends = [operand(x, result) if result == dtypes.FLOAT64 else x for x in (start, stop)]
    start, stop = broadcast_arrays(*promote(*ends, to_float=True))
    result, wide = start.dtype if result is None else result, dtypes.accumulator(start.dtype)
    steps, last = expand_dims(arange(count), range(1, start.ndim + 1)), maximum(count - endpoint, 1)
    start, stop = operand(start, wide), operand(stop, wide)
    values = add(start, multiply(operand(steps, wide), divide(subtract(stop, start), last)))
    values = where(equal(steps, last), stop, values)
    return operand(
        moveaxis(values if dtypes.is_inexact(result) else floor(values), 0, axis), result
    )


def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements at `i` along `axis1` and `i + offset` along `axis2`.

    Those two axes are dropped, and the diagonal becomes the last axis.
    """
    x, offset = moveaxis(a, (axis1, axis2), (-2, -1)), as_size(offset, "offset")
    *outer, rows, columns = x.shape
    above, below = at_least(offset, 0), -minimum(offset, 0)
    count = at_least(minimum(rows - below, columns - above), 0)
    taken = Run(above + below * columns, count, columns + 1) if count else Run(0, 0)
    return slice_axes(reshape(x, (*outer, rows * columns)), {len(outer): taken})


def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """The sum of `diagonal(a, offset, axis1, axis2)` along its last axis, with `sum`'s dtypes."""
    return _reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def diag(v: Array, k: int = 0) -> Array:
    """The `k`-th diagonal of a matrix, or the square matrix that has a vector there and zeros else.

    A positive `k` is above the main diagonal.
    """
    v = operand(v)
    if v.ndim != 1:
        return diagonal(v, k)
    row = _shapes.pad(v, (at_least(k, 0), at_least(-k, 0)))
    return where(eye(row.size, k=k, dtype=dtypes.BOOL), row, zeros((), v.dtype))


def isin(element: Array, test_elements: Array, *, invert: bool = False) -> Array:
    """Whether each of `element` is among `test_elements`, or with `invert` whether it is not.

    The result has the shape of `element`. Unless one of the two is short, `test_elements` is sorted
    and searched.
    """
    element, tests = promote(element, test_elements)
    tests = ravel(tests)
    if min(most(element.size), most(tests.size)) <= _FEW:
        return equal(_reductions.any(equal(expand_dims(element, -1), tests), -1), not invert)
    ordered = sort(tests)
    return equal(equal(take(ordered, searchsorted(ordered, element)), element), not invert)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Another library's array in host memory, through DLPack. `device` and `copy` are ignored."""
    return asarray(x if isinstance(x, Tracer) else np.from_dlpack(x))
