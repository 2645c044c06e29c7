"""Linear systems, inverses and determinants."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.scope import FULL_PRECISION, Scope
from staged.ir.tracing import Array, bind, in_scope, type_of
from staged.numpy import _reductions
from staged.numpy._assembling import diagonal
from staged.numpy._complex import conj, from_parts, imag, real
from staged.numpy._creation import eye, ones, zeros_like
from staged.numpy._elementwise import absolute, exp, log, where
from staged.numpy._shapes import moveaxis, reshape
from staged.numpy._special import sign
from staged.ops import elementwise, solving
from staged.ops.operands import broadcast, common_shape, operand, promote


class SlogdetResult(NamedTuple):
    """A determinant is `sign * exp(logabsdet)`."""

    sign: Array
    logabsdet: Array


@contextlib.contextmanager
def unnarrowed() -> Iterator[None]:
    """Outside a trace, it keeps NumPy from warning of what a singular matrix gives."""
    with in_scope(Scope(decision=FULL_PRECISION)), np.errstate(all="ignore"):
        yield


def as_matrices(name: str, a: Array, is_square: bool = True) -> tuple[Array, DType]:
    """`a` in the dtype that it is computed in, and the dtype of the results."""
    (a,) = promote(a, to_float=True)
    sides = [operator.index(size) for size in a.shape[-2:]]
    if len(sides) < 2 or (is_square and sides[0] != sides[1]):
        raise ShapeError(
            f"{name} needs {'square ' * is_square}matrices in the last two axes, got {type_of(a)}"
        )
    return operand(a, dtypes.accumulator(a.dtype)), a.dtype


def _factors(a: Array) -> list[Array]:
    return list(bind(solving.lu, bind(elementwise.stop_gradient, a)))


def _solved(name: str, a: Array, b: Array, solver: Any, has_vectors: bool = False) -> Array:
    """`solver(a, b)`, for a stack of matrices on each side. One matrix is never copied."""
    a, b = promote(a, b, to_float=True)
    (a, dtype), given = as_matrices(name, a), b
    is_vector = b.ndim == 1 or (has_vectors and b.ndim == a.ndim - 1)
    b = operand(b, a.dtype)[..., None] if is_vector else operand(b, a.dtype)
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(
            f"{name} cannot solve {type_of(a)} for {type_of(given)}",
            f"The right side must be a vector of {a.shape[-1]}, or matrices with as many rows.",
        )
    batch = common_shape(name, (a, b), (a.shape[:-2], b.shape[:-2]))
    b = broadcast(b, (*batch, *b.shape[-2:]))
    if a.ndim > 2:
        x = solver(broadcast(a, (*batch, *a.shape[-2:])), b)
    else:
        b = moveaxis(b, -2, 0)
        x = moveaxis(
            reshape(solver(a, reshape(b, (len(b), math.prod(b.shape[1:])))), b.shape), 0, -2
        )
    return operand(x[..., 0] if is_vector else x, dtype)


@unnarrowed()
def solve(a: Array, b: Array) -> Array:
    """The `x` for which `a @ x == b`, by elimination with partial pivoting.

    `b` is one vector, or matrices whose leading axes broadcast with those of `a`.
    """
    return _solved(
        "solve", a, b, lambda a, b: bind(solving.solve, a, *_factors(a)[:2], b, transposed=False)
    )


@unnarrowed()
def inv(a: Array) -> Array:
    """The inverse of each matrix. `solve` is quicker and more accurate than multiplying by it."""
    wide, dtype = as_matrices("inv", a)
    return operand(solve(wide, eye(wide.shape[-1], dtype=wide.dtype)), dtype)


@unnarrowed()
def solve_triangular(
    a: Array, b: Array, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False,
    overwrite_b: bool = False, debug: Any = None, check_finite: bool = True,
) -> Array:  # fmt: skip
    """`solve` for the upper or `lower` triangle of `a`, as in `jax.scipy.linalg`.

    `trans` is 0 or "N" for that triangle, 1 or "T" for its transpose, and 2 or "C" for its
    conjugate transpose. `b` holds vectors if it has one axis fewer than `a`. The last three options
    are ignored.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(
            f"unknown trans {trans!r}", "The choices are 0, 1, 2, 'N', 'T' and 'C'."
        )
    is_turned = trans not in (0, "N")

    def solver(a: Array, b: Array) -> Array:
        a = conj(a) if trans in (2, "C") else a
        return solving.solve_triangle(
            a.mT if is_turned else a, b, bool(lower) != is_turned, bool(unit_diagonal)
        )

    return _solved("solve_triangular", a, b, solver, has_vectors=True)


def cho_solve(
    c_and_lower: tuple[Array, bool], b: Array, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """`solve`, given the matrix's Cholesky factor and whether that is the lower one."""
    factor, lower = c_and_lower
    halfway = solve_triangular(factor, b, "N" if lower else "C", lower)
    return solve_triangular(factor, halfway, "C" if lower else "N", lower)


def _by_cofactors(rows: list[list[Array]]) -> Array:
    if len(rows) == 1:
        return rows[0][0]
    minors = ([row[:at] + row[at + 1 :] for row in rows[1:]] for at in range(len(rows)))
    first, second, *third = (
        x * _by_cofactors(minor) for x, minor in zip(rows[0], minors, strict=True)
    )
    return sum(third, first - second)


@unnarrowed()
def det(a: Array) -> Array:
    """The determinant of each matrix. Its derivative is right for a singular one too."""
    a, dtype = as_matrices("det", a)
    if (size := a.shape[-1]) == 0:
        return ones(a.shape[:-2], dtype)
    if size <= 3:  # Without a division, small integers give the exact result.
        return operand(
            _by_cofactors([[a[..., i, j] for j in range(size)] for i in range(size)]), dtype
        )
    factors, order, parity = _factors(a)
    pivots = diagonal(factors, 0, -2, -1)
    value = where(_reductions.any(pivots == 0, -1), 0, parity * _reductions.prod(pivots, -1))
    return operand(bind(solving.determinant, a, factors, order, parity, value, log=False), dtype)


@unnarrowed()
def slogdet(a: Array, *, method: str | None = None) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its size, which does not overflow.

    A singular matrix gives 0 and -inf. `method` is ignored.
    """
    a, dtype = as_matrices("slogdet", a)
    factors, order, parity = _factors(a)
    pivots = diagonal(factors, 0, -2, -1)
    is_singular = _reductions.any(pivots == 0, -1)
    signs = where(is_singular, 0, parity * _reductions.prod(sign(pivots), -1))
    size = where(is_singular, -math.inf, _reductions.sum(log(absolute(pivots)), -1))
    logarithm = bind(
        solving.determinant, a, factors, order, parity, operand(size, a.dtype), log=True
    )
    if dtypes.is_complex(
        dtype
    ):  # The imaginary part is 0, and carries the derivative of the phase.
        signs = signs * exp(from_parts(zeros_like(size), imag(logarithm)))
    return SlogdetResult(operand(signs, dtype), operand(real(logarithm), dtypes.real_part(dtype)))
