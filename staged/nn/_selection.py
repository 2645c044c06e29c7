"""Encoding and picking classes."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError
from staged.ir.tracing import Array, type_of
from staged.numpy._promotion import as_axis, as_shape
from staged.numpy._shapes import slice_axes


def one_hot(x: Array, num_classes: int, *, dtype: Any = float, axis: int = -1) -> Array:
    """A class out of range gives all zeros."""
    hits = snp.equal(snp.expand_dims(x, -1), snp.arange(*as_shape(num_classes)))
    return snp.astype(snp.moveaxis(hits, -1, axis), dtype)


def top_k(x: Array, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest values in descending order, and their positions. Ties go to the first."""
    x, (count,) = snp.asarray(x), as_shape(k)
    axis = as_axis(axis, x.ndim)
    if count > x.shape[axis]:
        raise ShapeError(f"cannot take the top {count} along axis {axis} of {type_of(x)}")
    positions = slice_axes(snp.argsort(x, axis, descending=True), {axis: range(count)})
    return snp.take_along_axis(x, positions, axis), positions
