"""Functions that make arrays. Inside a trace, a filled array or a range takes no memory.

`device` is accepted for the sake of the array API, and ignored: the target decides.
"""

from __future__ import annotations

import math
from typing import Any

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.tracing import Array, Tracer, as_traced, bind, is_tracing
from staged.numpy._elementwise import add, equal, less_equal, multiply, where
from staged.numpy._promotion import as_shape, broadcast, number_dtype, operand
from staged.numpy._shapes import expand_dims
from staged.ops.constants import iota


def asarray(a: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    """`a` as an array. Python numbers and lists of them become 32-bit."""
    value = as_traced(operand(a, None if dtype is None else dtypes.canonical(dtype)))
    return _owned(value) if copy else value


def array(object: Any, dtype: Any = None) -> Array:
    """As `asarray`, but never shares memory with its argument."""
    return _owned(asarray(object, dtype))


def astype(x: Array, dtype: Any, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. Floats saturate when they become integers, and NaN becomes 0."""
    return operand(x, dtypes.canonical(dtype))


def _owned(value: Array) -> Array:
    return value if is_tracing() else value.copy()


def full(shape: Any, fill_value: Array, dtype: Any = None, *, device: Any = None) -> Array:
    return _owned(broadcast(asarray(fill_value, dtype), as_shape(shape)))


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 0, dtypes.FLOAT32 if dtype is None else dtype)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 1, dtypes.FLOAT32 if dtype is None else dtype)


def full_like(a: Array, fill_value: Array, dtype: Any = None, *, device: Any = None) -> Array:
    a = operand(a)
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def zeros_like(a: Array, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(a, 0, dtype)


def ones_like(a: Array, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(a, 1, dtype)


def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Array:
    """Evenly spaced values in [start, stop). The arguments must be known while tracing."""
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [_known_number(bound) for bound in (start, stop, 1 if step is None else step)]
    start, stop, step = bounds
    if step == 0 or not all(map(math.isfinite, bounds)):
        raise ArgumentError(f"arange cannot go from {start} to {stop} in steps of {step}")
    natural = max(map(number_dtype, bounds), key=lambda d: (dtypes.is_float(d), d.itemsize))
    result = natural if dtype is None else dtypes.canonical(dtype)
    wide = dtypes.FLOAT64 if result == dtypes.FLOAT64 else natural
    values = operand(bind(iota, size=max(math.ceil((stop - start) / step), 0)), wide)
    if step != 1:
        values = multiply(values, step)
    return operand(add(values, start) if start else values, result)


def _known_number(value: Any) -> Any:
    if isinstance(value, Tracer):
        return value.__index__()
    return value.item() if hasattr(value, "item") else value


def _diagonal_test(test: Any, rows: int, columns: int, k: int) -> Array:
    return test(expand_dims(arange(columns), 0), expand_dims(arange(k, rows + k), 1))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    rows, columns = as_shape((N, N if M is None else M))
    on_diagonal = _diagonal_test(equal, rows, columns, k)
    return astype(on_diagonal, dtypes.FLOAT32 if dtype is None else dtype)


def identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    return tril(ones((N, N if M is None else M), dtype), k)


def _lower_triangle(m: Array, k: int) -> Array:
    if m.ndim < 2:
        raise ArgumentError(f"a triangle needs at least 2 dimensions, got {m.ndim}")
    return _diagonal_test(less_equal, m.shape[-2], m.shape[-1], k)


def tril(m: Array, k: int = 0) -> Array:
    """`m` with zeros above its `k`-th diagonal."""
    m = operand(m)
    return where(_lower_triangle(m, k), m, zeros((), m.dtype))


def triu(m: Array, k: int = 0) -> Array:
    """`m` with zeros below its `k`-th diagonal."""
    m = operand(m)
    return where(_lower_triangle(m, k - 1), zeros((), m.dtype), m)
