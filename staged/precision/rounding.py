"""Rounds weights to integers. It runs in the prepare graph, and needs no samples."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from staged.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8, NDArray
from staged.ir.primitive import Kind, Primitive
from staged.ir.sizes import round_up
from staged.ir.tensor_type import TensorType
from staged.ops.quantised import hadamard

#: The least magnitude that a scale is made for, so that the scale and its inverse are normal.
SMALLEST_PEAK = 2.0**-118
#: How many 4-bit weights share a scale. Every rotated depth is padded to a multiple of it too.
GROUP = 32
_WIDE_ROTATION = 128
#: Where a group's extreme weight is tried, in steps below 0. Past 8 of 4 bits it is clipped.
_REACHES = {4: (7.0, 7.5, 8.0, 8.5), 8: (127.0,)}
#: Beside a largest weight of 127, a group this small would have a scale that float16 cannot hold.
_NEGLIGIBLE = 2.0**-16
_AT_ONCE = 1 << 16  # Elements, so that all the passes over them stay in the cache.


class Format(NamedTuple):
    """How a column of weights is stored. It always has a float32 scale."""

    bits: int
    #: Its length once it is padded.
    depth: int
    #: The size of the blocks that are rotated before rounding. 1 for none.
    rotation: int = 1
    #: If not 0, each run of this length has a float16 scale too, and codes are unsigned.
    group: int = 0

    @property
    def zero(self) -> int:
        """The code that stands for 0."""
        return 1 << self.bits - 1 if self.group else 0

    def __repr__(self) -> str:
        return (
            f"int{self.bits} x {self.depth}, rotated by {self.rotation}, in groups of {self.group}"
        )


def format_for(bits: int, depth: int, is_table: bool = False) -> Format:
    """The format of a product's weights, whose other operand is then rotated and grouped alike.

    A rotation spreads an outlier over its block. From `_WIDE_ROTATION` that is enough for one scale
    to serve a whole row, so that sums stay in int32. Smaller blocks each get their own, except in
    a table, where those would be held twice.
    """
    if bits == 4:
        return Format(4, round_up(depth, GROUP), group=GROUP)
    if depth < GROUP:
        return Format(8, depth)
    padded = round_up(depth, GROUP)
    size = math.gcd(padded, _WIDE_ROTATION)
    is_one_run = is_table or size == min(padded, _WIDE_ROTATION)
    return Format(8, padded, size, 0 if is_one_run else size)


@functools.cache
def signs(size: int) -> NDArray:
    """What a block is multiplied by before it is rotated.

    Without signs, an offset that is common to the block would gather in one element. These are a
    bent function's, which the rotation spreads evenly. Dividing by `size` prevents overflow.
    """
    bits = np.arange(size)[:, None] >> np.arange(size.bit_length() + 1) & 1
    parity = (bits[:, :-1:2] * bits[:, 1::2]).sum(1) % 2
    return np.asarray((1 - 2 * parity) / size, FLOAT32)


@functools.cache
def _rotation(size: int) -> NDArray:
    return np.asarray(hadamard.evaluate(np.diag(signs(size)), size))


def _inner(a: NDArray, b: NDArray) -> NDArray:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def _codes(rows: NDArray, form: Format) -> list[NDArray]:
    """The codes, and any groups' scales, of rows whose largest magnitude is 127."""
    if not form.group:
        return [np.rint(rows)]
    x = np.ascontiguousarray(rows.reshape(-1, form.group).T)
    low, high = x.min(0), x.max(0)
    extreme = np.where(high > -low, high, low)
    unit = np.where(np.abs(extreme) > _NEGLIGIBLE, -1 / extreme, 0)

    def rounded(factor: NDArray) -> NDArray:
        codes = x * factor
        return np.asarray(np.rint(codes.clip(-form.zero, form.zero - 1, out=codes), out=codes))

    def explained(codes: NDArray) -> NDArray:
        return np.asarray(_inner(codes, x) ** 2 / np.maximum(_inner(codes, codes), 1))

    reaches = np.array(_REACHES[form.bits], FLOAT32)
    best = np.argmax([explained(rounded(unit * n)) for n in reaches], 0) if reaches[1:].size else 0
    codes = rounded(unit * reaches[best])
    # Not the scale of least squares, which shrinks every layer's results a little.
    scales = np.where(unit == 0, 0, _inner(x, x) / _inner(codes, x))
    return [(codes + form.zero).T.reshape(rows.shape), scales.reshape(len(rows), -1)]


def _types(weights: TensorType, form: Format) -> list[TensorType]:
    rows = weights.shape[:-1]
    types = [
        TensorType(rows, FLOAT32),
        TensorType((*rows, form.depth), UINT8 if form.group else INT8),
    ]
    return [*types, TensorType((*rows, form.depth // form.group), FLOAT16)] if form.group else types


def _rounded(weights: NDArray, form: Format) -> list[NDArray]:
    types = _types(TensorType(weights.shape, weights.dtype), form)
    results = [np.empty(type.shape, type.dtype) for type in types]
    step, size = max(_AT_ONCE // form.depth, 1), form.rotation
    for matrix in np.ndindex(weights.shape[:-2]):
        for start in range(0, weights.shape[-2], step):
            part = *matrix, slice(start, start + step)
            rows = np.zeros((len(weights[part]), form.depth), FLOAT32)
            rows[:, : weights.shape[-1]] = weights[part]
            if size > 1:
                rows = (rows.reshape(-1, size) @ _rotation(size)).reshape(rows.shape)
            peaks = np.abs(rows).max(1, keepdims=True)
            # A row with a NaN or an infinity keeps that in its scale, and gets the codes of 0.
            is_finite = np.isfinite(peaks)
            rows[~is_finite[:, 0]] = 0
            usable = np.where(is_finite, np.maximum(peaks, SMALLEST_PEAK), 1)
            scales = np.where(is_finite & (peaks > 0), usable, peaks) / 127
            found = [scales[:, 0], *_codes(rows * (127 / usable), form)]
            for result, values in zip(results, found, strict=True):
                result[part] = values
    return results


#: round_weights(float32 [..., columns, depth]) -> in the format `form`, each column's scale, its
#: codes, and any scales of its groups, which multiply the column's.
round_weights = Primitive(
    "round_weights",
    Kind.REDUCTION,
    lambda weights, form: _types(weights, Format(*form)),
    lambda weights, form: _rounded(weights, Format(*form)),
    several_results=True,
)
