"""Encoding, picking and summing by class."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ShapeError
from staged.ir import dtypes
from staged.ir.sizes import least, minimum, most
from staged.ir.tracing import Array, bind, type_of
from staged.ops import indexing, views
from staged.ops.operands import as_axis, as_shape, known
from staged.ops.runs import Run

#: Sorting so few costs less than the steps that would avoid it.
_SHORT_ROW, _NARROWEST_GROUP = 128, 4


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


def _first(x: Array, count: int) -> Array:
    """`x[..., :count]`, where that many are there, though the sizes' bounds may not show it."""
    return bind(views.strided_slice, x, runs=tuple(map(Run.whole, (*x.shape[:-1], count))))


def _top_positions(x: Array, count: int) -> Array:
    """The positions of each row's `count` largest values.

    A long row is cut into groups. Those values all lie in the `count` groups with the largest
    maxima, so only these are ranked.
    """
    *batch, size = x.shape
    width = 2 ** ((most(size) // max(most(count), 1)).bit_length() // 2)
    if most(size) <= _SHORT_ROW or width < _NARROWEST_GROUP or not count:
        return _first(snp.argsort(x, descending=True), count)
    whole, chosen = size // width, minimum(count, size // width + 1)
    in_groups = _first(x, whole * width).reshape(*batch, whole, width)

    source = x if least(size) else snp.pad(x, [(0, 0)] * len(batch) + [(0, 1)])  # Never empty.

    def members(groups: Array) -> tuple[Array, Array]:
        """What lies past the end comes last, and so loses every tie."""
        positions = (groups[..., None] * width + snp.arange(width)).reshape(
            *batch, groups.shape[-1] * width
        )
        found = bind(indexing.take, source, positions, axis=len(batch), batch=len(batch))
        return snp.where(positions < size, found, dtypes.extremes(x.dtype)[0]), positions

    rest, _ = members(snp.full((*batch, 1), whole))
    maxima = snp.concatenate([in_groups.max(-1), rest.max(-1, keepdims=True)], -1)
    values, positions = members(snp.sort(_top_positions(maxima, chosen)))
    return snp.take_along_axis(positions, _top_positions(values, count), -1)


def segment_sum(
    data: Array, segment_ids: Array, num_segments: int | None = None,
    indices_are_sorted: bool = False, unique_indices: bool = False, bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:  # fmt: skip
    """For each segment, the sum of the rows of `data` that have its id, as in `jax.ops`.

    `num_segments` is needed if the ids are traced. Ids that are negative or too large are dropped,
    unless `mode` is "clip". float16 and bfloat16 accumulate in float32. The hints are ignored.
    """
    if num_segments is None:
        num_segments = (
            int(np.max(known("segment_sum", "num_segments", segment_ids), initial=-1)) + 1
        )
    data, ids, (count,) = snp.asarray(data), snp.asarray(segment_ids), as_shape(num_segments)
    if not ids.ndim or data.shape[: ids.ndim] != ids.shape:
        raise ShapeError(
            f"segment_sum needs an id for each row of {type_of(data)}, got {type_of(ids)}"
        )
    ids = snp.astype(ids, dtypes.INT32) if ids.dtype.kind in "iu" and ids.itemsize < 4 else ids
    ids = snp.where(snp.less(ids, 0), 0 if mode == "clip" else count, ids)
    sums = snp.zeros((count, *data.shape[ids.ndim :]), dtypes.accumulator(data.dtype))
    return snp.astype(snp.at(sums)[ids].add(data, mode=mode), data.dtype)
