"""Resizing images, with pixel centres at halves, as `jax.image.resize` does."""

from __future__ import annotations

import math
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, ShapeError
from staged.ir.sizes import ceil_div, maximum
from staged.ir.tracing import Array, type_of
from staged.ops.calls import composite
from staged.ops.operands import as_shape, widened

_METHODS = ("nearest", "linear", "bilinear", "trilinear")


@composite
def resize(image: Array, shape: Any, method: str = "bilinear", antialias: bool = True) -> Array:
    """`image` resampled to `shape`, which has a size for every axis, batch and channels included.

    `method` is "nearest", which keeps the dtype, or "linear", which gives floats. "bilinear" and
    "trilinear" are other names for that, and JAX's cubic and Lanczos methods are not supported.
    Pixel centres lie at halves. With `antialias`, linear shrinking averages over a wider span. A
    NaN or an infinity reaches only its neighbours, where JAX spreads it over its whole line.
    """
    x, shape = snp.asarray(image), as_shape(shape)
    if method not in _METHODS:
        raise ArgumentError(f"unknown method {method!r}", f"The methods are {', '.join(_METHODS)}.")
    if len(shape) != x.ndim or (x.size < 1 and math.prod(shape) > 0):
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
    return snp.take(x, _centres(old, size) // (2 * size), axis)


def _centres(old: int, size: int) -> Array:
    """Each new pixel's centre in the old ones, times `2 * size`, so that it is an exact integer."""
    return (
        2 * snp.arange(size, dtype=snp.int32 if 8 * old * size < 2**31 else snp.int64) + 1
    ) * old


def _linear(x: Array, axis: int, size: int, antialias: bool) -> Array:
    """Resizes one axis by weighted sums of taps. A matrix would be narrowed, and mostly zeros."""
    old, unit = x.shape[axis], 2 * size
    reach = 2 * maximum(old, size) if antialias else unit
    centres = _centres(old, size)[:, None] - size
    taps = (centres - reach) // unit + 1 + snp.arange(ceil_div(reach, size))
    weights = snp.maximum(reach - abs(taps * unit - centres), 0) * ((taps >= 0) & (taps < old))
    weights = snp.astype(weights, x.dtype)
    weights = snp.expand_dims(weights / weights.sum(1, keepdims=True), range(2, x.ndim - axis + 1))
    taken = snp.take(x, snp.clip(taps, 0, old - 1), axis)
    return snp.sum(snp.multiply(taken, weights), axis + 1)
