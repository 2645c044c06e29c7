"""Functions that make arrays. Inside a trace, a filled array or a range takes no memory.

`device` is accepted for the sake of the array API, and ignored: the target decides.
"""

from __future__ import annotations

import math
from typing import Any

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.sizes import Formula, Size, ceil_div, varies
from staged.ir.tracing import Array, Tracer, as_traced, bind, is_tracing
from staged.numpy._elementwise import add, equal, less_equal, multiply, where
from staged.numpy._shapes import expand_dims
from staged.ops.constants import iota
from staged.ops.operands import as_shape, broadcast, number_dtype, operand
from staged.ops.runs import at_least


def asarray(a: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    """`a` as an array, in `dtype` if one is given. Python numbers and lists of them are 32-bit.

    Integers that do not fit become 64-bit. Inside a trace the result is always traced, so that it
    takes traced indices and has `.at`. Outside one it may share memory with `a`, unless `copy` is
    true. `device` is ignored.
    """
    value = as_traced(operand(a, None if dtype is None else dtypes.canonical(dtype)))
    return _owned(value) if copy else value


def array(object: Any, dtype: Any = None) -> Array:
    """As `asarray`, but never shares memory with its argument."""
    return _owned(asarray(object, dtype))


def astype(x: Array, dtype: Any, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. Floats saturate when they become integers, and NaN becomes 0.

    `copy` and `device` are ignored.
    """
    return operand(x, dtypes.canonical(dtype))


def _owned(value: Array) -> Array:
    return value if is_tracing() else value.copy()


def full(shape: Any, fill_value: Array, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of `shape` filled with `fill_value`, which may be traced, and is broadcast.

    `dtype` defaults to that of `asarray(fill_value)`. `device` is ignored.
    """
    return _owned(broadcast(asarray(fill_value, dtype), as_shape(shape)))


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of zeros, float32 by default. `empty` is this function too. `device` is ignored."""
    return full(shape, 0, dtypes.FLOAT32 if dtype is None else dtype)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of ones, float32 by default. `device` is ignored."""
    return full(shape, 1, dtypes.FLOAT32 if dtype is None else dtype)


def full_like(a: Array, fill_value: Array, dtype: Any = None, *, device: Any = None) -> Array:
    """`fill_value` in the shape of `a`, and by default in its dtype. `device` is ignored."""
    a = operand(a)
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def zeros_like(a: Array, dtype: Any = None, *, device: Any = None) -> Array:
    """Zeros in the shape of `a`, and by default in its dtype.

    `empty_like` is this function too. `device` is ignored.
    """
    return full_like(a, 0, dtype)


def ones_like(a: Array, dtype: Any = None, *, device: Any = None) -> Array:
    """Ones in the shape of `a`, and by default in its dtype. `device` is ignored."""
    return full_like(a, 1, dtype)


def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Array:
    """`start`, `start + step` and so on, short of `stop`. One argument alone is the `stop`.

    The arguments must be known while tracing. By default the result is float32 if any is a float,
    and otherwise int32 where they fit. `device` is ignored.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [_known_number(bound) for bound in (start, stop, 1 if step is None else step)]
    start, stop, step = bounds
    if step == 0 or not all(varies(x) or math.isfinite(x) for x in bounds):
        raise ArgumentError(f"arange cannot go from {start} to {stop} in steps of {step}")
    natural = max(map(number_dtype, bounds), key=lambda d: (dtypes.is_float(d), d.itemsize))
    result = natural if dtype is None else dtypes.canonical(dtype)
    wide = dtypes.FLOAT64 if result == dtypes.FLOAT64 else natural
    values = operand(bind(iota, size=at_least(_steps_between(start, stop, step), 0)), wide)
    if step != 1:
        values = multiply(values, step)
    return operand(add(values, start) if start else values, result)


def _steps_between(start: Any, stop: Any, step: Any) -> int:
    """Whole floats count as integers where a size varies, as in `arange(0.0, n)`."""
    if varies(start, stop, step):
        start, stop, step = (
            int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
        )
        if all(isinstance(x, int | Size) for x in (start, stop, step)):
            return ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    count: int = math.ceil((stop - start) / step)
    return count


def _known_number(value: Any) -> Any:
    if isinstance(value, Formula):
        return value.concrete("arange")
    if isinstance(value, Tracer):
        return value.__index__()
    return value.item() if hasattr(value, "item") else value


def _diagonal_test(test: Any, rows: int, columns: int, k: int) -> Array:
    return test(expand_dims(arange(columns), 0), expand_dims(arange(k, rows + k), 1))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    """An [N, M] matrix with ones on the `k`-th diagonal and zeros elsewhere, float32 by default.

    `M` defaults to `N`, and a positive `k` is above the main diagonal. `device` is ignored.
    """
    rows, columns = as_shape((N, N if M is None else M))
    on_diagonal = _diagonal_test(equal, rows, columns, k)
    return astype(on_diagonal, dtypes.FLOAT32 if dtype is None else dtype)


def identity(n: int, dtype: Any = None) -> Array:
    """The [n, n] identity matrix, float32 by default."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    """An [N, M] matrix with ones on and below the `k`-th diagonal, float32 by default."""
    return tril(ones((N, N if M is None else M), dtype), k)


def _lower_triangle(m: Array, k: int) -> Array:
    if m.ndim < 2:
        raise ArgumentError(f"a triangle needs at least 2 dimensions, got {m.ndim}")
    return _diagonal_test(less_equal, m.shape[-2], m.shape[-1], k)


def tril(m: Array, k: int = 0) -> Array:
    """`m` with zeros above the `k`-th diagonal of its last two axes. A vector is refused."""
    m = operand(m)
    return where(_lower_triangle(m, k), m, zeros((), m.dtype))


def triu(m: Array, k: int = 0) -> Array:
    """`m` with zeros below the `k`-th diagonal of its last two axes. A vector is refused."""
    m = operand(m)
    return where(_lower_triangle(m, k - 1), zeros((), m.dtype), m)
