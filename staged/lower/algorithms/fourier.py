"""Fourier transforms of any length, from those that one kernel can do.

A long one is split into two shorter ones along the axes of a matrix. A length with a large prime
factor becomes a convolution, by Bluestein's identity. The tables are computed in float64 from
ranges, so the prepare graph makes them once, and no device needs that dtype.
"""

from __future__ import annotations

import math

import numpy as np

import staged.numpy as snp
from staged.ir.dtypes import COMPLEX128, FLOAT64, INT64, DType
from staged.ir.primitive import Kind, Primitive
from staged.ir.sizes import ceil_div, most, round_up
from staged.ir.tracing import Array, bind
from staged.lower.algorithms.lines import Lines, butterflies, radices_of
from staged.ops import complex_parts, views
from staged.ops.rules import replaced

#: A kernel's vectors run across lines. With fewer than this, a long line is split to give more.
_FEW_LINES, _SHORT_LINE = 8, 128

#: Only the prepare graph runs it.
_table_dft = Primitive("table_dft", Kind.LINE, lambda x: x, np.fft.fft)


def dft(lines: Lines, x: Array, axis: int, length: int, kept: int, inverse: bool) -> Array:
    if inverse:  # Exchanging the parts, before and after, reverses the direction.
        return _exchanged(dft(lines, _exchanged(x), axis, length, kept, False))
    if length == 1:
        return x
    if radices_of(length) is None:
        return _by_convolution(lines, x, axis, length, kept)
    has_many = most(math.prod(replaced(x.shape, axis))) >= _FEW_LINES
    if length > (lines.transformed if has_many else _SHORT_LINE):
        return _first(_in_two_steps(lines, x, axis, length, kept), axis, kept)
    roots = _roots(snp.arange(length), length, x.dtype)
    table = snp.stack([roots.real, roots.imag])
    parts = bind(butterflies, x.real, x.imag, table, axis=axis, kept=max(kept, 2))
    return _first(bind(complex_parts.join, parts[0], parts[1]), axis, kept)


def _exchanged(x: Array) -> Array:
    return bind(complex_parts.join, x.imag, x.real)


def _first(x: Array, axis: int, count: int) -> Array:
    return x[(slice(None),) * axis + (slice(count),)]


def _roots(steps: Array, length: int, dtype: DType) -> Array:
    """exp(-2 pi i steps / length)."""
    angles = (steps % length).astype(FLOAT64) * (-2 * math.pi / length)
    return bind(complex_parts.join, snp.cos(angles), snp.sin(angles)).astype(dtype)


def _along(table: Array, x: Array, axis: int) -> Array:
    """`table` with its first axis in line with this `axis` of `x`."""
    return table.reshape(*table.shape, *[1] * (x.ndim - axis - table.ndim))


def _in_two_steps(lines: Lines, x: Array, axis: int, length: int, kept: int) -> Array:
    down = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    across = length // down
    used, needed = ceil_div(x.shape[axis], across), ceil_div(kept, down)
    if missing := used * across - x.shape[axis]:
        x = snp.pad(x, replaced(((0, 0),) * x.ndim, axis, (0, missing)))
        x = bind(views.store, x, reason="padded for a transform")
    matrix = dft(lines, x.reshape(replaced(x.shape, axis, used, across)), axis, down, down, False)
    steps = snp.outer(snp.arange(down, dtype=INT64), snp.arange(across))
    matrix = matrix * _along(_roots(steps, length, x.dtype), matrix, axis)
    found = dft(lines, matrix.swapaxes(axis, axis + 1), axis, across, needed, False)
    return found.reshape(replaced(x.shape, axis, needed * down))


def _by_convolution(lines: Lines, x: Array, axis: int, length: int, kept: int) -> Array:
    """jk = (j^2 + k^2 - (k - j)^2) / 2."""
    count = x.shape[axis]
    # Every number up to 16 has only small factors, so this wastes an eighth at most.
    size = round_up(count + kept - 1, 2 ** max((count + kept).bit_length() - 4, 1))

    def chirp(positions: Array, dtype: DType) -> Array:
        return _roots(snp.square(positions.astype(INT64)), 2 * length, dtype)

    offsets = snp.arange(size)
    taps = chirp(snp.where(offsets < kept, offsets, size - offsets), COMPLEX128).conj() / size
    response = bind(_table_dft, taps).astype(x.dtype)
    x = dft(lines, x * _along(chirp(snp.arange(count), x.dtype), x, axis), axis, size, size, False)
    x = dft(lines, x * _along(response, x, axis), axis, size, kept, True)
    return x * _along(chirp(snp.arange(kept), x.dtype), x, axis)
