"""Medians and quantiles, by sorting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError, check_choice
from staged.ir.tracing import Array, type_of
from staged.numpy import _reductions
from staged.numpy._creation import full
from staged.numpy._elementwise import ceil, clip, divide, floor, isnan, where
from staged.numpy._indexing import take_along_axis
from staged.numpy._shapes import expand_dims, moveaxis, ravel, reshape
from staged.numpy._sorting import sort
from staged.ops.operands import as_axes, broadcast, operand, widened

_METHODS = "linear", "lower", "higher", "midpoint", "nearest"


@np.errstate(all="ignore")
def _quantile(
    a: Array, q: Array, axis: Any, out: None, method: str, keepdims: bool, skips_nan: bool
) -> Array:
    check_choice("method", method, _METHODS)
    a, dtype = widened(a)
    axes, q = as_axes(axis, a.ndim), operand(q, a.dtype)
    if out is not None:
        raise ArgumentError("a quantile cannot be written into `out`")
    if q.ndim > 1:
        raise ShapeError(f"q must be a number or a vector, got {type_of(q)}")
    batch = [size for at, size in enumerate(a.shape) if at not in axes]
    length = math.prod(a.shape[at] for at in axes)
    lines = sort(reshape(moveaxis(a, axes, range(-len(axes), 0)), (*batch, length)))
    lines = lines if length else full((*batch, 1), math.nan, a.dtype)
    last = (
        _reductions.count_nonzero(~isnan(lines), -1, keepdims=True)
        if skips_nan
        else operand(length)
    ) - 1
    places = broadcast(ravel(q) * operand(last, a.dtype), (*batch, q.size))
    share = places - floor(places)
    low, high = (
        take_along_axis(lines, clip(operand(x, last.dtype), 0, clip(last, 0)))
        for x in (floor(places), ceil(places))
    )
    if method in ("linear", "midpoint"):
        share = share if method == "linear" else 0.5
        # An infinity times a share of 0 would be NaN.
        found = where(places == floor(places), low, low * (1 - share) + high * share)
    else:
        found = (
            where(share <= 0.5, low, high)
            if method == "nearest"
            else {"lower": low, "higher": high}[method]
        )
    found = found if skips_nan else where(isnan(lines[..., -1:]), math.nan, found)
    found = reshape(moveaxis(found, -1, 0), (*q.shape, *batch))
    return operand(expand_dims(found, [at + q.ndim for at in axes]) if keepdims else found, dtype)


def quantile(
    a: Array, q: Array, axis: Any = None, out: None = None, overwrite_input: bool = False,
    method: str = "linear", keepdims: bool = False,
) -> Array:  # fmt: skip
    """The value below which the share `q` of the elements along `axis` lies. NaN wins.

    `q` is clamped to [0, 1], may be traced, and may be a vector, whose axis comes first. Between
    two elements, `method` is "linear", "lower", "higher", "midpoint" or "nearest". The dtypes are
    those of `mean`.
    """
    return _quantile(a, q, axis, out, method, keepdims, skips_nan=False)


def nanquantile(
    a: Array, q: Array, axis: Any = None, out: None = None, overwrite_input: bool = False,
    method: str = "linear", keepdims: bool = False,
) -> Array:  # fmt: skip
    """`quantile` of the elements that are not NaN."""
    return _quantile(a, q, axis, out, method, keepdims, skips_nan=True)


def percentile(
    a: Array, q: Array, axis: Any = None, out: None = None, overwrite_input: bool = False,
    method: str = "linear", keepdims: bool = False,
) -> Array:  # fmt: skip
    """`quantile`, with `q` in hundredths."""
    return quantile(a, _hundredths(q, a), axis, out, overwrite_input, method, keepdims)


def nanpercentile(
    a: Array, q: Array, axis: Any = None, out: None = None, overwrite_input: bool = False,
    method: str = "linear", keepdims: bool = False,
) -> Array:  # fmt: skip
    """`percentile` of the elements that are not NaN."""
    return nanquantile(a, _hundredths(q, a), axis, out, overwrite_input, method, keepdims)


def _hundredths(q: Array, a: Array) -> Array:
    return divide(operand(q, widened(a)[0].dtype), 100)


def median(
    a: Array,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element along `axis`, or the mean of the two in the middle. NaN wins."""
    return quantile(a, 0.5, axis, out, overwrite_input, "midpoint", keepdims)


def nanmedian(
    a: Array,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """`median` of the elements that are not NaN."""
    return nanquantile(a, 0.5, axis, out, overwrite_input, "midpoint", keepdims)
