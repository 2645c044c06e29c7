"""Cholesky, QR, eigenvalues and singular values."""

from __future__ import annotations

from typing import Any, NamedTuple

from staged.errors import check_choice
from staged.ir import dtypes
from staged.ir.tracing import Array, bind
from staged.numpy import _reductions
from staged.numpy._complex import conj, real
from staged.numpy._creation import eye, ones, tril
from staged.numpy._elementwise import absolute, where
from staged.numpy._indexing import take_along_axis
from staged.numpy._shapes import pad
from staged.numpy._solving import as_matrices, unnarrowed
from staged.numpy._special import sign
from staged.ops import decompositions
from staged.ops.decompositions import adjoint
from staged.ops.operands import operand

#: Of a vector's largest magnitude. No simple ratio is near it, so rounding seldom decides.
_LEADING_SHARE = 0.618


class QRResult(NamedTuple):
    """A matrix is `Q @ R`."""

    Q: Array
    R: Array


class EighResult(NamedTuple):
    """The eigenvalues in ascending order, and their unit vectors as columns."""

    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    """A matrix is `(U * S) @ Vh`, with `S` in descending order."""

    U: Array
    S: Array
    Vh: Array


def _hermitian(a: Array, is_averaged: bool, is_lower: bool) -> Array:
    if is_averaged:
        return (a + adjoint(a)) * 0.5
    below = tril(a if is_lower else adjoint(a), -1)
    return where(eye(a.shape[-1], dtype=bool), real(a), below + adjoint(below))


def _phases(columns: Array) -> Array:
    """Factors that make each column's first large element positive, the same on every target."""
    if not columns.shape[-2]:
        return ones((*columns.shape[:-2], 1, columns.shape[-1]), columns.dtype)
    sizes = absolute(columns)
    is_large = sizes > _LEADING_SHARE * _reductions.max(sizes, -2, keepdims=True)
    return conj(sign(take_along_axis(columns, _reductions.argmax(is_large, -2, keepdims=True), -2)))


@unnarrowed()
def cholesky(a: Array, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower triangular `L` for which `L @ L.conj().mT == a`, or with `upper` its adjoint.

    It is NaN unless `a` is positive definite. Without `symmetrize_input` only the lower triangle is
    read, and otherwise `a` is averaged with its adjoint.
    """
    a, dtype = as_matrices("cholesky", a)
    factor = bind(decompositions.cholesky, _hermitian(a, symmetrize_input, True))
    return operand(adjoint(factor) if upper else factor, dtype)


@unnarrowed()
def qr(a: Array, mode: str = "reduced") -> Any:
    """`Q` with orthonormal columns and an upper triangular `R`, with LAPACK's signs.

    `mode` is "reduced", "complete" for a square `Q`, or "r" for `R` alone.
    """
    check_choice("mode", mode, ("reduced", "complete", "r"))
    a, dtype = as_matrices("qr", a, is_square=False)
    q, r = (operand(x, dtype) for x in bind(decompositions.qr, a, full=mode == "complete"))
    return r if mode == "r" else QRResult(q, r)


@unnarrowed()
def eigh(a: Array, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The eigenvalues and eigenvectors of each symmetric or Hermitian matrix.

    Without `symmetrize_input`, only the triangle `UPLO` is read: "L" (the default) or "U". In each
    vector the first large element is positive, so its sign may differ from LAPACK's.
    """
    check_choice("UPLO", UPLO or "L", ("L", "U"))
    a, dtype = as_matrices("eigh", a)
    values, vectors = bind(decompositions.eigh, _hermitian(a, symmetrize_input, UPLO != "U"))
    return EighResult(
        operand(values, dtypes.real_part(dtype)), operand(vectors * _phases(vectors), dtype)
    )


def eigvalsh(a: Array, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The eigenvalues of `eigh` alone."""
    return eigh(a, UPLO, symmetrize_input).eigenvalues


@unnarrowed()
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular value decomposition of each matrix, or without `compute_uv` the values alone.

    With `full_matrices`, `U` and `Vh` are square, and have no derivative unless `a` is square too.
    The columns of `U` have the signs of `eigh`'s. `hermitian` is ignored.
    """
    a, dtype = as_matrices("svd", a, is_square=False)
    u, values, vh = bind(decompositions.svd, a, full=bool(full_matrices and compute_uv))
    values, rank = operand(values, dtypes.real_part(dtype)), values.shape[-1]
    if not compute_uv:
        return values
    phases = _phases(u)
    widths = [(0, 0)] * (a.ndim - 2) + [(0, vh.shape[-2] - rank), (0, 0)]
    vh = vh * pad(adjoint(phases[..., :rank]), widths, constant_values=1)
    return SVDResult(operand(u * phases, dtype), values, operand(vh, dtype))


def svdvals(x: Array, /) -> Array:
    """The singular values of each matrix, in descending order."""
    return svd(x, compute_uv=False)
