"""Running sums and products, and differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staged.ir import dtypes
from staged.ir.sizes import ceil_div, most
from staged.ir.tracing import Array
from staged.numpy import _elementwise, _reductions
from staged.numpy._creation import full, ones, tril
from staged.numpy._shapes import concatenate, expand_dims, moveaxis, pad, ravel, reshape, slice_axes
from staged.ops.calls import composite
from staged.ops.operands import as_axis, as_shape, broadcast, operand, promote
from staged.ops.runs import Run

_BLOCK = 16
_Reduction = Callable[..., Array]


def _running(x: Array, reduce: _Reduction, combine: _Reduction, neutral: int) -> Array:
    """A running reduction along the last axis: masked within blocks, and then on their totals.

    That is more arithmetic than one pass, but it is vectorised and parallel on every target.
    """
    *outer, size = x.shape
    if most(size) <= _BLOCK:
        earlier = tril(ones((size, size), dtypes.BOOL))
        return reduce(
            _elementwise.where(earlier, expand_dims(x, -2), full((), neutral, x.dtype)), -1, x.dtype
        )

    def padded(x: Array, before: int, after: int) -> Array:
        return pad(x, [(0, 0)] * len(outer) + [(before, after)], constant_values=neutral)

    count = ceil_div(size, _BLOCK)
    blocks = reshape(padded(x, 0, count * _BLOCK - size), (*outer, count, _BLOCK))
    totals = _running(reduce(blocks, -1, x.dtype), reduce, combine, neutral)
    offsets = slice_axes(padded(totals, 1, 0), {len(outer): Run.whole(count)})
    running = combine(expand_dims(offsets, -1), _running(blocks, reduce, combine, neutral))
    return slice_axes(reshape(running, (*outer, count * _BLOCK)), {len(outer): Run.whole(size)})


def _cumulative(a: Array, axis: Any, dtype: Any, initial: bool, *how: Any) -> Array:
    a = ravel(a) if axis is None else operand(a)
    axis = as_axis(axis or 0, a.ndim)
    result = _reductions.summed_dtype(a.dtype) if dtype is None else dtypes.canonical(dtype)
    lines = operand(moveaxis(operand(a, result), axis, -1), dtypes.accumulator(result))
    running = _running(lines, *how)
    if initial:
        running = pad(running, [(0, 0)] * (a.ndim - 1) + [(1, 0)], constant_values=how[-1])
    return operand(moveaxis(running, -1, axis), result)


@composite
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sums along `axis`. `include_initial` puts a 0 before them.

    With `axis=None`, `x` is flattened first, whatever its rank. The dtypes are those of `sum`. It
    adds in blocks, so floats may round differently than they do in one pass.
    """
    return _cumulative(x, axis, dtype, include_initial, _reductions.sum, _elementwise.add, 0)


@composite
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running products along `axis`. `include_initial` puts a 1 before them.

    With `axis=None`, `x` is flattened first, whatever its rank. The dtypes are those of `prod`.
    """
    return _cumulative(x, axis, dtype, include_initial, _reductions.prod, _elementwise.multiply, 1)


def _own_dtype(a: Array, dtype: Any) -> Any:
    """In JAX, `cumsum` keeps a small integer dtype, where `cumulative_sum` widens it."""
    own = operand(a).dtype
    return own if dtype is None and own != dtypes.BOOL else dtype


def cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """The running sums along `axis`. With `axis=None`, `a` is flattened first.

    As in JAX, and unlike `cumulative_sum` and NumPy, small integers keep their dtype and may wrap
    around. Booleans give int32.
    """
    return cumulative_sum(a, axis=axis, dtype=_own_dtype(a, dtype))


def cumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """The running products along `axis`, with the flattening and the dtypes of `cumsum`."""
    return cumulative_prod(a, axis=axis, dtype=_own_dtype(a, dtype))


def diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    """Each element minus the one before it along `axis`, `n` times over. Booleans use `!=`.

    `prepend` and `append` are first joined to the ends of that axis, and may be scalars. Each round
    shortens it by one.
    """
    a = operand(a)
    axis, (times,) = as_axis(axis, a.ndim), as_shape(n)
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = promote(*(x for x in (prepend, a, append) if x is not None))
    if times and parts[1:]:
        a = concatenate([x if x.ndim else broadcast(x, edge) for x in parts], axis)
    step = _elementwise.not_equal if a.dtype == dtypes.BOOL else _elementwise.subtract
    for _ in range(times):
        runs = Run.of(a.shape[axis], 1), Run.of(a.shape[axis], stop=-1)
        a = step(*(slice_axes(a, {axis: run}) for run in runs))
    return a
