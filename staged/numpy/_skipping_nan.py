"""Reductions that leave out NaN. Each has the options and the dtypes of the one without `nan`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.tracing import Array
from staged.numpy import _elementwise, _reductions
from staged.numpy._cumulative import cumprod, cumsum
from staged.numpy._elementwise import isnan, logical_and, logical_not, sqrt
from staged.ops.complex_parts import squared_modulus
from staged.ops.operands import operand, widened


def _counted(a: Array, where: Array = None) -> Array:
    return logical_and(logical_not(isnan(a)), True if where is None else where)


def _filled(a: Array, fill: Any) -> Array:
    a = operand(a)
    return _elementwise.where(isnan(a), operand(fill, a.dtype), a)


def nansum(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """`sum`, with NaN as 0."""
    return _reductions.sum(_filled(a, 0), axis, dtype, keepdims=keepdims, where=where)


def nanprod(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """`prod`, with NaN as 1."""
    return _reductions.prod(_filled(a, 1), axis, dtype, keepdims=keepdims, where=where)


def nancumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumsum`, with NaN as 0."""
    return cumsum(_filled(a, 0), axis, dtype)


def nancumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumprod`, with NaN as 1."""
    return cumprod(_filled(a, 1), axis, dtype)


def nanmean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Array = None
) -> Array:
    """`mean` of the elements that are not NaN, which is NaN if there are none."""
    return _reductions.mean(a, axis, dtype, keepdims=keepdims, where=_counted(a, where))


@np.errstate(all="ignore")
def nanvar(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Array = None,
) -> Array:
    """`var` of the elements that are not NaN."""
    a, result = widened(a, dtype)
    counted = _counted(a, where)
    gaps = _elementwise.where(counted, a - nanmean(a, axis, keepdims=True, where=where), 0)
    total = _reductions.sum(squared_modulus(gaps), axis, keepdims=keepdims)
    freedom = (
        operand(_reductions.count_nonzero(counted, axis, keepdims=keepdims), total.dtype) - ddof
    )
    variance = _elementwise.where(
        freedom > 0, total / _elementwise.where(freedom > 0, freedom, 1), math.nan
    )
    return operand(variance, dtypes.real_part(result))


def nanstd(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Array = None,
) -> Array:
    """`std` of the elements that are not NaN."""
    a, result = widened(a, dtype)
    return operand(
        sqrt(nanvar(a, axis, ddof=ddof, keepdims=keepdims, where=where)), dtypes.real_part(result)
    )


def _unless_all_nan(
    reduce: Callable[..., Array],
    fill: float,
    otherwise: float,
    a: Array,
    axis: Any,
    keepdims: bool,
    **options: Any,
) -> Array:
    if not dtypes.is_float((a := operand(a)).dtype):
        return reduce(a, axis, keepdims=keepdims, **options)
    found = reduce(_filled(a, fill), axis, keepdims=keepdims, **options)
    if options.get("initial") is not None:
        return found
    return _elementwise.where(_reductions.all(isnan(a), axis, keepdims=keepdims), otherwise, found)


def nanmax(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    """`max` of the elements that are not NaN, which is NaN if there are none."""
    return _unless_all_nan(
        _reductions.max, -math.inf, math.nan, a, axis, keepdims, initial=initial, where=where
    )


def nanmin(
    a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Array = None
) -> Array:
    """`min` of the elements that are not NaN, which is NaN if there are none."""
    return _unless_all_nan(
        _reductions.min, math.inf, math.nan, a, axis, keepdims, initial=initial, where=where
    )


def nanargmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """`argmax` of the elements that are not NaN, which is -1 if there are none."""
    return _unless_all_nan(_reductions.argmax, -math.inf, -1, a, axis, keepdims)


def nanargmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """`argmin` of the elements that are not NaN, which is -1 if there are none."""
    return _unless_all_nan(_reductions.argmin, math.inf, -1, a, axis, keepdims)
