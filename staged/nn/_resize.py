"""Resizing images, with pixel centres at halves, as `jax.image.resize` does."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ArgumentError, ShapeError
from staged.ir.tracing import Array, type_of
from staged.numpy._promotion import as_shape
from staged.numpy._reductions import widened
from staged.ops.calls import composite

_METHODS = ("nearest", "linear", "bilinear", "trilinear")


@composite
def resize(image: Array, shape: Any, method: str = "bilinear", antialias: bool = True) -> Array:
    """`shape` has a size for every axis. With `antialias`, shrinking averages over a wider span."""
    x, shape = snp.asarray(image), as_shape(shape)
    if method not in _METHODS:
        raise ArgumentError(f"unknown method {method!r}", f"The methods are {', '.join(_METHODS)}.")
    if len(shape) != x.ndim or (math.prod(shape) and not x.size):
        raise ShapeError(f"cannot resize {type_of(x)} to {shape}", "Give a size for every axis.")
    x, dtype = (x, x.dtype) if method == "nearest" else widened(x)
    if not math.prod(shape):
        return snp.zeros(shape, dtype)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            x = _nearest(x, axis, new) if method == "nearest" else _linear(x, axis, new, antialias)
    return snp.astype(x, dtype)


def _nearest(x: Array, axis: int, size: int) -> Array:
    old = x.shape[axis]
    if not size % old:
        return snp.repeat(x, size // old, axis)
    return snp.take(x, ((2 * np.arange(size) + 1) * old // (2 * size)).astype(np.int32), axis)


def _linear(x: Array, axis: int, size: int, antialias: bool) -> Array:
    """A weighted sum of taps. As a matrix product, it would be narrowed and mostly zeros."""
    old = x.shape[axis]
    centres = (np.arange(size)[:, None] + 0.5) * old / size - 0.5
    reach = max(old / size, 1) if antialias else 1
    taps = (
        np.floor(centres - reach).astype(np.int32)
        + 1
        + np.arange(math.ceil(2 * reach), dtype=np.int32)
    )
    weights = np.maximum(1 - np.abs(taps - centres) / reach, 0) * ((taps >= 0) & (taps < old))
    weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    return snp.sum(snp.multiply(snp.take(x, taps.clip(0, old - 1), axis), weights), axis + 1)
