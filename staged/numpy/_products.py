"""Matrix products. Those of float16 and bfloat16 arrays accumulate in float32."""

from __future__ import annotations

import math
from typing import Any

from staged.errors import ShapeError
from staged.ir import dtypes
from staged.ir.tracing import Array, bind, name_arguments, type_of
from staged.numpy._complex import conj
from staged.numpy._elementwise import multiply
from staged.numpy._shapes import expand_dims, moveaxis, ravel, reshape, squeeze
from staged.ops import contractions
from staged.ops.operands import (
    as_axes,
    as_integer,
    broadcast,
    common_shape,
    is_several,
    operand,
    promote,
)


def contract(lhs: Array, rhs: Array, batch: int, dtype: Any = None) -> Array:
    dtype = lhs.dtype if dtype is None else dtype
    if dtype == dtypes.BOOL:
        lhs, rhs = operand(lhs, dtypes.INT32), operand(rhs, dtypes.INT32)
    return operand(bind(contractions.dot, lhs, rhs, batch=batch), dtype)


def in_preferred_dtype(arrays: list[Array], dtype: Any) -> list[Array]:
    return arrays if dtype is None else [operand(x, dtypes.canonical(dtype)) for x in arrays]


def _check_contractible(name: str, a: Array, b: Array) -> None:
    cause = f"{name} cannot contract {type_of(a)} with {type_of(b)}"
    if not a.ndim or not b.ndim:
        raise ShapeError(cause, "A scalar has no axis to contract. Multiply with *.")
    depth = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != depth:
        which = "first" if b.ndim <= 2 else "second to last"
        error = ShapeError(
            f"{cause}: {a.shape[-1]} != {depth}",
            f"The right operand's {which} axis must be {a.shape[-1]}.",
        )
        raise name_arguments(error, (a, b))


def matmul(
    a: Array, b: Array, /, *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """`a @ b`: [..., n, k] with [..., k, m] gives [..., n, m], and the leading axes broadcast.

    A vector counts as a row on the left and as a column on the right, and that axis is dropped. The
    result has the operands' promoted dtype, or `preferred_element_type`, in which the product is
    then taken. float16 and bfloat16 accumulate in float32. JAX's `precision` is ignored.
    """
    a, b = promote(a, b)
    dtype = a.dtype if preferred_element_type is None else dtypes.canonical(preferred_element_type)
    # Narrow floats already accumulate in float32, so widening them would only double the weights.
    if dtype != dtypes.FLOAT32 or not dtypes.is_narrow(a.dtype):
        a, b = in_preferred_dtype([a, b], dtype)
    _check_contractible("matmul", a, b)
    if b.ndim <= 2:
        return contract(a, b, 0, dtype)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b, preferred_element_type=dtype), -2)
    batch = common_shape("matmul", (a, b), (a.shape[:-2], b.shape[:-2]))
    a, b = (broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return contract(a, b, len(batch), dtype)


def dot(
    a: Array, b: Array, /, *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """Contracts the last axis of `a` with the second to last, or only, axis of `b`.

    The result has the other axes of `a` and then those of `b`: unlike in `matmul`, none broadcast.
    A scalar just multiplies. The operands are converted to `preferred_element_type` if it is given,
    and JAX's `precision` is ignored.
    """
    a, b = in_preferred_dtype(promote(a, b), preferred_element_type)
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    _check_contractible("dot", a, b)
    return contract(a, moveaxis(b, max(b.ndim - 2, 0), 0), 0)


def tensordot(a: Array, b: Array, /, axes: Any = 2) -> Array:
    """Contracts the last `axes` axes of `a` with the first `axes` of `b`.

    `axes` may instead be a pair: the axes of `a`, and those of `b` that they meet. The result has
    the other axes of `a` and then those of `b`.
    """
    a, b = promote(a, b)
    left, right = axes if is_several(axes) else (range(-as_integer(axes, "axes"), 0), range(axes))
    left, right = as_axes(left, a.ndim), as_axes(right, b.ndim)
    sizes = [a.shape[axis] for axis in left]
    if sizes != [b.shape[axis] for axis in right]:
        raise ShapeError(
            f"tensordot cannot contract axes {left} of {type_of(a)} with {right} of {type_of(b)}"
        )
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    depth = math.prod(sizes)
    a = reshape(a, (*a.shape[: a.ndim - len(left)], depth))
    return contract(a, reshape(b, (depth, *b.shape[len(right) :])), 0)


def inner(a: Array, b: Array, /) -> Array:
    """Contracts the last axes of `a` and `b`, and keeps the others. A scalar just multiplies."""
    a, b = promote(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else multiply(a, b)


def vdot(a: Array, b: Array, /) -> Array:
    """The inner product of two arrays of equal size, both flattened. `a` is conjugated."""
    return matmul(conj(ravel(a)), ravel(b))


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """Inner products along `axis`, broadcasting over the others. `x1` is conjugated."""
    a, b = (moveaxis(x, axis, -1) for x in promote(x1, x2))
    return squeeze(matmul(expand_dims(conj(a), -2), expand_dims(b, -1)), (-2, -1))


def outer(a: Array, b: Array, /) -> Array:
    """Each element of `a` times each of `b`, as [a.size, b.size]. Both are flattened first."""
    a, b = promote(a, b)
    return multiply(expand_dims(ravel(a), 1), ravel(b))


def kron(a: Array, b: Array, /) -> Array:
    """The Kronecker product: a block `a[i, j] * b` in place of each element of `a`, in any rank."""
    a, b = promote(a, b)
    rank = max(a.ndim, b.ndim)
    a, b = (expand_dims(x, range(rank - x.ndim)) for x in (a, b))
    blocks = multiply(expand_dims(a, range(1, 2 * rank, 2)), expand_dims(b, range(0, 2 * rank, 2)))
    return reshape(blocks, [n * m for n, m in zip(a.shape, b.shape, strict=True)])
