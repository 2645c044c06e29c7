"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.sizes import least
from staged.ir.tracing import Array
from staged.numpy import _elementwise as _math
from staged.numpy import _reductions
from staged.numpy._decompositions import svdvals
from staged.numpy._shapes import expand_dims, moveaxis, squeeze
from staged.ops.complex_parts import squared_modulus
from staged.ops.operands import as_axes, operand, widened


def _extreme(sizes: Array, ord: float, axis: Any, keepdims: bool) -> Array:
    if ord > 0:
        return _reductions.max(
            sizes, axis, keepdims=keepdims, initial=None if least(sizes.size) > 0 else 0
        )
    return _reductions.min(sizes, axis, keepdims=keepdims)


def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` along one axis, several, or by default all.

    `ord=inf` gives the largest magnitude, `-inf` the smallest, and 0 the number of nonzero
    elements. The dtypes are those of `mean`.
    """
    x, dtype = widened(x)
    x = _math.absolute(x) if dtypes.is_complex(dtype) and ord != 2 else x
    if not isinstance(ord, int | float):
        raise ArgumentError(f"a vector norm's order must be a number, got {ord!r}")
    if math.isinf(ord):
        result = _extreme(_math.absolute(x), ord, axis, keepdims)
    elif ord == 2:
        result = _math.sqrt(_reductions.sum(squared_modulus(x), axis, keepdims=keepdims))
    else:
        terms = _math.not_equal(x, 0) if ord == 0 else _math.power(_math.absolute(x), ord)
        result = _math.power(
            _reductions.sum(terms, axis, x.dtype, keepdims=keepdims), 1 / (ord or 1)
        )
    return operand(result, dtypes.real_part(dtype))


def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """`vector_norm` if `axis` is one axis, and `matrix_norm` if it is two.

    `axis=None` stands for all the axes. With `ord=None` it is the root of the sum of squares, over
    any number of them.
    """
    x = operand(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(f"a norm of order {ord!r} needs one axis or two, got {len(axes)}")
    if ord in (2, -2, "nuc"):
        values = svdvals(moveaxis(x, axes, (-2, -1)))
        result = _reductions.sum(values, -1) if ord == "nuc" else _extreme(values, ord, -1, False)
        return expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(
            f"the matrix norm {ord!r} is not supported",
            "The orders are 'fro', 'nuc', 1, -1, 2, -2, inf and -inf.",
        )
    summed, other = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = _extreme(sums, ord, other, keepdims=True)
    return result if keepdims else squeeze(result, axes)


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """A norm of each matrix in the last two axes.

    "fro" is the root of the sum of squares. 1 and -1 are the largest and the smallest sum of a
    column's magnitudes, and inf and -inf those of a row's. 2 and -2 are the largest and the
    smallest singular value, and "nuc" is their sum.
    """
    return norm(x, ord, (-2, -1), keepdims)
