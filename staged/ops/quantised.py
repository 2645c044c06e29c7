"""What quantised products need beyond ordinary integer ones: a rotation, and sums by group."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import ShapeError
from staged.ir import scalar
from staged.ir.dtypes import FLOAT32, FLOAT64, NDArray
from staged.ir.primitive import Element, Kind, Operand, Primitive, Role
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array

_COLUMNS_AT_ONCE = 2048


def _hadamard(x: NDArray, size: int) -> NDArray:
    """Neighbours are combined first. The order is part of the meaning, so that codes agree."""
    blocks = np.ascontiguousarray(x.reshape(-1, size).T)
    for level in range(size.bit_length() - 1):
        first, second = blocks.reshape(size >> level + 1, 2, -1).swapaxes(0, 1)
        blocks = np.stack([first + second, first - second], 1)
    return blocks.reshape(size, -1).T.reshape(x.shape)


def _hadamard_index(element: Element, x: Operand, size: int) -> scalar.Expr:
    return scalar.make("hadamard", x.type.dtype, x.at(element.coords), detail=size)


#: Multiplies each block of `size` along the last axis by Sylvester's matrix of 1 and -1.
hadamard = Primitive(
    "hadamard", Kind.MIXING, lambda x, size: x, _hadamard, _hadamard_index, cost=16
)


def _grouped_type(
    lhs: TensorType, rhs: TensorType, left: TensorType, right: TensorType, *_: TensorType, **__: int
) -> TensorType:
    (batch, rows, groups, length), columns = lhs.shape, rhs.shape[-1]
    wanted = (batch, groups, length, columns), (batch, rows, groups), (batch, groups, columns)
    if (rhs.shape, left.shape, right.shape) != wanted:
        raise ShapeError(f"cannot contract {lhs} with {rhs}, with the scales {left} and {right}")
    return TensorType((batch, rows, columns), FLOAT32)


def _grouped_dot(
    lhs: NDArray, rhs: NDArray, left: NDArray, right: NDArray, zero: NDArray, **_: int
) -> NDArray:
    zero = np.broadcast_to(zero, right.shape)
    (batch, rows, groups, length), columns = lhs.shape, rhs.shape[-1]
    scaled = (lhs * left.astype(FLOAT64)[..., None]).reshape(batch, rows, groups * length)
    result = np.empty((batch, rows, columns), FLOAT32)
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        part = np.s_[..., start : start + _COLUMNS_AT_ONCE]
        weights = (rhs[part] - zero[:, :, None][part].astype(FLOAT64)) * right[:, :, None][part]
        result[part] = scaled @ weights.reshape(batch, groups * length, weights.shape[-1])
    return result


def grouped_factors(
    lhs: TensorType, rhs: TensorType, *_: object, **__: object
) -> list[tuple[int, Role]]:
    return list(zip((*lhs.shape[:2], rhs.shape[-1]), Role, strict=True))


#: grouped_dot(lhs, rhs, left, right, zero): each group's `lhs . (rhs - zero)` is exact in int32.
#: Those are multiplied by `left * right`, and summed in float32. Lowering always replaces it.
#:
#:     lhs    int8  [batch, rows, groups, length]      left         float32 [batch, rows, groups]
#:     rhs    uint8 [batch, groups, length, columns]   right, zero  [batch, groups, columns]
#:
#: `batch` is always 1. `rhs` has `bits` bits, 4 or 8.
#: `right` is of any float dtype. `zero` is uint8, and may be a scalar.
grouped_dot = Primitive(
    "grouped_dot", Kind.CONTRACTION, _grouped_type, _grouped_dot, factors=grouped_factors
)


def _passed_on(xp: Any, at: int, t: Array, *_: Array, **__: int) -> Array:
    return None if at else t


#: coded(weights, codes, scales, zero): the weights, with a promise that they are those integers and
#: scales. `staged.frontend.with_codes` has the shapes. It is dropped after narrowing.
coded = Primitive(
    "coded",
    Kind.ELEMENTWISE,
    lambda weights, *_, bits: weights,
    lambda weights, *_, bits: weights,
    cost=0,
    derivative=_passed_on,
    pullback=_passed_on,
    batching=lambda xp, batched, weights, *_, bits: weights,
)
