"""Gaussian elimination with partial pivoting, a block of columns at a time."""

from __future__ import annotations

import staged.numpy as snp
from staged.ir.tracing import Array
from staged.lower.algorithms.loops import repeat
from staged.lower.algorithms.matrices import BLOCK, block, in_whole_blocks, line, with_block
from staged.ops.solving import solve_triangle


def lu(a: Array) -> list[Array]:
    size, sign = a.shape[-1], snp.ones(a.shape[0], a.dtype)
    if not size:
        return [a, snp.zeros(a.shape[:2], int), sign]
    if size <= BLOCK:
        return _eliminate(a, 0, sign)
    a = in_whole_blocks(a)
    places = snp.arange(a.shape[-1])

    def step(at: Array, a: Array, order: Array, sign: Array) -> list[Array]:
        panel, moves, sign = _eliminate(block(a, at, 2), at * BLOCK, sign)
        a, is_later = snp.take_along_axis(a, moves[..., None], 1), places >= (at + 1) * BLOCK
        rows = solve_triangle(block(panel, at), block(a, at), lower=True, unit=True)
        a = snp.where(is_later & is_later[:, None], a - panel @ rows, a)
        a = with_block(a, at, snp.where(is_later, rows, block(a, at)))
        return [with_block(a, at, panel, 2), snp.take_along_axis(order, moves, 1), sign]

    a, order, sign = repeat(
        len(places) // BLOCK, step, a, snp.broadcast_to(places, a.shape[:2]), sign
    )
    return [a[:, :size, :size], order[:, :size], sign]


def _eliminate(panel: Array, first: Array, sign: Array) -> list[Array]:
    """Factors some columns, whose diagonal starts in the row `first`. They are held as rows."""
    places, numbers = snp.arange(panel.shape[1]), snp.arange(panel.shape[2])[:, None]

    def step(at: Array, columns: Array, order: Array, sign: Array) -> list[Array]:
        row = first + at
        best = snp.where(places >= row, snp.abs(line(columns, at)), -1).argmax(1)[:, None, None]

        def exchanged(x: Array) -> tuple[Array, Array]:
            chosen = snp.take_along_axis(x, best, 2)
            others = snp.where(places == best, line(x, row, 2)[..., None], x)
            return snp.where(places == row, chosen, others), chosen

        columns, tops = exchanged(columns)
        pivot = line(tops, at)
        ratios = (line(columns, at) / snp.where(pivot == 0, 1, pivot))[:, None]
        below = snp.where(numbers == at, ratios, columns - tops * ratios)
        return [
            snp.where((numbers >= at) & (places > row), below, columns),
            exchanged(order[:, None])[0][:, 0],
            snp.where(best[:, 0, 0] == row, sign, -sign),
        ]

    order = snp.broadcast_to(places, panel.shape[:2])
    columns, order, sign = repeat(panel.shape[2], step, panel.mT, order, sign)
    return [columns.mT, order, sign]
