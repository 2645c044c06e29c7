"""Lets an importer hand over what its file has quantised or narrowed already."""

from __future__ import annotations

from contextlib import AbstractContextManager

from staged.ir.dtypes import FLOAT32, DType
from staged.ir.scope import AS_STORED, ROUNDED_AS_STORED, Decision, Scope
from staged.ir.tracing import Array, bind, in_scope
from staged.ops import elementwise
from staged.ops.operands import operand
from staged.ops.quantised import coded


def with_codes(weights: Array, codes: Array, scales: Array, zero: Array, bits: int) -> Array:
    """`weights`, which a product that has them on its right then reads as integers.

    weights: float32 [depth, columns], equal to `(codes - zero) * scales` up to that depth.
    codes: uint8 [groups, length, columns], with `bits` bits each, 4 or 8.
    scales, zero: [groups, columns]. `zero` is uint8, and may be a scalar.
    """
    return bind(coded, weights, codes, scales, zero, bits=bits)


def in_int8(reason: str) -> AbstractContextManager[None]:
    """The products within it are quantised, as under `precision="int8"`."""
    return in_scope(Scope(decision=Decision(FLOAT32, reason, bits=8)))


def in_stored_dtype(dtype: DType) -> AbstractContextManager[None]:
    """The float32 products within it are narrowed to `dtype` and guarded, under any precision."""
    return in_scope(Scope(decision=Decision(dtype, AS_STORED)))


def watched(x: Array, dtype: DType) -> Array:
    """`x`, which is float32 and about to be rounded. It is an alarm if `dtype` cannot hold it."""
    one = operand(1, FLOAT32)
    with in_scope(Scope(decision=Decision(dtype, ROUNDED_AS_STORED, watches_result=True))):
        return bind(elementwise.mul, x, one)
