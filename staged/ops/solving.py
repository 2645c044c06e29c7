"""Linear systems and determinants, of the matrices in the last two axes.

Operands have equal batch axes, and a dtype of 32 bits or more. A singular matrix gives infinities
and NaN, as it does in LAPACK's substitutions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.primitive import Kind, Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind, not_tracing
from staged.ops.rules import Batched, all_batched

#: Stands in for a pivot of 0 in a determinant's derivative, as a share of the largest element.
_NEARLY_ZERO = 2.0**-60


def of_matrices(
    name: str, infer: Callable[..., Any], evaluate: Callable[..., Any], **rules: Any
) -> Primitive:
    """A compound primitive that takes any batch axes. Its oracle works in 64 bits."""

    def precisely(*arrays: NDArray, **params: Any) -> Any:
        types = primitive.result_types([TensorType(x.shape, x.dtype) for x in arrays], params)
        wide = (
            x.astype(dtypes.in_64_bits(x.dtype)) if dtypes.is_inexact(x.dtype) else x
            for x in arrays
        )
        found = evaluate(*wide, **params)
        if not primitive.several_results:
            return found.astype(types[0].dtype)
        return [x.astype(type.dtype) for x, type in zip(found, types, strict=True)]

    def batching(xp: Any, batched: Batched, *operands: Array, **params: Any) -> Any:
        return bind(primitive, *all_batched(xp, batched, *operands), **params)

    primitive = Primitive(name, Kind.COMPOUND, infer, precisely, **{"batching": batching, **rules})
    return primitive


def _solver(name: str, evaluate: Callable[..., NDArray], **rules: Any) -> Primitive:
    """Its last operand is the right-hand sides, and the others describe the matrix."""

    def batching(xp: Any, batched: Batched, *operands: Array, **params: Any) -> Array:
        if any(batched[:-1]):
            return bind(primitive, *all_batched(xp, batched, *operands), **params)
        sides = xp.moveaxis(operands[-1], 0, -2)  # More columns, for one matrix.
        merged = sides.reshape(*sides.shape[:-2], sides.shape[-2] * sides.shape[-1])
        found = bind(primitive, *operands[:-1], merged, **params)
        return xp.moveaxis(found.reshape(sides.shape), -2, 0)

    primitive = of_matrices(
        name, lambda *types, **_: types[-1], evaluate, batching=batching, **rules
    )
    return primitive


# substitute(a, b): the x for which tril(a) @ x = b. With `unit`, the diagonal is taken as ones.


def _substitute(a: NDArray, b: NDArray, unit: bool) -> NDArray:
    x = b.copy()
    for at in range(a.shape[-1]):
        x[..., at, :] -= (a[..., at : at + 1, :at] @ x[..., :at, :])[..., 0, :]
        x[..., at, :] /= 1 if unit else a[..., at, at, None]
    return x


def solve_triangle(a: Array, b: Array, lower: bool, unit: bool = False) -> Array:
    """The solution for one triangle of `a`. An upper one is a lower one in reverse order."""
    if lower:
        return bind(substitute, a, b, unit=unit)
    return bind(substitute, a[..., ::-1, ::-1], b[..., ::-1, :], unit=unit)[..., ::-1, :]


def _substitute_derivative(
    xp: Any, at: int, t: Array, x: Array, a: Array, b: Array, unit: bool
) -> Array:
    return solve_triangle(a, t if at else -(xp.tril(t, -unit) @ x), True, unit)


def _substitute_pullback(
    xp: Any, at: int, t: Array, x: Array, a: Array, b: Array, unit: bool
) -> Array:
    of_b = solve_triangle(a.mT, t, False, unit)
    return of_b if at else -xp.tril(of_b @ x.mT, -unit)


substitute = _solver(
    "substitute", _substitute, derivative=_substitute_derivative, pullback=_substitute_pullback
)


# lu(a) -> (factors, order, sign): a[order] = L @ U, with U and the rest of L in `factors`, and the
# sign of that permutation. It has no derivative: what is computed from it has its own.


def _lu_type(a: TensorType) -> list[TensorType]:
    return [a, TensorType(a.shape[:-1], dtypes.INT32), TensorType(a.shape[:-2], a.dtype)]


def _lu(a: NDArray) -> list[NDArray]:
    order, sign = np.indices(a.shape[:-1])[-1], np.ones(a.shape[:-2])
    members = tuple(np.indices(a.shape[:-2]))
    for at in range(a.shape[-1]):
        a[..., at:, at] -= (a[..., at:, :at] @ a[..., :at, at, None])[..., 0]
        best = at + np.abs(a[..., at:, at]).argmax(-1)
        for x in a, order:
            x[*members, at], x[*members, best] = x[*members, best].copy(), x[*members, at].copy()
        sign, pivot = np.where(best == at, sign, -sign), a[..., at, at, None]
        a[..., at + 1 :, at] /= np.where(pivot == 0, 1, pivot)
        a[..., at, at + 1 :] -= (a[..., at, None, :at] @ a[..., :at, at + 1 :])[..., 0, :]
    return [a, order, sign]


lu = of_matrices("lu", _lu_type, _lu, several_results=True)


# solve(a, factors, order, b): the x for which a @ x = b, or with `transposed` a.mT @ x = b. Only
# its derivatives read `a`.


def solve_by_factors(xp: Any, factors: Array, order: Array, b: Array, transposed: bool) -> Array:
    if not transposed:
        b = xp.take_along_axis(b, order[..., None], -2)
        return solve_triangle(factors, solve_triangle(factors, b, True, unit=True), False)
    x = solve_triangle(factors.mT, solve_triangle(factors.mT, b, True), False, unit=True)
    return xp.take_along_axis(x, xp.argsort(order)[..., None], -2)


def _solve(a: NDArray, factors: NDArray, order: NDArray, b: NDArray, transposed: bool) -> Any:
    with not_tracing():
        return solve_by_factors(np, factors, order, b, transposed)


def _solve_derivative(
    xp: Any, at: int, t: Array, x: Array, *given: Array, transposed: bool
) -> Array:
    side = t if at else -((t.mT if transposed else t) @ x)
    return bind(solve, *given[:-1], side, transposed=transposed) if at in (0, 3) else None


def _solve_pullback(xp: Any, at: int, t: Array, x: Array, *given: Array, transposed: bool) -> Array:
    of_b = bind(solve, *given[:-1], t, transposed=not transposed)
    return of_b if at == 3 else None if at else -(x @ of_b.mT if transposed else of_b @ x.mT)


solve = _solver("solve", _solve, derivative=_solve_derivative, pullback=_solve_pullback)


# determinant(a, factors, order, sign, value): `value`, with the derivative of the determinant of
# `a`, or with `log` of its logarithm.


def _determinant_derivative(
    xp: Any, at: int, t: Array, out: Array, a: Array, factors: Array, order: Array, sign: Array,
    value: Array, log: bool,
) -> Array:  # fmt: skip
    if at:
        return None
    on_diagonal = xp.eye(a.shape[-1], dtype=bool)
    if not log:  # The adjugate is continuous, so a nearly singular matrix has nearly the same.
        is_zero = on_diagonal & (factors == 0)
        least = xp.abs(factors).max((-2, -1), keepdims=True) * _NEARLY_ZERO
        factors = xp.where(is_zero, least, factors)
        value = sign * xp.diagonal(factors, 0, -2, -1).prod(-1)
        value = bind(determinant, a, factors, order, sign, value, log=False)
    identity = xp.broadcast_to(on_diagonal.astype(a.dtype), a.shape)
    slopes = bind(solve, a, factors, order, identity, transposed=False).mT
    if not log:
        has_rank = is_zero.sum((-2, -1), keepdims=True) < 2
        slopes = xp.where(has_rank, slopes * value[..., None, None], 0)
    return (slopes * t).sum((-2, -1))


determinant: Primitive = of_matrices(
    "determinant",
    lambda *types, log: types[-1],
    lambda *arrays, log: arrays[-1],
    derivative=_determinant_derivative,
)
