"""Encoding and picking classes."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError
from staged.ir import dtypes
from staged.ir.sizes import ceil_div, minimum, most, varies
from staged.ir.tracing import Array, type_of
from staged.ops.operands import as_axis, as_shape
from staged.ops.sorting import LONGEST_ROW


def one_hot(x: Array, num_classes: int, *, dtype: Any = float, axis: int = -1) -> Array:
    """For each class in `x`, a vector along a new `axis` with 1 at that class and 0 elsewhere.

    A class that is negative or too large gives all zeros. The default dtype is float32.
    """
    hits = snp.equal(snp.expand_dims(x, -1), snp.arange(*as_shape(num_classes)))
    return snp.astype(snp.moveaxis(hits, -1, axis), dtype)


def top_k(x: Array, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest values along `axis`, in descending order, and their int32 positions.

    Ties go to the first, and NaN is larger than everything. `k` must be known while tracing.
    """
    x, (count,) = snp.asarray(x), as_shape(k)
    axis = as_axis(axis, x.ndim)
    if count > x.shape[axis]:
        raise ShapeError(f"cannot take the top {count} along axis {axis} of {type_of(x)}")
    positions = snp.moveaxis(_top_positions(snp.moveaxis(x, axis, -1), count), -1, axis)
    return snp.take_along_axis(x, positions, axis), positions


def _top_positions(x: Array, count: int) -> Array:
    """The positions of each row's `count` largest values.

    A long row is cut into parts that one kernel can sort, and the best of each part are then
    ranked.
    """
    *batch, size = x.shape
    if most(size) <= LONGEST_ROW or 4 * most(count) > LONGEST_ROW:
        return snp.argsort(x, descending=True)[..., :count]
    parts = ceil_div(size, LONGEST_ROW)
    width = minimum(size, LONGEST_ROW) if varies(size) else ceil_div(size, parts)
    least, _ = dtypes.extremes(x.dtype)
    # The padding comes last, and so loses every tie.
    padding = [(0, 0)] * len(batch) + [(0, parts * width - size)]
    x = snp.reshape(snp.pad(x, padding, constant_values=least), (*batch, parts, width))
    within, shape = _top_positions(x, count), (*batch, parts * count)
    winners = snp.reshape(snp.take_along_axis(x, within, -1), shape)
    positions = snp.reshape(within + snp.arange(parts)[:, None] * width, shape)
    return snp.take_along_axis(positions, _top_positions(winners, count), -1)
