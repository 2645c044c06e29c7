"""Filtering, interpolating and windowing vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError, check_choice
from staged.ir import dtypes
from staged.ir.sizes import indicator, maximum, minimum, most
from staged.ir.tracing import Array, bind, type_of
from staged.numpy._complex import conj
from staged.numpy._creation import arange, ones
from staged.numpy._elementwise import clip, cos, remainder, where
from staged.numpy._indexing import take
from staged.numpy._products import in_preferred_dtype
from staged.numpy._shapes import concatenate, flip, pad, reshape, slice_axes
from staged.numpy._sorting import argsort, searchsorted
from staged.ops import contractions
from staged.ops.operands import as_shape, operand, promote
from staged.ops.runs import Run


def _slid(name: str, a: Array, v: Array, mode: str, dtype: Any) -> Array:
    check_choice("mode", mode, ("full", "same", "valid"))
    a, v = in_preferred_dtype(promote(a, v, to_float=True), dtype)
    if a.ndim != 1 or v.ndim != 1 or a.size < 1 or v.size < 1:
        raise ShapeError(
            f"{name} needs two vectors that are not empty, got {type_of(a)} and {type_of(v)}"
        )
    shorter, longer = minimum(a.size, v.size), maximum(a.size, v.size)
    # NumPy's correlation rounds the middle the other way where it exchanges its operands.
    middle = (shorter - 1 + indicator(v.size - a.size) * (name == "correlate")) // 2
    start, length = {
        "full": (0, a.size + v.size - 1),
        "same": (middle, longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }[mode]
    v = v if name == "convolve" else flip(conj(v))
    a, v = (v, a) if most(a.size) < most(v.size) else (a, v)
    widths = maximum(v.size - 1 - start, 0), maximum(start + length - a.size, 0)
    operands = pad(a[None, :, None], [(0, 0), widths, (0, 0)]), reshape(flip(v), (v.size, 1, 1))
    found = bind(contractions.conv, *operands, strides=(1,), dilations=(1,), groups=1, members=1)
    return operand(slice_axes(found[0, :, 0], {0: Run.whole(length)}), a.dtype)


def convolve(
    a: Array,
    v: Array,
    mode: str = "full",
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """The convolution of two vectors, as floats. JAX's `precision` is ignored.

    `mode` keeps every overlap ("full"), the longer one's length ("same"), or whole overlaps
    ("valid").
    """
    return _slid("convolve", a, v, mode, preferred_element_type)


def correlate(
    a: Array,
    v: Array,
    mode: str = "valid",
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """As `convolve`, but `v` is conjugated and not reversed."""
    return _slid("correlate", a, v, mode, preferred_element_type)


@np.errstate(all="ignore")
def interp(
    x: Array, xp: Array, fp: Array, left: Any = None, right: Any = None, period: Array = None
) -> Array:
    """At each of `x`, the broken line through the values `fp` at the ascending positions `xp`.

    Beyond its ends it is `left` and `right`: by default the end's own value, or with "extrapolate"
    the line continued. With a `period` the line repeats, and `xp` need not be in order.
    """
    (x, xp), (fp,) = promote(x, xp, to_float=True), promote(fp, to_float=True)
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size < 1:
        raise ShapeError(
            f"interp needs two vectors of one length, got {type_of(xp)} and {type_of(fp)}"
        )
    if any(isinstance(end, str) and end != "extrapolate" for end in (left, right)):
        raise ArgumentError("left and right must each be None, a value or 'extrapolate'")
    dtype = promote(x, fp)[0].dtype
    x, xp, fp = (operand(its, dtypes.accumulator(its.dtype)) for its in (x, xp, fp))
    if period is not None:
        period = abs(operand(period, x.dtype))
        x, xp, order = remainder(x, period), remainder(xp, period), argsort(remainder(xp, period))
        xp, fp = take(xp, order), take(fp, order)
        xp, fp = (
            concatenate([xp[-1:] - period, xp, xp[:1] + period]),
            concatenate([fp[-1:], fp, fp[:1]]),
        )
    before = clip(searchsorted(xp, x, "right") - 1, 0, maximum(xp.size - 2, 0))
    start, low = take(xp, before), take(fp, before)
    width = take(xp, before + 1) - start
    found = where(
        width == 0,
        low,
        low + (x - start) / where(width == 0, 1, width) * (take(fp, before + 1) - low),
    )
    for end, is_beyond, value in (left, x < xp[0], fp[0]), (right, x > xp[-1], fp[-1]):
        if period is None and not isinstance(end, str):
            found = where(is_beyond, value if end is None else end, found)
    return operand(found, dtype)


def _cosine_window(length: int, *weights: float) -> Array:
    if as_shape(length)[0] <= 1:
        return ones(length)
    angles = operand(arange(length), dtypes.FLOAT32) * (2 * math.pi / (length - 1))
    return sum(weight * cos(angles * at) for at, weight in enumerate(weights))


def hanning(M: int) -> Array:
    """Hann's symmetric window of `M` points, in float32."""
    return _cosine_window(M, 0.5, -0.5)


def hamming(M: int) -> Array:
    """Hamming's symmetric window of `M` points, in float32."""
    return _cosine_window(M, 0.54, -0.46)
