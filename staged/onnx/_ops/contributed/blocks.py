"""Weights that are quantised in blocks."""

from __future__ import annotations

import contextlib

import numpy as np

import staged.numpy as snp
from staged.errors import UnsupportedError
from staged.frontend import Array, bind_constant, in_int8, with_codes
from staged.onnx._table import choice, op

_IN_INT8 = 4  # The `accuracy_level` that lets the other operand be rounded to 8 bits.


def _unpacked(packed: Array, rows: int, count: int, bits: int) -> Array:
    """The first `count` codes of each row. A row starts on a new byte, with its lowest bits."""
    packed = snp.reshape(packed, (rows, -1, 1))
    shifted = snp.right_shift(packed, np.arange(0, 8, bits, dtype=np.uint8))
    return snp.reshape(snp.bitwise_and(shifted, np.uint8(2**bits - 1)), (rows, -1))[:, :count]


@op("com.microsoft.MatMulNBits", widens=True)
def _matmul_in_blocks(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array = None,
    groups_of_rows: Array = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Array:
    if groups_of_rows is not None:
        raise UnsupportedError("MatMulNBits with g_idx is not supported")
    held_in, groups = choice("bits", bits, {2: 4, 4: 4, 8: 8}), -(-K // block_size)
    codes = snp.reshape(
        snp.transpose(_unpacked(b, N, groups * block_size, bits)), (groups, block_size, N)
    )
    scales = snp.transpose(snp.reshape(scales, (N, groups)))
    if zeros is None:
        zero = bind_constant(np.array(1 << bits - 1, np.uint8))
    else:
        is_packed = zeros.dtype == snp.uint8
        zero = snp.transpose(
            _unpacked(zeros, N, groups, bits) if is_packed else snp.reshape(zeros, (N, groups))
        )
    offsets = snp.astype(zero[:, None] if zero.ndim else zero, snp.float32)
    steps = snp.subtract(snp.astype(codes, snp.float32), offsets)
    weights = snp.reshape(snp.multiply(steps, scales[:, None]), (groups * block_size, N))[:K]
    if zero.dtype == snp.uint8:  # A zero point with a fraction leaves no integers to multiply.
        weights = with_codes(weights, codes, scales, zero, held_in)
    is_rounded = accuracy_level == _IN_INT8
    with in_int8("the file's accuracy_level") if is_rounded else contextlib.nullcontext():
        product = snp.matmul(a, weights)
    return product if bias is None else snp.add(product, bias)
