"""Substitution and Cholesky's factorisation. Each row follows from those above it."""

from __future__ import annotations

import math

import staged.numpy as snp
from staged.ir.sizes import most, round_up
from staged.ir.tracing import Array
from staged.lower.algorithms.loops import repeat
from staged.lower.algorithms.matrices import (
    BLOCK,
    block,
    in_whole_blocks,
    line,
    stored,
    with_block,
    with_line,
)
from staged.ops.decompositions import adjoint

#: A strip multiplies all its rows at each trip, so short ones are quicker, but each is more code.
_SHORT_STRIP, _MOST_STRIPS = 8 * BLOCK, 8


def substitute(a: Array, b: Array, unit: bool) -> Array:
    size = a.shape[-1]
    if size <= BLOCK or most(b.shape[-1]) == 1:
        return _substitute_rows(a, b, unit)
    a = stored(in_whole_blocks(snp.tril(a)))
    b = stored(snp.pad(b, [(0, 0), (0, a.shape[1] - size), (0, 0)]))

    def step(at: Array, x: Array) -> list[Array]:
        rows = block(a, at)
        found = _substitute_rows(block(rows, at, 2), block(b, at) - rows @ x, unit)
        return [with_block(x, at, found)]

    return repeat(a.shape[1] // BLOCK, step, snp.zeros_like(b))[0][:, :size]


def _substitute_rows(a: Array, b: Array, unit: bool) -> Array:
    below, diagonal = stored(snp.tril(a, -1)), snp.diagonal(a, 0, 1, 2)

    def step(at: Array, x: Array) -> list[Array]:
        rest = line(b, at) - (line(below, at)[..., None] * x).sum(1)
        return [with_line(x, at, rest if unit else rest / line(diagonal, at)[:, None])]

    return repeat(a.shape[-1], step, snp.zeros_like(b))[0]


def cholesky(a: Array) -> Array:
    """Finds the upper factor, whose rows are contiguous."""
    size = a.shape[-1]
    tallest = max(_SHORT_STRIP, round_up(size // _MOST_STRIPS + 1, BLOCK))
    upper = _factor(stored(adjoint(in_whole_blocks(a) if size > BLOCK else a)), tallest)[
        :, :size, :size
    ]
    is_definite = (snp.diagonal(upper, 0, 1, 2).real > 0).all(1)[:, None, None]
    return snp.where(is_definite | ~snp.tri(size, dtype=bool), adjoint(upper), math.nan)


def _factor(a: Array, tallest: int) -> Array:
    """The factor's first rows, from as many of the matrix, in strips of up to `tallest`."""
    if a.shape[1] <= tallest:
        return _factor_strip(a)
    half = round_up(a.shape[1] // 2, BLOCK)
    top = _factor(a[:, :half], tallest)
    rest = _factor(
        a[:, half:, half:] - adjoint(top[..., half : a.shape[1]]) @ top[..., half:], tallest
    )
    return stored(snp.concatenate([top, snp.pad(rest, [(0, 0), (0, 0), (half, 0)])], 1))


def _factor_strip(a: Array) -> Array:
    if a.shape[1] <= BLOCK:
        return _factor_rows(a, 0)

    def step(at: Array, upper: Array) -> list[Array]:
        rest = block(a, at) - adjoint(block(upper, at, 2)) @ upper
        return [with_block(upper, at, _factor_rows(rest, at * BLOCK))]

    return repeat(a.shape[1] // BLOCK, step, snp.zeros_like(a))[0]


def _factor_rows(a: Array, first: Array) -> Array:
    """`first` is the column in which the diagonal starts."""

    def step(at: Array, upper: Array) -> list[Array]:
        rest = line(a, at) - (line(upper, first + at, 2).conj()[..., None] * upper).sum(1)
        root, columns = snp.sqrt(line(rest, first + at).real)[:, None], snp.arange(a.shape[2])
        row = snp.where(columns > first + at, rest / root, root * (columns == first + at))
        return [with_line(upper, at, snp.where(columns < first + at, 0, row))]

    return repeat(a.shape[1], step, snp.zeros_like(a))[0]
