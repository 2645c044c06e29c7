"""Reading by index. Negative indices count from the end, and those out of range clamp."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged.errors import ArgumentError, DTypeError, ShapeError, TracerError, check_choice
from staged.ir import dtypes
from staged.ir.dtypes import Shape
from staged.ir.sizes import Size, maximum
from staged.ir.tracing import Array, Tracer, bind, type_of
from staged.numpy._creation import arange
from staged.numpy._elementwise import (
    add,
    clip,
    less,
    less_equal,
    logical_and,
    multiply,
    remainder,
    where,
)
from staged.numpy._shapes import moveaxis, ravel, reshape, slice_axes, squeeze
from staged.ops import indexing, runs
from staged.ops.operands import as_axis, as_shape, as_size, broadcast, common_shape, operand
from staged.ops.runs import Run

_FILLING = "fill", "drop"


def _position_dtype(size: int) -> dtypes.DType:
    return dtypes.INT32 if size < 2**31 else dtypes.INT64


def from_start(indices: Array, size: int) -> Array:
    """`indices` into an axis of `size`, with the negative ones counted from its end."""
    indices = operand(indices)
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(f"cannot index with {type_of(indices)}", "Indices must be integers.")
    if indices.dtype.itemsize < _position_dtype(size).itemsize:
        indices = operand(indices, _position_dtype(size))
    if indices.dtype.kind == "u":
        return indices
    return where(less(indices, 0), add(indices, size), indices)


def check_mode(mode: str | None) -> None:
    if mode is not None:
        check_choice("mode", mode, ("clip", "wrap", "fill", "drop", "promise_in_bounds"))


def brought_inside(position: Any, size: int, mode: str | None) -> Any:
    """An array of positions or a single one, under the mode "wrap" or "clip"."""
    is_array = hasattr(position, "shape")
    if mode == "wrap":
        return remainder(position, maximum(size, 1)) if is_array else position % maximum(size, 1)
    if mode == "clip":
        return (clip if is_array else runs.clipped)(position, 0, maximum(size - 1, 0))
    return position


def is_inside(position: Any, size: int) -> Array:
    return logical_and(less_equal(0, position), less(position, size))


def _filled(x: Array, is_valid: Array, fill_value: Any) -> Array:
    if fill_value is None:
        low, high = dtypes.extremes(x.dtype)
        fill_value = (
            math.nan if dtypes.is_inexact(x.dtype) else low if x.dtype.kind == "i" else high
        )
    return where(is_valid, x, operand(fill_value, x.dtype))


def take(
    a: Array, indices: Array, axis: int | None = None, *, mode: str | None = None,
    unique_indices: bool = False, indices_are_sorted: bool = False, fill_value: Any = None,
) -> Array:  # fmt: skip
    """The elements of `a` at `indices` along `axis`, which gives way to the axes of `indices`.

    With `axis=None`, `a` is flattened first. By default, negative indices count from the end, and
    those out of range are clamped, where JAX fills. `mode` may be:

    "fill": those out of range give `fill_value`: by default NaN, the least signed integer, the
        greatest unsigned one, or True.
    "wrap": indices are taken modulo the size.
    "clip": as in NumPy, negative ones too are clamped, to 0.
    """
    check_mode(mode)
    a, indices = ravel(a) if axis is None else operand(a), operand(indices)
    axis = as_axis(axis or 0, a.ndim)
    positions = from_start(indices, size := a.shape[axis])
    positions = indices if mode == "clip" else brought_inside(positions, size, mode)
    found = bind(indexing.take, a, positions, axis=axis, batch=0)
    if mode not in _FILLING:
        return found
    return _filled(
        found,
        reshape(is_inside(positions, size), indices.shape + (1,) * (a.ndim - axis - 1)),
        fill_value,
    )


def take_along_axis(
    arr: Array,
    indices: Array,
    axis: int | None = -1,
    *,
    mode: str | None = None,
    fill_value: Any = None,
) -> Array:
    """For each line of `arr` along `axis`, the elements at that line's own `indices`.

    Both have the same rank, and their other axes broadcast. The options are those of `take`, but
    negative indices count from the end in every mode.
    """
    check_mode(mode)
    arr, indices = ravel(arr) if axis is None else operand(arr), operand(indices)
    if arr.ndim != indices.ndim:
        raise ShapeError(
            f"take_along_axis needs equal ranks, got {type_of(arr)} and {type_of(indices)}"
        )
    size = arr.shape[axis := as_axis(axis or 0, arr.ndim)]
    positions = brought_inside(from_start(indices, size), size, mode)
    lines = [moveaxis(x, axis, -1) for x in (arr, positions)]
    shared = common_shape("take_along_axis", (arr, indices), [x.shape[:-1] for x in lines])
    lines = [broadcast(x, (*shared, x.shape[-1])) for x in lines]
    found = moveaxis(bind(indexing.take, *lines, axis=len(shared), batch=len(shared)), -1, axis)
    return _filled(found, is_inside(positions, size), fill_value) if mode in _FILLING else found


def window_positions(x: Array, start: Array, size: int, axis: int) -> Array:
    """`size` positions from `start`, which is moved as far as it must be for all to fit."""
    start = from_start(start, x.shape[axis])
    if start.shape or size > x.shape[axis]:
        raise ShapeError(
            f"cannot fit a slice of {size} from a {type_of(start)} start "
            f"in axis {axis} of {type_of(x)}",
            "The start must be a scalar, and the slice no longer than the axis.",
        )
    steps, start = arange(size), clip(start, 0, x.shape[axis] - size)
    return add(operand(start, _position_dtype(x.shape[axis])), steps)


def dynamic_slice_in_dim(
    array: Array, /, start_index: Array, slice_size: int, axis: int = 0
) -> Array:
    """`slice_size` elements along `axis`, from a scalar start that may be traced.

    The start is treated as in `dynamic_slice`. The size must be known while tracing.
    """
    x = operand(array)
    axis, (size,) = as_axis(axis, x.ndim), as_shape(slice_size)
    positions = window_positions(x, start_index, size, axis)
    return x if size == x.shape[axis] else bind(indexing.take, x, positions, axis=axis, batch=0)


def dynamic_index_in_dim(
    array: Array, /, index: Array, axis: int = 0, keepdims: bool = True
) -> Array:
    """The slice at one `index` along `axis`. The index may be traced, and is clamped into range.

    The axis stays, with size 1, unless `keepdims` is false.
    """
    taken = dynamic_slice_in_dim(array, index, 1, axis)
    return taken if keepdims else squeeze(taken, axis)


def one_per_axis(x: Array, *sequences: Sequence[Any]) -> None:
    if any(len(values) != x.ndim for values in sequences):
        raise ShapeError(f"a slice of {type_of(x)} needs {x.ndim} starts and {x.ndim} sizes")


def dynamic_slice(
    array: Array, /, start_indices: Sequence[Array], slice_sizes: Sequence[int]
) -> Array:
    """A block of `slice_sizes`, from one scalar start for each axis. The starts may be traced.

    A negative start counts from the end, and each is then moved as far as it must be for the block
    to fit. The sizes must be known while tracing.
    """
    x = operand(array)
    one_per_axis(x, start_indices, slice_sizes)
    for axis, (start, size) in enumerate(zip(start_indices, slice_sizes, strict=True)):
        x = dynamic_slice_in_dim(x, start, size, axis)
    return x


@dataclass(frozen=True)
class Key:
    """An index with an item for every axis: a `Run`, an integer or an array. None adds an axis."""

    items: list[Any]
    #: Whether the index arrays' axes stay where they are. By NumPy's rule they go first, unless the
    #: arrays and the integers are all adjacent.
    in_place: bool

    def positions(self, shape: Shape) -> dict[int, int]:
        """For each item that is an integer or an array, by its number, the size of its axis."""
        named = [at for at, item in enumerate(self.items) if item is not None]
        return {
            at: n for at, n in zip(named, shape, strict=True) if not isinstance(self.items[at], Run)
        }

    def in_mode(self, shape: Shape, mode: str | None) -> Key:
        check_mode(mode)
        moved = {
            at: brought_inside(self.items[at], n, mode) for at, n in self.positions(shape).items()
        }
        return Key([moved.get(at, item) for at, item in enumerate(self.items)], self.in_place)


def _is_advanced(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice))


def _expanded(item: Any) -> list[Any]:
    """One item of an index, checked. A boolean mask becomes a `_Selected` for each of its axes."""
    if not _is_advanced(item) or isinstance(item, Size):
        return [item]
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return [int(item)]
    if not isinstance(item, Tracer | np.ndarray | list | tuple | range):
        raise ArgumentError(
            f"cannot index with {item!r}", "Use integers, slices, None, ... and arrays."
        )
    if isinstance(item, list | tuple | range):
        known = not any(isinstance(x, Tracer | Size) for x in item)
        item = np.asarray(item, None if len(item) else int) if known else operand(item)
        if known and item.dtype == dtypes.INT64 and np.abs(item).max(initial=0) < 2**31:
            item = item.astype(dtypes.INT32)
    if item.dtype != dtypes.BOOL:
        return [item]
    if isinstance(item, Tracer):
        raise TracerError(
            "a boolean mask selects a number of elements that is unknown while tracing",
            "Write snp.where(mask, x, 0), which keeps the shape.",
        )
    return [
        _Selected(at.astype(dtypes.INT32), size)
        for at, size in zip(np.nonzero(item), item.shape, strict=True)
    ]


@dataclass(frozen=True)
class _Selected:
    """The positions that a boolean mask selects along one axis, and the mask's size there."""

    positions: Array
    mask_size: int


