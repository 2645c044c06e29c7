"""Functions that rearrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ShapeError
from staged.ir import tensor_type
from staged.ir.dtypes import Shape, canonical
from staged.ir.sizes import maximum, same
from staged.ir.tracing import Array, bind, type_of, with_weak_type
from staged.ops import views
from staged.ops.operands import (
    as_axes,
    as_axis,
    as_integer,
    as_integers,
    as_shape,
    as_sizes,
    broadcast,
    is_several,
    is_weak,
    operand,
    promote,
)
from staged.ops.runs import Run


def reshape(a: Array, shape: Any, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in a new shape. One size may be -1.

    `copy` is ignored, and there is no `order`.
    """
    a, sizes = operand(a), as_sizes(shape, "a size")
    if sizes.count(-1) == 1:
        known = -math.prod(sizes)
        if known <= 0 or a.size % known:
            raise ShapeError(f"cannot reshape {type_of(a)} to {sizes}")
        sizes = tuple(a.size // known if size == -1 else size for size in sizes)
    if sizes == a.shape:
        return a
    return with_weak_type(bind(views.reshape, a, shape=as_shape(sizes)), is_weak(a))


def ravel(a: Array) -> Array:
    """The elements of `a` as one vector, in row-major order."""
    return reshape(a, -1)


def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    """Reorders the axes: the result's axis `i` is `axes[i]` of `a`. None reverses them."""
    a = operand(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else as_axes(axes, a.ndim)
    if order == tuple(range(a.ndim)):
        return a
    return with_weak_type(bind(views.transpose, a, axes=order), is_weak(a))


def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    """`a` with two of its axes exchanged."""
    a = operand(a)
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    swapped = {first: second, second: first}
    return transpose(a, [swapped.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    """Moves one axis or several from `source` to `destination`. The others keep their order."""
    a = operand(a)
    moved, places = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis cannot move the axes {source} to {destination}")
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


def expand_dims(a: Array, axis: Any = 0) -> Array:
    """`a` with new axes of size 1. `axis` is their position, or positions, in the result."""
    a = operand(a)
    rank = a.ndim + len(as_integers(axis, "an axis"))
    added, sizes = as_axes(axis, rank), iter(a.shape)
    return reshape(a, [1 if position in added else next(sizes) for position in range(rank)])


def squeeze(a: Array, axis: Any = None) -> Array:
    """`a` without the given axes, which must have size 1. By default all of size 1 are dropped."""
    a = operand(a)
    dropped = [at for at in as_axes(axis, a.ndim) if axis is not None or same(a.shape[at], 1)]
    if any(a.shape[at] != 1 for at in dropped):
        raise ShapeError(f"cannot squeeze axis {axis} of {type_of(a)}: its size is not 1")
    return reshape(a, [size for at, size in enumerate(a.shape) if at not in dropped])


def broadcast_shapes(*args: Any) -> Shape:
    """The shape to which arrays of these shapes broadcast."""
    shapes = [as_shape(shape) for shape in args]
    if (shape := tensor_type.broadcast_shapes(*shapes)) is None:
        raise ShapeError(
            f"cannot broadcast the shapes {' and '.join(map(str, shapes))}",
            "From the last axis back, sizes must match or be 1.",
        )
    return shape


def broadcast_to(array: Array, shape: Any) -> Array:
    """`array` repeated along new leading axes and along those of size 1, to fill `shape`."""
    return broadcast(operand(array), as_shape(shape))


def concatenate(arrays: Sequence[Array], axis: int | None = 0, dtype: Any = None) -> Array:
    """Joins arrays along an axis that they have. With `axis=None`, they are flattened first.

    Their other sizes must be equal. They are converted to `dtype`, or else promoted to a common
    one.
    """
    parts = promote(*arrays) if dtype is None else [operand(x, canonical(dtype)) for x in arrays]
    if not parts:
        raise ShapeError("concatenate needs at least one array")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return bind(views.concatenate, *parts, axis=as_axis(axis, parts[0].ndim))


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Joins arrays of one shape along a new `axis`, in their common dtype."""
    return concatenate([expand_dims(part, axis) for part in promote(*arrays)], axis)


def slice_axes(a: Array, taken: dict[int, Run]) -> Array:
    runs = tuple(taken.get(axis, Run.whole(size)) for axis, size in enumerate(a.shape))
    if runs == tuple(map(Run.whole, a.shape)):
        return a
    return with_weak_type(bind(views.strided_slice, a, runs=runs), is_weak(a))


def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """A list of parts along `axis`: that many equal ones, or those between the given positions.

    The count or the positions must be known while tracing.
    """
    ary = operand(ary)
    axis = as_axis(axis, ary.ndim)
    size = ary.shape[axis]
    if is_several(indices_or_sections):
        edges = [0, *as_sizes(indices_or_sections, "a position"), size]
    else:
        count = as_integer(indices_or_sections, "the number of parts")
        if count < 1 or size % count:
            raise ShapeError(f"cannot split axis {axis} of {type_of(ary)} into {count} equal parts")
        edges = [size // count * part for part in range(count + 1)]
    return [slice_axes(ary, {axis: Run.of(size, a, b)}) for a, b in itertools.pairwise(edges)]


def flip(m: Array, axis: Any = None) -> Array:
    """`m` in reverse order along one axis, several, or by default all."""
    m = operand(m)
    return slice_axes(m, {at: Run.of(m.shape[at], step=-1) for at in as_axes(axis, m.ndim)})


def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    """Moves elements `shift` places along `axis`, and those that leave one end enter the other.

    Either may be a sequence. With `axis=None` the elements move in row-major order. Unlike in JAX,
    the shift must be known while tracing.
    """
    a = operand(a)
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    shifts, axes = as_sizes(shift, "a shift"), as_integers(axis, "an axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll cannot pair the shifts {shifts} with the axes {axes}")
    for steps, along in np.broadcast(np.array(shifts, object), axes):
        size = a.shape[as_axis(along, a.ndim)]
        if size and (cut := -steps % maximum(size, 1)):
            runs = Run(cut, size - cut), Run(0, cut)
            a = concatenate([slice_axes(a, {as_axis(along, a.ndim): run}) for run in runs], along)
    return a


def matrix_transpose(x: Array, /) -> Array:
    """`x` with its last two axes exchanged: [..., n, m] becomes [..., m, n]."""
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
