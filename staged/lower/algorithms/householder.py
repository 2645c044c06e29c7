"""QR by Householder's reflections, with LAPACK's signs. A block of them is applied by products.

The reflections I - tau v v* of a block multiply to I - V inv(T) V*, where T has each 1 / tau on its
diagonal and V* V above that.
"""

from __future__ import annotations

import staged.numpy as snp
from staged.ir.sizes import ceil_div
from staged.ir.tracing import Array
from staged.lower.algorithms.loops import repeat
from staged.lower.algorithms.matrices import BLOCK, block, line, scale_of, with_line
from staged.ops.complex_parts import squared_modulus
from staged.ops.decompositions import adjoint
from staged.ops.solving import solve_triangle


def qr(a: Array, full: bool) -> list[Array]:
    members, rows, columns = a.shape
    rank = min(rows, columns)
    kept, width = rows if full else rank, min(rank, BLOCK)
    identity = snp.broadcast_to(snp.eye(rows, kept, dtype=a.dtype), (members, rows, kept))
    if not rank:
        return [identity, snp.zeros((members, kept, columns), a.dtype)]
    count = ceil_div(rank, width)

    def forwards(at: Array, r: Array, vectors: Array, triangles: Array) -> list[Array]:
        v, inverse_taus = _reflections(block(r, at, 2, width).mT, at * width)
        t = snp.where(snp.eye(width, dtype=bool), inverse_taus[..., None], v.conj() @ v.mT)
        r = r - v.mT @ solve_triangle(adjoint(t), v.conj() @ r, lower=True)
        return [r, with_line(vectors, at, v), with_line(triangles, at, t)]

    r = snp.pad(a, [(0, 0), (0, 0), (0, -columns % width)])
    empty = (snp.zeros((members, count, width, size), a.dtype) for size in (rows, width))
    r, vectors, triangles = repeat(count, forwards, r, *empty)

    def backwards(at: Array, q: Array) -> list[Array]:
        v, t = line(vectors, count - 1 - at), line(triangles, count - 1 - at)
        return [q - v.mT @ solve_triangle(t, v.conj() @ q, lower=False)]

    return [*repeat(count, backwards, identity), snp.triu(r[:, :kept, :columns])]


def _reflections(columns: Array, first: Array) -> list[Array]:
    """Each v and 1 / tau for some columns, held as rows, whose diagonal starts at `first`."""
    places = snp.arange(columns.shape[2])

    def step(at: Array, columns: Array, vectors: Array, inverse_taus: Array) -> list[Array]:
        x = snp.where(places >= first + at, line(columns, at), 0)
        x = x / scale_of(x, 1)
        head, tail = line(x, first + at)[:, None], snp.where(places > first + at, x, 0)
        rest = squared_modulus(tail).sum(1, keepdims=True)
        is_done = (rest == 0) & (head.imag == 0)
        beta = -snp.copysign(snp.sqrt(squared_modulus(head) + rest), head.real)
        gap = snp.where(is_done, 1, beta - head)
        v = snp.where(is_done, 0, snp.where(places == first + at, 1, -tail / gap))
        inverse_tau = snp.where(is_done, 1, beta / gap)
        along = (columns * v.conj()[:, None]).sum(2) / inverse_tau.conj()
        return [
            columns - along[..., None] * v[:, None],
            with_line(vectors, at, v),
            with_line(inverse_taus, at, inverse_tau[:, 0]),
        ]

    empty = (snp.zeros(shape, columns.dtype) for shape in (columns.shape, columns.shape[:2]))
    return repeat(columns.shape[1], step, columns, *empty)[1:]
