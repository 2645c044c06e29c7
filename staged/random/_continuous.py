"""Distributions of floats, each a function of uniform ones. The default dtype is float32."""

from __future__ import annotations

import math
from typing import Any

import staged.numpy as snp
from staged.errors import check_choice
from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOATS, INEXACT
from staged.ir.tracing import Array, bind
from staged.ops import complex_parts, elementwise
from staged.ops.operands import as_shape, operand
from staged.random._inverse_erf import inverse_erf
from staged.random._keys import bits, dtype_for, shape_for, split


def uniform(
    key: Array, shape: Any = (), dtype: Any = None, minval: Array = 0.0, maxval: Array = 1.0
) -> Array:
    """Floats from `minval` up to `maxval`, which broadcast to `shape`."""
    dtype = dtype_for("uniform", dtype, FLOAT32, FLOATS)
    low, high, digits = (
        operand(minval, dtype),
        operand(maxval, dtype),
        dtypes.float_info(dtype).nmant,
    )
    width = 8 if digits < 8 else 8 * dtype.itemsize
    drawn = bits(key, shape_for("uniform", shape, low.shape, high.shape), f"uint{width}")
    # A signed integer converts in one instruction.
    steps = snp.astype(snp.right_shift(drawn, width - digits), f"int{max(width, 32)}")
    share = snp.astype(
        snp.multiply(snp.astype(steps, dtypes.accumulator(dtype)), 2.0**-digits), dtype
    )
    return snp.maximum(low, snp.add(snp.multiply(share, snp.subtract(high, low)), low))


def _normal_at(share: Array) -> Array:
    found = inverse_erf(snp.astype(share, dtypes.accumulator(share.dtype)))
    return snp.multiply(snp.astype(found, share.dtype), math.sqrt(2))


def normal(key: Array, shape: Any = (), dtype: Any = None) -> Array:
    """Standard normal floats. A complex dtype has a variance of a half in each part."""
    dtype = dtype_for("normal", dtype, FLOAT32, INEXACT)
    if dtypes.is_complex(dtype):
        parts = (normal(its, shape, dtypes.real_part(dtype)) for its in split(key))
        return bind(complex_parts.join, *(snp.divide(part, math.sqrt(2)) for part in parts))
    return _normal_at(uniform(key, shape, dtype, float(dtypes.float_info(dtype).epsneg) - 1, 1))


def truncated_normal(
    key: Array, lower: Array, upper: Array, shape: Any = None, dtype: Any = None
) -> Array:
    """Standard normal floats that lie strictly between `lower` and `upper`."""
    dtype = dtype_for("truncated_normal", dtype, FLOAT32, FLOATS)
    ends = [operand(end, dtype) for end in (lower, upper)]
    shares = [bind(elementwise.erf, snp.divide(end, math.sqrt(2))) for end in ends]
    found = _normal_at(
        uniform(key, shape_for("truncated_normal", shape, *(x.shape for x in ends)), dtype, *shares)
    )
    return snp.clip(found, snp.nextafter(ends[0], math.inf), snp.nextafter(ends[1], -math.inf))


def exponential(key: Array, shape: Any = (), dtype: Any = None) -> Array:
    """Exponential floats with a mean of 1."""
    dtype = dtype_for("exponential", dtype, FLOAT32, FLOATS)
    return snp.negative(snp.log1p(snp.negative(uniform(key, shape, dtype))))


def gumbel(key: Array, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Array:
    """Standard Gumbel floats. `mode="high"` draws twice the bits, for a longer upper tail."""
    check_choice("mode", mode or "low", ("low", "high"))
    info = dtypes.float_info(dtype := dtype_for("gumbel", dtype, FLOAT32, FLOATS))
    if mode == "high":
        coarse, fine = snp.unstack(uniform(key, (2, *as_shape(shape)), dtype))
        share = snp.add(snp.add(coarse, snp.multiply(fine, 2.0**-info.nmant)), float(info.tiny))
        wait = snp.log1p(snp.negative(snp.where(snp.less(coarse, 0.5), share, coarse)))
    else:
        wait = snp.log(uniform(key, shape, dtype, float(info.tiny), 1))
    return snp.negative(snp.log(snp.negative(wait)))
