"""Functional updates. Indices out of range are dropped, and repeated ones apply in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staged.ir.sizes import Size, indicator
from staged.ir.tracing import Array, bind
from staged.numpy._creation import arange
from staged.numpy._elementwise import negative, where
from staged.numpy._indexing import (
    Key,
    is_inside,
    merged_positions,
    one_per_axis,
    parse_key,
    read,
    read_in_mode,
    window_positions,
)
from staged.numpy._shapes import expand_dims, pad, reshape
from staged.ops import indexing
from staged.ops.operands import as_axis, broadcast, operand
from staged.ops.runs import Run


class at:
    """Updates by index: `x.at[index].set(values)` is a new array, with `values` at `x[index]`.

    The methods are `get`, `set`, `add`, `subtract`, `multiply`, `min` and `max`. Only traced arrays
    have `.at`. `at(x)[index]` is the same, and also works on NumPy arrays.
    """

    def __init__(self, x: Array) -> None:
        self._x = operand(x)

    def __getitem__(self, index: Any) -> _Place:
        return _Place(self._x, parse_key(self._x, index))


class _Place:
    """`x.at[index]`: some elements of an array, to read or to update. `x` itself never changes.

    An update converts `values` to the dtype of `x`, and broadcasts them to the shape of `x[index]`.
    Updates out of range are dropped, unless `mode` is "clip" or "wrap", as in `take_along_axis`.
    JAX's hints `indices_are_sorted` and `unique_indices` are ignored.
    """

    def __init__(self, x: Array, key: Key) -> None:
        self._x, self._key = x, key

    def get(
        self,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        fill_value: Any = None,
    ) -> Array:
        """`x[index]`, with the options of `take_along_axis` for indices that are out of range."""
        return read_in_mode(self._x, self._key, mode, fill_value)

    def set(self, values: Array, **hints: Any) -> Array:
        """A copy of `x` with `values` at the index. Where a position repeats, the last wins."""
        return self._update(values, None, **hints)

    def add(self, values: Array, **hints: Any) -> Array:
        """A copy of `x` with `values` added at the index, once each time a position appears."""
        return self._update(values, "add", **hints)

    def subtract(self, values: Array, **hints: Any) -> Array:
        """A copy of `x` with `values` subtracted at the index, as often as a position appears."""
        return self._update(negative(operand(values, self._x.dtype)), "add", **hints)

    def multiply(self, values: Array, **hints: Any) -> Array:
        """A copy of `x`, times `values` at the index, once each time a position appears."""
        return self._update(values, "mul", **hints)

    mul = multiply

    def min(self, values: Array, **hints: Any) -> Array:
        """A copy of `x` in which each indexed element is the least of itself and its `values`."""
        return self._update(values, "min", **hints)

    def max(self, values: Array, **hints: Any) -> Array:
        """A copy of `x` in which each indexed element is the largest of itself and its `values`."""
        return self._update(values, "max", **hints)

    def _update(
        self,
        values: Array,
        combiner: str | None,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        x, items = self._x, self._key.in_mode(self._x.shape, mode).items
        # Axes taken whole at either end are not flattened, so they can be vectorised or threaded.
        before = _whole_axes(items, x.shape) if self._key.in_place else 0
        after = _whole_axes(items[before:][::-1], x.shape[before:][::-1])
        inner, items = x.shape[before : x.ndim - after], items[before : len(items) - after]
        positions = _positions(inner, Key(items, self._key.in_place))
        unique = all(not getattr(item, "shape", ()) for item in items)
        return _scatter(x, positions, values, before, len(inner), combiner, unique)


def _whole_axes(items: Sequence[Any], sizes: Sequence[int]) -> int:
    whole = [
        isinstance(item, Run) and item == Run.whole(n)
        for item, n in zip(items, sizes, strict=False)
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
        if isinstance(item, int | Size):
            item = size + (item - size) * indicator(item + 1) * indicator(size - item)
        elif hasattr(item, "shape"):
            item = where(is_inside(item, size), item, size)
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
    """A copy of `array` with the block `update` written from one scalar start for each axis.

    The starts may be traced, and are treated as in `dynamic_slice`, so the whole block is always
    written. `update` has the rank of `array`, and is converted to its dtype.
    """
    x, update = operand(array), operand(update)
    one_per_axis(x, start_indices, update.shape)
    partial = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    used = range(partial[0], partial[-1] + 1) if partial else ()
    windows = {
        axis: window_positions(x, start, update.shape[axis], axis)
        for axis, start in enumerate(start_indices)
        if axis in used or type(start) is not int  # Any other kind of start is to be checked.
    }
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
    """`dynamic_update_slice` from `start_index` along `axis`, and from 0 along the other axes."""
    x = operand(array)
    return dynamic_update_slice(
        x, update, [start_index if at == as_axis(axis, x.ndim) else 0 for at in range(x.ndim)]
    )
