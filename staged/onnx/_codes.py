"""Tensors that are known to be integers times scales, and products that work on those integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, bind_constant, constant_value, most, varies, with_codes

#: Past this, a sum of products of two differences of bytes could overflow int32.
_DEEPEST = 2**15


def simplest(zero: Array) -> Array:
    """Zero points as None if they are known to be 0, and as one if they are known to be equal."""
    known = None if zero is None or not zero.size else constant_value(zero)
    if known is None or (known != known.flat[0]).any():
        return zero
    return known.flat[0] if known.flat[0] else None


def centred(codes: Array, zero: Array) -> Array:
    """`codes - zero` in int32, in the form that lowering runs on the bytes themselves."""
    steps, zero = snp.astype(codes, snp.int32), simplest(zero)
    return steps if zero is None else snp.subtract(steps, snp.astype(zero, snp.int32))


@dataclass(frozen=True)
class Dequantised:
    """What `DequantizeLinear` gives. Products use its integers, and other ops only `real`."""

    real: Array
    codes: Array
    #: As the file has them: one for all, or one for each place or block along `axis`.
    scale: Array
    zero: Array
    axis: int
    block_size: int
    #: How many bits a code has in the file. Those of 4 are held in bytes here.
    bits: int

    def transposed(self) -> Dequantised:
        real, codes, scale, zero = (
            x if x is None else snp.transpose(x)
            for x in (self.real, self.codes, self.scale, self.zero)
        )
        return Dequantised(
            real, codes, scale, zero, self.real.ndim - 1 - self.axis, self.block_size, self.bits
        )

    def factors(self, *free: int) -> tuple[Array, Array] | None:
        """Its int32 steps and its scales, if those are bytes and these vary only along `free`."""
        rank = self.codes.ndim
        is_one = self.scale.size == 1
        if (
            self.codes.dtype.itemsize > 1
            or self.block_size
            or not (is_one or self.axis - rank in free)
        ):
            return None
        shape = () if is_one else (-1,) + (1,) * (rank - 1 - self.axis)
        zero = None if self.zero is None else snp.reshape(self.zero, shape)
        return centred(self.codes, zero), snp.astype(snp.reshape(self.scale, shape), snp.float32)

    def as_weights(self) -> Array:
        """`real`, marked so that a product with it on the right can use its integers."""
        codes, size = self.codes, self.block_size
        if codes.ndim != 2 or varies(*codes.shape):
            return self.real
        is_by_column = self.scale.size == 1 or (self.axis == 0) == bool(size)
        if codes.dtype.itemsize > 1 or not (is_by_column and codes.size):
            return self.real
        (depth, columns), size = codes.shape, size or min(codes.shape[0], 256)
        groups, bits = -(-depth // size), self.bits

        def unsigned(x: Array) -> Array:
            offset = 0 if codes.dtype.kind == "u" else 1 << bits - 1
            return snp.astype(snp.add(snp.astype(x, snp.int16), offset), snp.uint8)

        def by_group(x: Array) -> Array:
            return snp.broadcast_to(x, (groups, columns))

        zero = simplest(self.zero)
        zero = unsigned(bind_constant(np.zeros((), codes.dtype)) if zero is None else zero)
        padded = snp.pad(unsigned(codes), ((0, groups * size - depth), (0, 0)))
        grouped = snp.reshape(padded, (groups, size, columns))
        return with_codes(
            self.real, grouped, by_group(self.scale), by_group(zero) if zero.ndim else zero, bits
        )


def real(value: Any) -> Any:
    return value.real if isinstance(value, Dequantised) else value


def integer_operands(
    a: Any, b: Any, free: tuple[tuple[int, ...], tuple[int, ...]], depth: int
) -> tuple[Array, Array, Array, Array] | None:
    """Both operands' steps and then their scales, if a product can be taken of the integers.

    `free` has each operand's axes, counted from its end, along which the scales may vary.
    """
    if not (isinstance(a, Dequantised) and isinstance(b, Dequantised)) or most(depth) > _DEEPEST:
        return None
    left, right = a.factors(*free[0]), b.factors(*free[1])
    return (left[0], right[0], left[1], right[1]) if left and right else None


def rescaled(total: Array, left: Array, right: Array) -> Array:
    return snp.multiply(snp.astype(total, snp.float32), snp.multiply(left, right))
