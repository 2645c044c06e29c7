"""Sorting and searching. NaN is larger than everything, and equal elements keep their order."""

from __future__ import annotations

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.primitive import Primitive
from staged.ir.sizes import most
from staged.ir.tracing import Array, bind, type_of
from staged.numpy._creation import zeros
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
from staged.numpy._shapes import moveaxis, ravel
from staged.ops import indexing, sorting
from staged.ops.calls import composite
from staged.ops.operands import promote


def _precedes(a: Array, b: Array) -> Array:
    if not dtypes.is_float(a.dtype):
        return less(a, b)
    return logical_or(less(a, b), logical_and(isnan(b), invert(isnan(a))))


def _along(primitive: Primitive, a: Array, axis: int | None, descending: bool) -> Array:
    a, axis = (ravel(a), 0) if axis is None else (a, axis)
    return moveaxis(bind(primitive, moveaxis(a, axis, -1), descending=bool(descending)), -1, axis)


def argsort(
    a: Array, axis: int | None = -1, *, stable: bool = True, descending: bool = False
) -> Array:
    """The int32 positions that put `a` in order along `axis`. `axis=None` flattens it first.

    NaN is larger than everything. Equal elements keep their order, even when `descending`, and so
    `stable` is ignored.
    """
    return _along(sorting.argsort, a, axis, descending)


def sort(
    a: Array, axis: int | None = -1, *, stable: bool = True, descending: bool = False
) -> Array:
    """`a` in order along `axis`. `axis=None` flattens it first.

    NaN is larger than everything. The sort is always stable, and so `stable` is ignored.
    """
    return _along(sorting.sort, a, axis, descending)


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
