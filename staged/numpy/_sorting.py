"""Sorting and searching. NaN is larger than everything, and equal elements keep their order."""

from __future__ import annotations

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.sizes import doublings, most
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind, trace_function, type_of
from staged.numpy._creation import arange, zeros
from staged.numpy._elementwise import (
    add,
    invert,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_or,
    where,
)
from staged.numpy._indexing import take_along_axis
from staged.numpy._shapes import moveaxis, ravel, slice_axes
from staged.ops import control, elementwise, indexing, sorting
from staged.ops.calls import composite
from staged.ops.operands import as_axis, broadcast, operand, promote
from staged.ops.runs import Run


def _precedes(a: Array, b: Array) -> Array:
    if not dtypes.is_float(a.dtype):
        return less(a, b)
    return logical_or(less(a, b), logical_and(isnan(b), invert(isnan(a))))


def _network(size: int) -> list[int]:
    """A bitonic sorter. In each step, position i is compared with `i ^ mask`.

    The smaller always goes to the lower position, so partners past the end can be left out.
    """
    masks = []
    for level in range(1, (size - 1).bit_length() + 1):
        masks += [2**level - 1, *(2**bit for bit in reversed(range(level - 1)))]
    return masks


@composite
def argsort(
    a: Array, axis: int | None = -1, *, stable: bool = True, descending: bool = False
) -> Array:
    """The int32 positions that put `a` in order along `axis`. `axis=None` flattens it first.

    NaN is larger than everything. Equal elements keep their order, even when `descending`, and so
    `stable` is ignored.
    """
    a = ravel(a) if axis is None else operand(a)
    axis = as_axis(-1 if axis is None else axis, a.ndim)
    keys = bind(elementwise.stop_gradient, moveaxis(a, axis, -1))
    if not 1 < most(keys.shape[-1]) <= sorting.LONGEST_ROW or not a.size:
        return moveaxis(_order_by_network(keys, descending), -1, axis)
    keys = keys.astype(dtypes.UINT8) if keys.dtype == dtypes.BOOL else keys
    return moveaxis(bind(sorting.argsort, keys, descending=bool(descending)), -1, axis)


def _order_by_network(keys: Array, descending: bool) -> Array:
    """`argsort` for rows of any length: a `scan`, with a pass over all rows for each step."""
    size, last = keys.shape[-1], keys.ndim - 1
    order = broadcast(arange(size), keys.shape)

    def exchange(keys: Array, order: Array, mask: Array) -> list[Array]:
        own = arange(size)
        partner = where((own ^ mask) < size, own ^ mask, own)
        other_keys, other_order = (
            bind(indexing.take, x, partner, axis=last, batch=0) for x in (keys, order)
        )
        first, second = (keys, other_keys) if descending else (other_keys, keys)
        other_first = _precedes(first, second) | (~_precedes(second, first) & (other_order < order))
        swaps = other_first == (own < partner)
        return [where(swaps, other_keys, keys), where(swaps, other_order, order)]

    if most(size) > 1 and keys.size:
        # The network for a shorter row is the start of that for a longer one.
        steps = sum(level * is_needed for level, is_needed in enumerate(doublings(size), 1))
        masks = slice_axes(np.array(_network(most(size)), order.dtype), {0: Run.whole(steps)})
        body, _ = trace_function(
            exchange, [type_of(keys), type_of(order), TensorType((), order.dtype)]
        )
        counts = {"carried": 2, "sliced": 1, "length": steps}
        _, order = bind(control.scan, keys, order, masks, body=body, **counts, reverse=False)
    return order


def sort(
    a: Array, axis: int | None = -1, *, stable: bool = True, descending: bool = False
) -> Array:
    """`a` in order along `axis`. `axis=None` flattens it first.

    NaN is larger than everything. The sort is always stable, and so `stable` is ignored.
    """
    return take_along_axis(a, argsort(a, axis, descending=descending), axis)


@composite
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Array:
    """Where each of `v` would go in the ascending vector `a`, as int32 in the shape of `v`.

    `side` says whether it goes to the "left" or the "right" of elements that equal it. If `a` is
    not in order, `sorter` has the positions that put it so.
    """
    a, v = promote(a, v)
    if a.ndim != 1:
        raise ShapeError(f"searchsorted needs a vector to search, got {type_of(a)}")
    if side not in ("left", "right"):
        raise ArgumentError(f"unknown side {side!r}", "The choices are 'left' and 'right'.")
    a = a if sorter is None else take_along_axis(a, sorter)
    count = zeros(v.shape, dtypes.INT32)
    for bit in reversed(range(most(a.size).bit_length())):
        more = add(count, 2**bit)
        probe = bind(indexing.take, a, add(more, -1), axis=0, batch=0)
        passed = _precedes(probe, v) if side == "left" else invert(_precedes(v, probe))
        count = where(logical_and(passed, less_equal(more, a.size)), more, count)
    return count
