"""Cholesky, QR, eigenvalues and singular values, of the matrices in the last two axes.

NumPy's LAPACK is the oracle. Where it would raise, that matrix's results are NaN. The sign or
phase of an eigenvector or a singular vector is left open, and `staged.numpy.linalg` settles it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staged.errors import UnsupportedError
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array
from staged.ops.solving import of_matrices, solve_triangle


def adjoint(x: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return x.conj().mT


def _or_nan(function: Callable[..., Any], a: NDArray, **options: Any) -> list[NDArray]:
    is_finite: Any = np.isfinite(a).all((-2, -1))
    results = function(np.where(is_finite[..., None, None], a, 0), **options)
    return [np.where(is_finite.T, x.T, np.nan).T for x in results]


def _sides(a: TensorType, full: bool) -> tuple[tuple[int, ...], int, int, int, int]:
    """The batch axes, the rows and the columns, and how many vectors span each of those."""
    *batch, rows, columns = a.shape
    rank = min(rows, columns)
    return tuple(batch), rows, columns, *((rows, columns) if full else (rank, rank))


def _inverse_gaps(xp: Any, values: Array) -> Array:
    """1 / (values[j] - values[i]) at [i, j], and 0 on the diagonal."""
    on_diagonal = xp.eye(values.shape[-1], dtype=bool)
    gaps = values[..., None, :] - values[..., None]
    return xp.where(on_diagonal, 0, 1 / xp.where(on_diagonal, 1, gaps))


def _imaginary_diagonal(xp: Any, x: Array) -> Array:
    return xp.where(xp.eye(x.shape[-1], dtype=bool), x - x.real, 0)


def _refuse_extra_vectors(name: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has no derivative here, as the vectors beyond the matrix's rank are arbitrary",
        f"Pass {remedy}.",
    )


# cholesky(a): the lower factor, from the lower triangle. Its tangent must be Hermitian.


def _cholesky(a: NDArray) -> NDArray:
    factors = np.empty_like(a)
    for member in np.ndindex(a.shape[:-2]):
        try:
            factors[member] = np.linalg.cholesky(a[member])
        except np.linalg.LinAlgError:
            factors[member] = np.nan
    return np.tril(np.where(np.isfinite(factors).all((-2, -1), keepdims=True), factors, np.nan))


def _cholesky_derivative(xp: Any, at: int, t: Array, factor: Array, a: Array) -> Array:
    whitened = solve_triangle(factor, adjoint(solve_triangle(factor, t, True)), True)
    return factor @ (xp.tril(whitened) / (1 + xp.eye(a.shape[-1], dtype=a.real.dtype)))


cholesky = of_matrices("cholesky", lambda a: a, _cholesky, derivative=_cholesky_derivative)


# qr(a) -> (q, r), by Householder's reflections, which fix the signs.


def _qr_type(a: TensorType, full: bool) -> list[TensorType]:
    batch, rows, columns, left, _ = _sides(a, full)
    return [TensorType((*batch, *shape), a.dtype) for shape in ((rows, left), (left, columns))]


def _qr_derivative(
    xp: Any, at: int, t: Array, out: list[Array], a: Array, full: bool
) -> list[Array]:
    (q, r), rank = out, min(a.shape[-2:])
    if q.shape[-1] > rank:
        raise _refuse_extra_vectors("qr", "mode='reduced'")
    scaled = solve_triangle(r[..., :rank].mT, t[..., :rank].mT, True).mT
    within = adjoint(q) @ scaled
    turn = xp.tril(within, -1) - adjoint(xp.tril(within, -1)) + _imaginary_diagonal(xp, within)
    return [scaled + q @ (turn - within), xp.triu(adjoint(q) @ t - turn @ r)]


qr = of_matrices(
    "qr",
    _qr_type,
    lambda a, full: np.linalg.qr(a, "complete" if full else "reduced"),
    derivative=_qr_derivative,
    several_results=True,
)


# eigh(a) -> (values in ascending order, vectors as columns), for a Hermitian matrix.


def _eigh_derivative(xp: Any, at: int, t: Array, out: list[Array], a: Array) -> list[Array]:
    values, vectors = out
    within = adjoint(vectors) @ t @ vectors
    return [xp.diagonal(within, 0, -2, -1).real, vectors @ (_inverse_gaps(xp, values) * within)]


eigh = of_matrices(
    "eigh",
    lambda a: [TensorType(a.shape[:-1], dtypes.real_part(a.dtype)), a],
    lambda a: _or_nan(np.linalg.eigh, a),
    derivative=_eigh_derivative,
    several_results=True,
)


# svd(a) -> (u, values in descending order, the adjoint of v).


def _svd_type(a: TensorType, full: bool) -> list[TensorType]:
    batch, rows, columns, left, right = _sides(a, full)
    return [
        TensorType((*batch, rows, left), a.dtype),
        TensorType((*batch, min(rows, columns)), dtypes.real_part(a.dtype)),
        TensorType((*batch, right, columns), a.dtype),
    ]


def _svd_derivative(
    xp: Any, at: int, t: Array, out: list[Array], a: Array, full: bool
) -> list[Array]:
    (u, values, vh), (rows, columns) = out, a.shape[-2:]
    if full and rows != columns:
        raise _refuse_extra_vectors("svd", "full_matrices=False")
    v, across, gaps = adjoint(vh), values[..., None, :], _inverse_gaps(xp, values * values)
    inverse = xp.where(across == 0, 0, 1 / xp.where(across == 0, 1, across))
    within = adjoint(u) @ t @ v
    left, right = within * across, across.mT * within
    of_u = u @ (gaps * (left + adjoint(left)) + _imaginary_diagonal(xp, within) * inverse)
    of_v = v @ (gaps * (right + adjoint(right)))
    if rows > columns:
        of_u = of_u + (t @ v - u @ within) * inverse
    if columns > rows:
        of_v = of_v + (adjoint(t) @ u - v @ adjoint(within)) * inverse
    return [of_u, xp.diagonal(within, 0, -2, -1).real, adjoint(of_v)]


svd = of_matrices(
    "svd",
    _svd_type,
    lambda a, full: _or_nan(np.linalg.svd, a, full_matrices=full),
    derivative=_svd_derivative,
    several_results=True,
)
