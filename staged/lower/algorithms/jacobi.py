"""Eigenvalues and singular values by Jacobi's rotations, of many pairs of rows at once.

Each step pairs the upper half of the rows with the lower half, and then moves all but the first one
place round, as in a tournament. So a sweep meets every pair, and leaves the rows where they were.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import staged.numpy as snp
from staged.ir import dtypes
from staged.ir.tracing import Array, bind
from staged.lower.algorithms.loops import repeat, repeat_while
from staged.lower.algorithms.matrices import scale_of, stored
from staged.ops import decompositions, indexing
from staged.ops.complex_parts import squared_modulus
from staged.ops.decompositions import adjoint

#: About ten are needed. The limit is there so that no input can make a call hang.
_MOST_SWEEPS = 60

#: Rotates the rows of a stack.
_Rotation = Callable[[Array], Array]
#: For each pair of rows: the two diagonal elements, the one beside them, and whether that counts.
_Pairs = Callable[[Array], Sequence[Array]]


def eigh(a: Array) -> list[Array]:
    size, scale, eps = a.shape[-1], scale_of(a, (1, 2)), float(dtypes.float_info(a.dtype).eps)
    half = (size + 1) // 2

    def pairs(x: Array) -> list[Array]:
        diagonal, off = snp.diagonal(x, 0, 1, 2).real, snp.diagonal(x, half, 1, 2)
        upper, lower = diagonal[:, :half], diagonal[:, half:]
        return [upper, lower, off, abs(off) > eps * (abs(upper) + abs(lower) + 1 / size)]

    even = snp.pad(a / scale, [(0, 0), (0, size % 2), (0, size % 2)])
    x, rows, lengths = _rotated(
        even, size, pairs, lambda turn, x: turn(stored(adjoint(stored(turn(x)))))
    )
    values = snp.diagonal(x, 0, 1, 2)[:, :size].real / (lengths * lengths)
    order = snp.argsort(values)
    values = snp.take_along_axis(values, order, 1) * scale[:, 0]
    return _unless_nan(a, values, adjoint(snp.take_along_axis(rows, order[..., None], 1)))


def svd(a: Array, full: bool) -> list[Array]:
    """Rotates the rows of R, from a QR factorisation, until they are orthogonal."""
    if a.shape[1] < a.shape[2]:
        v, values, uh = svd(adjoint(a), full)
        return [adjoint(uh), values, adjoint(v)]
    if not (size := a.shape[2]):
        empty = a[:, :0]
        return [bind(decompositions.qr, a, full=full)[0], empty.real.sum(1), empty]
    scale, eps, half = scale_of(a, (1, 2)), float(dtypes.float_info(a.dtype).eps), (size + 1) // 2

    def pairs(x: Array) -> list[Array]:
        lengths, off = squared_modulus(x).sum(2), (x[:, :half] * x[:, half:].conj()).sum(2)
        upper, lower = lengths[:, :half], lengths[:, half:]
        is_long = snp.minimum(upper, lower) > eps**4
        return [
            upper,
            lower,
            off,
            is_long & (abs(off) > 2 * eps * snp.sqrt(upper) * snp.sqrt(lower)),
        ]

    q, r = bind(decompositions.qr, a / scale, full=full)
    even = snp.pad(r[:, :size], [(0, 0), (0, size % 2), (0, 0)])
    x, rows, lengths = _rotated(even, size, pairs, lambda turn, x: turn(x))
    values = snp.sqrt(squared_modulus(x[:, :size]).sum(2)) / lengths
    order = snp.argsort(values, descending=True)
    x, rows = (snp.take_along_axis(its, order[..., None], 1) for its in (x, rows))
    # Dividing by the values would leave no vector for one that is 0.
    v, signs = bind(decompositions.qr, adjoint(x), full=False)
    v = snp.where(snp.diagonal(signs, 0, 1, 2).real[:, None] < 0, -v, v)
    u = snp.concatenate([q[..., :size] @ adjoint(rows), q[..., size:]], 2)
    return _unless_nan(a, u, snp.take_along_axis(values, order, 1) * scale[:, 0], adjoint(v))


def _unless_nan(a: Array, *results: Array) -> list[Array]:
    is_finite = snp.isfinite(a).all((1, 2))
    return [snp.where(snp.expand_dims(is_finite, range(1, x.ndim)), x, math.nan) for x in results]


def _rotated(
    x: Array, size: int, pairs: _Pairs, apply: Callable[[_Rotation, Array], Array]
) -> list[Array]:
    """`x` once no pair counts, the product of the rotations, and the lengths of that one's rows.

    Rounding makes those drift from 1, so the rows are divided by them.
    """
    members, count = x.shape[:2]

    def step(_: Array, x: Array, rows: Array, has_turned: Array) -> list[Array]:
        upper, lower, off, counts = pairs(x)
        turn = _rotation(upper, lower, off, counts)
        return [apply(turn, x), turn(rows), has_turned | counts]

    def sweep(left: Array, x: Array, rows: Array) -> list[Array]:
        x, rows, has_turned = repeat(
            count - 1, step, x, rows, snp.zeros((members, count // 2), bool)
        )
        return [snp.where(has_turned.any(), left - 1, 0), x, rows]

    identity = snp.broadcast_to(snp.eye(count, size, dtype=x.dtype), (members, count, size))
    _, x, rows = repeat_while(sweep, snp.full((), _MOST_SWEEPS), x, identity)
    lengths = snp.sqrt(squared_modulus(rows[:, :size]).sum(2))
    return [x, rows[:, :size] / lengths[..., None], lengths]


def _rotation(upper: Array, lower: Array, off: Array, counts: Array) -> _Rotation:
    """Makes `off` zero in each pair that counts, and moves the rows round."""
    half, gap = off.shape[1], lower - upper
    reach = snp.copysign(abs(gap) + snp.hypot(gap, 2 * abs(off)), gap)
    tangent = snp.where(counts, 2 * off / reach, 0)
    cosine = 1 / snp.sqrt(1 + squared_modulus(tangent))
    sine, places = tangent * cosine, snp.arange(2 * half)
    sources = snp.where(
        places < half, places - 1, snp.where(places < 2 * half - 1, places + 1, half - 1)
    )
    sources = snp.where(places == 0, 0, snp.where(places == 1, half, sources))

    def rows(x: Array, positions: Array) -> Array:
        return bind(indexing.take, x, positions, axis=1, batch=0)

    own, other = (
        stored(rows(snp.concatenate(parts, 1), sources))[..., None]
        for parts in ([cosine, cosine], [-sine, sine.conj()])
    )
    return lambda x: own * rows(x, sources) + other * rows(x, (sources + half) % (2 * half))
