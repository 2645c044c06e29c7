"""Sorts of any dtype and length, from a kernel that sorts short lines of integers.

Values become integer keys in the same order. An `argsort` puts each position in the low half of its
key, which also makes it stable. A long line is sorted in blocks, which are then merged in pairs of
runs. Each block of a merge finds its own inputs by a search, so all blocks are independent.
"""

from __future__ import annotations

import math

import numpy as np

import staged.numpy as snp
from staged.ir import dtypes
from staged.ir.dtypes import INT32, INT64, DType
from staged.ir.sizes import ceil_div, doublings, most, varies
from staged.ir.tracing import Array, bind
from staged.lower.algorithms.lines import Lines, network
from staged.lower.algorithms.loops import only_if, repeat
from staged.ops import indexing, views
from staged.ops.runs import Run

#: A merge costs the logarithm of this for each element, and a search for each block.
_LARGEST_BLOCK = 2048


def sort(lines: Lines, x: Array, descending: bool) -> Array:
    if most(x.shape[-1]) <= 1:
        return x
    keys = _sorted(lines, ~_keys(x) if descending else _keys(x))
    values = _values(~keys if descending else keys, x.dtype)
    if not dtypes.is_float(x.dtype):
        return values
    bits = _bits(x)

    def with_signs_of_zeros(values: Array) -> Array:
        is_zero, count = bits << 1 == 0, x.ndim - 1
        first = (_keys(x) > 0 if descending else _keys(x) < 0).sum(-1, keepdims=True)
        places = snp.where(is_zero, first + snp.cumsum(is_zero, -1) - 1, -1)
        return bind(
            indexing.scatter, values, places, x, axis=count, batch=count, combiner=None, unique=True
        )

    # 0.0 and -0.0 are equal, and so must keep their order, but their key cannot tell them apart.
    return only_if(bits.min() == np.iinfo(bits.dtype).min, with_signs_of_zeros, values)


def argsort(lines: Lines, x: Array, descending: bool) -> Array:
    positions = snp.arange(x.shape[-1])
    if most(x.shape[-1]) <= 1:
        return snp.broadcast_to(positions, x.shape)

    def by(keys: Array) -> Array:
        return _sorted(lines, keys.astype(INT64) << 32 | positions).astype(INT32)

    keys = _keys(x)
    if dtypes.is_float(x.dtype):
        keys = snp.minimum(keys, _infinity(keys.dtype) + 1)  # One NaN is as large as another.
    keys = ~keys if descending else keys
    if keys.dtype == INT32:
        return by(keys)
    order = by(keys.astype(INT32) ^ -(2**31))
    return _picked(order, by(_picked(keys, order) >> 32))


def _picked(x: Array, positions: Array) -> Array:
    return bind(indexing.take, x, positions, axis=x.ndim - 1, batch=x.ndim - 1)


def _bits(x: Array) -> Array:
    x = x.astype(dtypes.accumulator(x.dtype))
    return bind(views.bitcast, x, dtype=INT64 if x.itemsize == 8 else INT32)


def _infinity(word: DType) -> int:
    return int(np.array(math.inf, f"f{word.itemsize}").view(word))


def _keys(x: Array) -> Array:
    """Signed integers in the order of `x`. Floats are never compared, as a GPU may flush them."""
    info = np.iinfo(INT64 if x.itemsize == 8 else INT32)
    if not dtypes.is_float(x.dtype):
        keys = x.astype(info.dtype)
        return keys ^ info.min if x.dtype.kind == "u" else keys
    size = (bits := _bits(x)) & info.max
    return snp.where((bits < 0) & (size <= _infinity(bits.dtype)), -size, size)


def _values(keys: Array, dtype: DType) -> Array:
    sign = np.iinfo(keys.dtype).min
    if not dtypes.is_float(dtype):
        return (keys ^ sign if dtype.kind == "u" else keys).astype(dtype)
    bits = snp.where(keys < 0, -keys | sign, keys)
    return bind(views.bitcast, bits, dtype=dtypes.accumulator(dtype)).astype(dtype)


def _sorted(lines: Lines, keys: Array) -> Array:
    *batch, size = keys.shape
    if most(size) <= lines.sorted:
        return bind(network, keys, is_bitonic=False)
    rows, width = math.prod(batch), min(lines.sorted, _LARGEST_BLOCK)
    count, last = ceil_div(size, width), np.iinfo(keys.dtype).max
    # One more block of the last key lets every window of a merge be read whole.
    keys = snp.pad(
        keys.reshape(rows, size), [(0, 0), (0, (count + 1) * width - size)], constant_values=last
    )
    keys = bind(views.store, keys, reason="padded for a sort").reshape(rows, count + 1, width)
    keys, levels = bind(network, keys, is_bitonic=False), sum(doublings(count))

    def merged(level: Array, keys: Array) -> Array:
        return _merged(keys, width << snp.minimum(level, (2**30 // width).bit_length() - 1), size)

    # With two merges a trip, the second writes where the first read. One too many changes nothing.
    done = 0 if varies(levels) else levels % 2
    (keys,) = repeat(
        ceil_div(levels - done, 2),
        lambda at, keys: [merged(2 * at + done + 1, merged(2 * at + done, keys))],
        merged(0, keys) if done else keys,
    )
    runs = Run.whole(rows), Run.whole(size)
    kept = bind(views.strided_slice, keys.reshape(rows, (count + 1) * width), runs=runs)
    return kept.reshape(*batch, size)


def _merged(blocks: Array, run: Array, size: int) -> Array:
    """Merges each two sorted runs of `run` keys. Only the first `size` keys count."""
    rows, count, width = blocks.shape
    keys, starts = blocks.reshape(rows, count * width), snp.arange(count) * width
    first = snp.minimum(starts & -run & ~run, size)
    middle = first + snp.minimum(run, size - first)
    stop = middle + snp.minimum(run, size - middle)
    # Of the keys before a block, some are the first run's and the rest are the second's.
    before = snp.minimum(starts, stop) - first
    fewest, at_most = snp.maximum(before - (stop - middle), 0), snp.minimum(before, middle - first)
    steps = (most(size) - 1).bit_length()

    def search(at: Array, taken: Array) -> list[Array]:
        more = taken + (1 << steps - 1 - at)
        is_earlier = _picked(keys, first + more - 1) <= _picked(keys, middle + before - more)
        return [snp.where((more <= at_most) & is_earlier, more, taken)]

    (taken,) = repeat(steps, search, snp.broadcast_to(fewest, (rows, count)))
    windows = bind(views.windows, keys, axes=(1,), window=(width,), strides=(1,))

    def following(start: Array, end: Array) -> Array:
        start, left = (bind(views.store, x, reason="a merge's input") for x in (start, end - start))
        window = bind(indexing.take, windows, start, axis=1, batch=1)
        return snp.where(snp.arange(width) < left[..., None], window, np.iinfo(keys.dtype).max)

    # The lesser of a rising line and a falling one holds the least keys of both.
    rising, other = following(first + taken, middle), following(middle + before - taken, stop)
    return bind(network, snp.minimum(rising, other[..., ::-1]), is_bitonic=True)
