"""Functions that rearrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ShapeError
from staged.ir.dtypes import canonical
from staged.ir.tracing import Array, bind, type_of, with_weak_type
from staged.numpy._promotion import (
    as_axes,
    as_axis,
    as_integer,
    as_integers,
    as_shape,
    broadcast,
    is_several,
    is_weak,
    operand,
    promote,
)
from staged.ops import views


def reshape(a: Array, shape: Any, *, copy: bool | None = None) -> Array:
    """The same elements in a new shape. One size may be -1."""
    a, sizes = operand(a), as_integers(shape, "a size")
    if sizes.count(-1) == 1:
        known = -math.prod(sizes)
        if known <= 0 or a.size % known:
            raise ShapeError(f"cannot reshape {type_of(a)} to {sizes}")
        sizes = tuple(a.size // known if size == -1 else size for size in sizes)
    if sizes == a.shape:
        return a
    return with_weak_type(bind(views.reshape, a, shape=as_shape(sizes)), is_weak(a))


def ravel(a: Array) -> Array:
    return reshape(a, -1)


def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    a = operand(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else as_axes(axes, a.ndim)
    if order == tuple(range(a.ndim)):
        return a
    return with_weak_type(bind(views.transpose, a, axes=order), is_weak(a))


def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    a = operand(a)
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    swapped = {first: second, second: first}
    return transpose(a, [swapped.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    a = operand(a)
    moved, places = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis cannot move the axes {source} to {destination}")
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


def expand_dims(a: Array, axis: Any = 0) -> Array:
    a = operand(a)
    rank = a.ndim + len(as_integers(axis, "an axis"))
    added, sizes = as_axes(axis, rank), iter(a.shape)
    return reshape(a, [1 if position in added else next(sizes) for position in range(rank)])


def squeeze(a: Array, axis: Any = None) -> Array:
    a = operand(a)
    dropped = [at for at in as_axes(axis, a.ndim) if axis is not None or a.shape[at] == 1]
    if any(a.shape[at] != 1 for at in dropped):
        raise ShapeError(f"cannot squeeze axis {axis} of {type_of(a)}: its size is not 1")
    return reshape(a, [size for at, size in enumerate(a.shape) if at not in dropped])


def broadcast_to(array: Array, shape: Any) -> Array:
    return broadcast(operand(array), as_shape(shape))


def concatenate(arrays: Sequence[Array], axis: int | None = 0, dtype: Any = None) -> Array:
    parts = promote(*arrays) if dtype is None else [operand(x, canonical(dtype)) for x in arrays]
    if not parts:
        raise ShapeError("concatenate needs at least one array")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return bind(views.concatenate, *parts, axis=as_axis(axis, parts[0].ndim))


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return concatenate([expand_dims(part, axis) for part in promote(*arrays)], axis)


def slice_axes(a: Array, taken: dict[int, range]) -> Array:
    ranges = tuple(taken.get(axis, range(size)) for axis, size in enumerate(a.shape))
    if ranges == tuple(map(range, a.shape)):
        return a
    return with_weak_type(bind(views.strided_slice, a, ranges=ranges), is_weak(a))


def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Splits into that many equal parts, or at those positions."""
    ary = operand(ary)
    axis = as_axis(axis, ary.ndim)
    size = ary.shape[axis]
    if is_several(indices_or_sections):
        edges = [0, *as_integers(indices_or_sections, "a position"), size]
    else:
        count = as_integer(indices_or_sections, "the number of parts")
        if count < 1 or size % count:
            raise ShapeError(f"cannot split axis {axis} of {type_of(ary)} into {count} equal parts")
        edges = [part * size // count for part in range(count + 1)]
    return [slice_axes(ary, {axis: range(size)[a:b]}) for a, b in itertools.pairwise(edges)]


def flip(m: Array, axis: Any = None) -> Array:
    m = operand(m)
    return slice_axes(m, {at: range(m.shape[at])[::-1] for at in as_axes(axis, m.ndim)})


def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    """Shifts elements along axes, wrapping around. The shift must be known while tracing."""
    a = operand(a)
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    shifts, axes = as_integers(shift, "a shift"), as_integers(axis, "an axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll cannot pair the shifts {shifts} with the axes {axes}")
    for steps, along in np.broadcast(shifts, axes):
        size = a.shape[as_axis(along, a.ndim)]
        if size and steps % size:
            a = concatenate(split(a, [-steps % size], along)[::-1], along)
    return a


def matrix_transpose(x: Array, /) -> Array:
    return swapaxes(x, -1, -2)


def pair_per_axis(array: Array, values: Any, name: str) -> Any:
    try:
        return np.broadcast_to(values, (array.ndim, 2))
    except ValueError:
        raise ShapeError(
            f"cannot pad {type_of(array)} with {name}={values}",
            "Give one value, one (before, after) pair, or a pair for each axis.",
        ) from None


def pad_widths(array: Array, pad_width: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(map(as_shape, pair_per_axis(array, pad_width, "pad_width")))


def pad(array: Array, pad_width: Any, *, constant_values: Array = 0) -> Array:
    """Surrounds the array with one value. The public `pad` has the other modes."""
    widths = pad_widths(array, pad_width) if array.ndim else ()
    if not any(map(any, widths)):
        return array
    return bind(views.pad, array, operand(constant_values, array.dtype), widths=widths)
