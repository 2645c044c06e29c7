"""Lets an importer hand over weights that its file has quantised already."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from staged.ir.dtypes import FLOAT32
from staged.ir.scope import Decision, Scope
from staged.ir.tracing import Array, bind, enter_scope, leave_scope
from staged.ops.quantised import coded


def with_codes(weights: Array, codes: Array, scales: Array, zero: Array, bits: int) -> Array:
    """`weights`, which a product that has them on its right then reads as integers.

    weights: float32 [depth, columns], equal to `(codes - zero) * scales` up to that depth.
    codes: uint8 [groups, length, columns], with `bits` bits each, 4 or 8.
    scales, zero: [groups, columns]. `zero` is uint8, and may be a scalar.
    """
    return bind(coded, weights, codes, scales, zero, bits=bits)


@contextmanager
def in_int8(reason: str) -> Iterator[None]:
    """The products within it are quantised, as under `precision="int8"`."""
    enter_scope(Scope(decision=Decision(FLOAT32, reason, bits=8)))
    try:
        yield
    finally:
        leave_scope()
