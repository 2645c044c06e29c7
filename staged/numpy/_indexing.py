"""Reading by index. Negative indices count from the end, and those out of range clamp."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import ArgumentError, DTypeError, ShapeError, TracerError
from staged.ir import dtypes
from staged.ir.tracing import Array, Tracer, bind, type_of
from staged.numpy._elementwise import add, clip, less, multiply, where
from staged.numpy._promotion import as_axis, as_integer, common_shape, operand
from staged.numpy._shapes import moveaxis, ravel, reshape, slice_axes
from staged.ops import views


def _from_start(indices: Array, size: int) -> Array:
    indices = operand(indices)
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(f"cannot index with {type_of(indices)}", "Indices must be integers.")
    if indices.dtype.itemsize < 4:
        indices = operand(indices, dtypes.INT32)
    if indices.dtype.kind == "u":
        return indices
    return where(less(indices, 0), add(indices, size), indices)


def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    """The elements of `a` at `indices` along one axis."""
    a = ravel(a) if axis is None else operand(a)
    axis = as_axis(axis or 0, a.ndim)
    return bind(views.take, a, _from_start(indices, a.shape[axis]), axis=axis)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tracer | np.ndarray | list | tuple | range)


def _check_item(item: Any) -> None:
    if isinstance(item, Tracer) and item.dtype == dtypes.BOOL:
        raise TracerError(
            "a boolean mask selects a number of elements that is unknown while tracing",
            "Write snp.where(mask, x, 0), which keeps the shape.",
        )
    known = item is None or item is ... or isinstance(item, slice) or _is_array(item)
    if isinstance(item, bool) or not (known or _is_integer(item)):
        raise ArgumentError(
            f"cannot index with {item!r}", "Use integers, slices, None, ... and integer arrays."
        )


def getitem(x: Array, key: Any) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        _check_item(item)
    # NumPy's rule: index arrays and the integers beside them go first, unless all are adjacent.
    advanced = [at for at, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)

    named = sum(item is not None and item is not ... for item in items)
    dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if named > x.ndim or len(dots) > 1:
        raise ShapeError(f"too many indices for {type_of(x)}")
    items[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - named)

    ranges: dict[int, range] = {}
    shape: list[int] = []
    arrays: dict[int, Array] = {}
    axes = iter(enumerate(x.shape))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(axes)
        if isinstance(item, slice):
            ranges[axis] = _range_of(item, size)
            shape.append(len(ranges[axis]))
        elif _is_array(item):
            arrays[len(shape)] = list(item) if isinstance(item, range) else item
            shape.append(size)
        else:
            position = min(max(int(item) + size if item < 0 else int(item), 0), size - 1)
            ranges[axis] = range(position, position + 1)
    x = reshape(slice_axes(x, ranges), shape)
    return _take_several(x, arrays, min(arrays) if adjacent else 0) if arrays else x


def _range_of(item: slice, size: int) -> range:
    start, stop, step = (
        None if bound is None else as_integer(bound, "a slice's bound")
        for bound in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0")
    return range(size)[start:stop:step]


def _take_several(x: Array, arrays: dict[int, Array], place: int) -> Array:
    """Gathers the indexed axes at `place`, merges them, and takes from the merged axis."""
    indices = [_from_start(array, x.shape[axis]) for axis, array in arrays.items()]
    sizes = [x.shape[axis] for axis in arrays]
    common_shape("indexing", indices)
    stop = place + len(sizes)
    x = moveaxis(x, tuple(arrays), range(place, stop))
    x = reshape(x, (*x.shape[:place], math.prod(sizes), *x.shape[stop:]))
    if len(indices) == 1:
        return bind(views.take, x, indices[0], axis=place)
    dtype = dtypes.INT32 if math.prod(sizes) < 2**31 else dtypes.INT64
    merged = operand(0, dtype)
    for index, size in zip(indices, sizes, strict=True):
        merged = add(multiply(merged, size), operand(clip(index, 0, max(size - 1, 0)), dtype))
    return bind(views.take, x, merged, axis=place)
