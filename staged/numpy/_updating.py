"""Functional updates. Indices out of range are dropped, and repeated ones apply in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staged.errors import ArgumentError
from staged.ir.tracing import Array, bind
from staged.numpy._creation import arange
from staged.numpy._elementwise import greater_equal, less, logical_and, negative, where
from staged.numpy._indexing import (
    Key,
    check_mode,
    merged_positions,
    one_per_axis,
    parse_key,
    read,
    window_positions,
)
from staged.numpy._promotion import as_axis, broadcast, operand
from staged.numpy._shapes import expand_dims, pad, reshape
from staged.ops import indexing


class at:
    """`at(x)[index].set(values)` is `x.at[index].set(values)`, and also works on NumPy arrays."""

    def __init__(self, x: Array) -> None:
        self._x = operand(x)

    def __getitem__(self, index: Any) -> _Place:
        return _Place(self._x, parse_key(self._x, index))


class _Place:
    """Each method returns a new array. They accept JAX's hints about the indices."""

    def __init__(self, x: Array, key: Key) -> None:
        self._x, self._key = x, key

    def get(
        self,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        check_mode(mode)
        return read(self._x, self._key)

    def set(self, values: Array, **hints: Any) -> Array:
        return self._update(values, None, **hints)

    def add(self, values: Array, **hints: Any) -> Array:
        return self._update(values, "add", **hints)

    def subtract(self, values: Array, **hints: Any) -> Array:
        return self._update(negative(operand(values, self._x.dtype)), "add", **hints)

    def multiply(self, values: Array, **hints: Any) -> Array:
        return self._update(values, "mul", **hints)

    mul = multiply

    def min(self, values: Array, **hints: Any) -> Array:
        return self._update(values, "min", **hints)

    def max(self, values: Array, **hints: Any) -> Array:
        return self._update(values, "max", **hints)

    def _update(
        self,
        values: Array,
        combiner: str | None,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        if mode not in (None, "drop", "promise_in_bounds"):
            raise ArgumentError(
                f"mode={mode!r} is not supported", "Updates out of range are dropped."
            )
        x, items = self._x, self._key.items
        # Whole axes at either end stay axes of the scatter, where they are vectors and tasks.
        before = _whole_axes(items, x.shape) if self._key.in_place else 0
        after = _whole_axes(items[before:][::-1], x.shape[before:][::-1])
        inner, items = x.shape[before : x.ndim - after], items[before : len(items) - after]
        positions = _positions(inner, Key(items, self._key.in_place))
        unique = all(not getattr(item, "shape", ()) for item in items)
        return _scatter(x, positions, values, before, len(inner), combiner, unique)


def _whole_axes(items: Sequence[Any], sizes: Sequence[int]) -> int:
    whole = [
        isinstance(item, range) and item == range(n) for item, n in zip(items, sizes, strict=False)
    ]
    return [*whole, False].index(False)


def _positions(sizes: tuple[int, ...], key: Key) -> Array:
    """The row-major position of each element that `key` selects, or -1 where there is none."""
    if len(key.items) == len(sizes) == 1 and hasattr(key.items[0], "shape"):
        return key.items[0]
    # Each axis gets one more entry, of -1, to which indices out of range are sent.
    table = pad(reshape(arange(math.prod(sizes)), sizes), (0, 1), constant_values=-1)
    axes, items = iter(sizes), []
    for item in key.items:
        size = 0 if item is None else next(axes)
        if isinstance(item, int):
            item = item if 0 <= item < size else size
        elif hasattr(item, "shape"):
            item = where(logical_and(greater_equal(item, 0), less(item, size)), item, size)
        items.append(item)
    return read(table, Key(items, key.in_place))


def _scatter(
    x: Array,
    positions: Array,
    values: Array,
    first: int,
    count: int,
    combiner: str | None,
    unique: bool,
) -> Array:
    """Writes at `positions` in the `count` axes from `first`, taken as one."""
    before, inner, after = x.shape[:first], x.shape[first : first + count], x.shape[first + count :]
    shape, values = (*before, *positions.shape, *after), operand(values, x.dtype)
    extra = max(values.ndim - len(shape), 0)
    if set(values.shape[:extra]) == {1}:
        values = reshape(values, values.shape[extra:])
    values = broadcast(values, shape)
    if not (x.size and values.size):
        return x
    merged = reshape(x, (*before, math.prod(inner), *after))
    options = {"axis": first, "batch": 0, "combiner": combiner, "unique": unique}
    return reshape(bind(indexing.scatter, merged, positions, values, **options), x.shape)


def dynamic_update_slice(array: Array, /, update: Array, start_indices: Sequence[Array]) -> Array:
    """`array` with `update` written at starts that may be traced, and are moved to make it fit."""
    x, update = operand(array), operand(update)
    one_per_axis(x, start_indices, update.shape)
    windows = [
        window_positions(x, start, update.shape[axis], axis)
        for axis, start in enumerate(start_indices)
    ]
    partial = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    if not partial:
        return operand(update, x.dtype)
    first, stop = partial[0], partial[-1] + 1
    grids = [expand_dims(windows[axis], range(1, stop - axis)) for axis in range(first, stop)]
    return _scatter(
        x, merged_positions(grids, x.shape[first:stop]), update, first, stop - first, None, True
    )


def dynamic_update_slice_in_dim(
    array: Array, /, update: Array, start_index: Array, axis: int
) -> Array:
    x = operand(array)
    return dynamic_update_slice(
        x, update, [start_index if at == as_axis(axis, x.ndim) else 0 for at in range(x.ndim)]
    )