def parse_key(x: Array, key: Any) -> Key:
    items = [
        part for item in (key if isinstance(key, tuple) else [key]) for part in _expanded(item)
    ]
    advanced = [at for at, item in enumerate(items) if _is_advanced(item)]
    named = sum(item is not None and item is not ... for item in items)
    dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if named > x.ndim or len(dots) > 1:
        raise ShapeError(f"too many indices for {type_of(x)}")
    items[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - named)
    sizes = iter(x.shape)
    resolved = [item if item is None else _resolved(item, next(sizes)) for item in items]
    return Key(resolved, not advanced or advanced[-1] - advanced[0] < len(advanced))


def _resolved(item: Any, size: int) -> Any:
    if isinstance(item, _Selected):
        if item.mask_size != size:
            raise ShapeError(f"a boolean mask of {item.mask_size} cannot index an axis of {size}")
        return item.positions
    if isinstance(item, int | Size):
        return runs.from_start(item, size)
    if not isinstance(item, slice):
        return from_start(item, size)
    start, stop, step = (
        None if bound is None else as_size(bound, "a slice's bound")
        for bound in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0")
    return Run.of(size, start, stop, step)


def getitem(x: Array, key: Any) -> Array:
    x = operand(x)
    return read(x, parse_key(x, key))


def read(x: Array, key: Key) -> Array:
    taken: dict[int, Run] = {}
    shape: list[int] = []
    arrays: dict[int, Array] = {}
    axes = iter(enumerate(x.shape))
    for item in key.items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(axes)
        if isinstance(item, Run):
            taken[axis] = item
            shape.append(item.length)
        elif isinstance(item, int | Size):
            if size < 1:
                raise ShapeError(
                    f"cannot take an element from the empty axis {axis} of {type_of(x)}"
                )
            taken[axis] = Run(runs.clipped(item, 0, size - 1), 1)
        else:
            arrays[len(shape)] = item
            shape.append(size)
    x = reshape(slice_axes(x, taken), shape)
    return _take_several(x, arrays, min(arrays) if key.in_place else 0) if arrays else x


def read_in_mode(x: Array, key: Key, mode: str | None, fill_value: Any) -> Array:
    found = read(x, key.in_mode(x.shape, mode))
    if mode not in _FILLING or not (sizes := key.positions(x.shape)):
        return found
    is_valid = functools.reduce(
        logical_and, (is_inside(key.items[at], n) for at, n in sizes.items())
    )
    after = found.ndim - is_valid.ndim - (min(sizes) if key.in_place else 0)
    return _filled(found, reshape(is_valid, is_valid.shape + (1,) * after), fill_value)


def merged_positions(positions: Sequence[Array], sizes: Shape) -> Array:
    """Row-major positions in `sizes`, from one array for each axis. They are clamped."""
    dtype = _position_dtype(math.prod(sizes))
    merged, *others = (
        operand(clip(p, 0, maximum(n - 1, 0)), dtype) for p, n in zip(positions, sizes, strict=True)
    )
    for position, size in zip(others, sizes[1:], strict=True):
        merged = add(multiply(merged, size), position)
    return merged


def _take_several(x: Array, arrays: dict[int, Array], place: int) -> Array:
    """Gathers the indexed axes at `place`, merges them, and takes from the merged axis."""
    positions, sizes = list(arrays.values()), tuple(x.shape[axis] for axis in arrays)
    common_shape("indexing", positions)
    stop = place + len(sizes)
    x = moveaxis(x, tuple(arrays), range(place, stop))
    x = reshape(x, (*x.shape[:place], math.prod(sizes), *x.shape[stop:]))
    merged = merged_positions(positions, sizes) if positions[1:] else positions[0]
    return bind(indexing.take, x, merged, axis=place, batch=0)
