"""What the algorithms on matrices share. They work on stacks: [members, rows, columns].

Shapes cannot change from trip to trip, so a loop works on whole rows, and masks what is finished.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import staged.numpy as snp
from staged.ir import dtypes
from staged.ir.sizes import round_up
from staged.ir.tracing import Array, bind
from staged.ops import indexing, views
from staged.ops.rules import replaced

#: The rows that are worked through one at a time. Between such blocks, products do the work.
BLOCK = 32


def on_stacks(algorithm: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an algorithm take any batch axes."""

    def batched(*matrices: Array, **params: Any) -> Any:
        batch = matrices[0].shape[:-2]
        found = algorithm(*(x.reshape(math.prod(batch), *x.shape[-2:]) for x in matrices), **params)
        if not isinstance(found, list):
            return found.reshape(*batch, *found.shape[1:])
        return [x.reshape(*batch, *x.shape[1:]) for x in found]

    return batched


def stored(x: Array) -> Array:
    """`x` in row-major order, so that a loop does not go through its views at each trip."""
    return bind(views.store, x, reason="read by each trip")


def line(x: Array, at: Array, axis: int = 1) -> Array:
    """`x` at one position along `axis`, which it loses."""
    return bind(indexing.take, x, at, axis=axis, batch=0)


def with_line(x: Array, at: Array, values: Array, axis: int = 1) -> Array:
    return bind(indexing.scatter, x, at, values, axis=axis, batch=0, combiner=None, unique=True)


def _in_blocks(x: Array, axis: int, size: int) -> Array:
    return x.reshape(replaced(x.shape, axis, x.shape[axis] // size, size))


def block(x: Array, at: Array, axis: int = 1, size: int = BLOCK) -> Array:
    """The `at`-th block of rows, or along axis 2 of columns."""
    return line(_in_blocks(x, axis, size), at, axis)


def with_block(x: Array, at: Array, values: Array, axis: int = 1, size: int = BLOCK) -> Array:
    return with_line(_in_blocks(x, axis, size), at, values, axis).reshape(x.shape)


def in_whole_blocks(a: Array) -> Array:
    """A square matrix, continued by the identity up to a multiple of `BLOCK`."""
    size, whole = a.shape[-1], round_up(a.shape[-1], BLOCK)
    if size == whole:
        return a
    is_added = snp.eye(whole, dtype=bool) & (snp.arange(whole) >= size)
    return snp.where(is_added, 1, snp.pad(a, [(0, 0), (0, whole - size), (0, whole - size)]))


def scale_of(x: Array, axes: Any) -> Array:
    """A power of two near the largest magnitude. Dividing by it keeps squares finite, exactly."""
    peak = snp.abs(x).max(axes, keepdims=True)
    info, word = dtypes.float_info(peak.dtype), dtypes.canonical(f"int{8 * peak.itemsize}")
    exponent = bind(views.bitcast, peak, dtype=word) >> info.nmant << info.nmant
    power = bind(views.bitcast, exponent, dtype=peak.dtype)
    # A GPU divides by multiplying with a reciprocal, which must be normal too.
    return snp.clip(power, float(info.tiny), 0.25 / float(info.tiny))
