"""Ops that keep some elements of a tensor, so that the size of their result depends on data."""

from __future__ import annotations

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, constant_value
from staged.onnx._ops.shapes import integers
from staged.onnx._table import counted, length, op


@op("NonZero")
def _non_zero(x: Array) -> Array:
    x = x if x.ndim else x[None]
    # Of a constant, it is how some exporters write a range.
    if (known := constant_value(x)) is not None and known.dtype != object:
        return integers(np.nonzero(known))
    found = snp.nonzero(x, size=counted(snp.count_nonzero(x), x.size))
    return snp.astype(snp.stack(found), snp.int64)


@op("Compress", static=[1], unread=[1], moves=[0])
def _compress(x: Array, condition: Array, axis: int | None = None) -> Array:
    size = length(snp.count_nonzero(condition), condition.size)
    return snp.take(x, snp.flatnonzero(condition, size=size), axis)


@op("Unique")
def _unique(x: Array, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (snp.ravel(x), 0) if axis is None else (x, axis)
    size = x.shape[axis]
    _, firsts, inverse, counts = snp.unique(x, True, True, True, axis, size=size)
    if not sorted:
        order = snp.argsort(snp.where(snp.greater(counts, 0), firsts, size))
        firsts, counts = snp.take(firsts, order), snp.take(counts, order)
        inverse = snp.take(snp.argsort(order), inverse)
    kept = slice(counted(snp.count_nonzero(counts), size))
    positions = (snp.astype(its, snp.int64) for its in (firsts[kept], inverse, counts[kept]))
    return snp.take(x, firsts[kept], axis), *positions
