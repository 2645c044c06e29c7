"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.sizes import maximum, minimum
from staged.ir.tracing import Array, bind, is_tracing, type_of
from staged.nn._activations import softmax
from staged.ops.calls import composite
from staged.ops.contractions import dot
from staged.ops.control import with_size
from staged.ops.elementwise import band
from staged.ops.operands import as_sizes, broadcast, promote

#: The score of a masked key. It is finite, so that a row of them gives an average and not NaN.
_MASKED = -1e38
#: A key with a higher bias than this outweighs every masked one.
_LOWEST_BIAS = -1e30
_WIDEST_WINDOW = 2**30  # A position plus this is still an int32.


@composite
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Array:
    """For each query and head, the values averaged by `softmax(scale * query . key + bias)`.

    query: [..., T, heads, width], as in JAX.
    key, value: [..., S, heads, width]. They may have fewer heads, a divisor of the query's, each of
        which then serves a run of query heads. `value` may have a width of its own.
    bias, mask: broadcast to [..., heads, T, S]. The mask is boolean, and True where a key takes
        part. A query with no such key gets the mean of all the values, and not NaN.
    scale: `1 / sqrt(width)` by default.
    is_causal: lets query `t` see only the keys up to `t`.
    query_seq_lengths: integers [...]. The results of the queries from there on are 0.
    key_value_seq_lengths: integers [...]. The keys and values from there on are as if absent, so
        they may hold anything, and the time follows the longest length. A length of 0 gives 0.
    local_window_size: `(left, right)`, or one number for both. It lets query `t` see only the keys
        from `t - left` to `t + right`.

    The result is [..., T, heads, the value's width]. The scores are at least float32. A NaN or an
    infinity among the values that `is_causal` or the window hides may or may not reach a result.
    """
    given = key, value
    query, key, value = promote(query, key, value, to_float=True)
    _check_shapes(query, key, value)
    if mask is not None and (mask := snp.asarray(mask)).dtype != dtypes.BOOL:
        raise DTypeError(f"the mask is {type_of(mask)}", "Pass booleans, such as mask != 0.")
    left, right = _window(local_window_size)
    bias = None if bias is None else snp.asarray(bias)
    sight = _Sight(bias, mask, left, 0 if is_causal else right)
    scale = maximum(query.shape[-1], 1) ** -0.5 if scale is None else scale
    if query_seq_lengths is not None:
        sight = replace(sight, queries=_lengths(query_seq_lengths, query, "query_seq_lengths"))
        query = _zeroed_from(sight.queries, query)
    if key_value_seq_lengths is None:
        result = _attend(query, key, value, scale, sight)
    else:
        lengths = _lengths(key_value_seq_lengths, key, "key_value_seq_lengths")
        key, value = map(snp.asarray, given)  # A narrow cache is widened only where it is read.
        result = _attend_to_keys_in_use(query, key, value, scale, replace(sight, keys=lengths))
    return result if sight.queries is None else _zeroed_from(sight.queries, result)


@dataclass(frozen=True)
class _Sight:
    """Which keys each query sees. Lengths are [..., 1, 1, 1], to broadcast as the scores do."""

    bias: Array | None
    mask: Array | None
    #: How many keys before and after its own position, if that is limited.
    left: int | None
    right: int | None
    queries: Array | None = None
    keys: Array | None = None

    def applied(self, scores: Array) -> Array:
        """The scores [..., heads, T, S], biased and masked."""
        own, others = snp.arange(scores.shape[-2])[:, None], snp.arange(scores.shape[-1])
        if self.bias is not None:
            scores = snp.add(scores, snp.astype(self.bias, scores.dtype))
        masks = [] if self.mask is None else [self.mask]
        masks += [] if self.right is None else [others <= (own + self.right if self.right else own)]
        masks += [] if self.left is None else [others >= own - self.left]
        if masks:
            scores = snp.where(functools.reduce(snp.logical_and, masks), scores, _MASKED)
        if self.keys is not None:
            scores = snp.where(others < snp.maximum(self.keys, 1), scores, -math.inf)
        is_limited = any(x is not None for x in (self.left, self.right, self.keys, self.queries))
        if not (is_limited and is_tracing() and scores.size):
            return scores
        ends = self._ends(own, scores.shape[-1])
        return bind(band, scores, *(broadcast(end, scores.shape) for end in ends))

    def _ends(self, own: Array, count: int) -> tuple[Array, Array]:
        """For each query, the first key and the one past the last that can have any weight."""
        every = snp.asarray(count, snp.int32) if self.keys is None else self.keys
        first = snp.zeros((), snp.int32) if self.left is None else own - self.left
        stop = every if self.right is None else snp.minimum(own + (self.right + 1), every)
        if self.mask is not None and self.mask.shape[-1:] not in ((), (1,)):
            keys = snp.arange(count)
            first = snp.maximum(
                first, snp.min(snp.where(self.mask, keys, count), -1, keepdims=True)
            )
            stop = snp.minimum(stop, snp.max(snp.where(self.mask, keys + 1, 0), -1, keepdims=True))
        # A query that sees no key averages them all. It is enough to look at the last in its reach.
        sure = [] if self.left is None and self.mask is None else [first < stop]
        sure += [] if self.mask is None else [_at_key(self.mask, stop - 1)]
        if self.bias is not None:
            sure.append(snp.astype(_at_key(self.bias, stop - 1), snp.float32) > _LOWEST_BIAS)
        for sees_one in sure:
            first, stop = snp.where(sees_one, first, 0), snp.where(sees_one, stop, every)
        if self.queries is None:
            return first, stop
        return snp.where(own < self.queries, first, count), snp.where(own < self.queries, stop, 0)


def _at_key(x: Array, keys: Array) -> Array:
    """What a mask or a bias has at one key for each query."""
    if x.shape[-1:] in ((), (1,)):
        return x
    rank = max(x.ndim, keys.ndim)
    x, keys = (snp.expand_dims(y, range(rank - y.ndim)) for y in (x, keys))
    return snp.take_along_axis(x, keys, -1)


def _attend(query: Array, key: Array, value: Array, scale: Any, sight: _Sight) -> Array:
    query, key, value = (snp.swapaxes(x, -2, -3) for x in (query, key, value))
    sharing = query.shape[-3] // key.shape[-3]
    if not sharing:
        key, value, sharing = key[..., :0, :, :], value[..., :0, :, :], 1

    # Query heads that share a key head become further rows of one product, so nothing is copied.
    def grouped(x: Array) -> Array:
        *batch, heads, rows, width = x.shape
        return snp.reshape(x, (*batch, heads // sharing, sharing * rows, width))

    def ungrouped(x: Array) -> Array:
        *batch, heads, rows, width = x.shape
        return snp.reshape(x, (*batch, heads * sharing, rows // sharing, width))

    # The scores stay in the accumulator's dtype: they overflow float16 long before the result.
    scores = bind(dot, grouped(query), snp.swapaxes(key, -1, -2), batch=query.ndim - 2)
    scores = sight.applied(snp.multiply(ungrouped(scores), scale))
    weights = snp.astype(softmax(scores), value.dtype)
    return snp.swapaxes(ungrouped(snp.matmul(grouped(weights), value)), -2, -3)


def _attend_to_keys_in_use(
    query: Array, key: Array, value: Array, scale: Any, sight: _Sight
) -> Array:
    """Cuts the keys to the longest length, as a size that is measured while the program runs."""
    capacity, lengths = key.shape[-3], sight.keys
    assert lengths is not None
    for name, x in ("mask", sight.mask), ("bias", sight.bias):
        if x is not None and x.shape and x.shape[-1] != 1 and x.shape[-1] != capacity:
            raise ShapeError(f"the {name} is {type_of(x)}, and there are {capacity} keys")

    def attend(used: int) -> list[Array]:
        def cut(x: Array | None) -> Array | None:
            return x if x is None or x.shape[-1:] in ((), (1,)) else x[..., :used]

        in_use = (_zeroed_from(lengths, x[..., :used, :, :]) for x in (key, value))
        keys, values = (snp.astype(x, query.dtype) for x in in_use)
        within = replace(sight, bias=cut(sight.bias), mask=cut(sight.mask))
        return [_attend(query, keys, values, scale, within)]

    if not capacity:
        return attend(0)[0]
    return with_size(snp.max(lengths, initial=1), capacity, attend)[0]


def _lengths(given: Any, x: Array, name: str) -> Array:
    """A length for each sequence of `x`, clipped to its axis, as int32 [..., 1, 1, 1]."""
    lengths, batch = snp.asarray(given), x.shape[:-3]
    if not dtypes.is_integer(lengths.dtype):
        raise DTypeError(f"{name} is {type_of(lengths)}", "Pass integers.")
    if lengths.size == 1 and lengths.ndim <= max(len(batch), 1):
        lengths = snp.reshape(lengths, ())
    elif lengths.shape != batch:
        raise ShapeError(
            f"{name} is {type_of(lengths)}, for sequences in {type_of(x)}",
            f"Its shape must be {batch}.",
        )
    lengths = lengths if lengths.dtype.itemsize >= 4 else snp.astype(lengths, snp.int32)
    return snp.expand_dims(snp.astype(snp.clip(lengths, 0, x.shape[-3]), snp.int32), (-3, -2, -1))


def _zeroed_from(lengths: Array, x: Array) -> Array:
    """`x` [..., length, heads, width], with zeros from each sequence's length on."""
    return snp.where(snp.arange(x.shape[-3])[:, None, None] < lengths, x, 0)


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    sides = as_sizes(size, "local_window_size")
    if len(sides) not in (1, 2) or any(side < 0 for side in sides):
        raise ArgumentError(
            f"local_window_size={size!r} is invalid", "Give one number or two, of 0 or more."
        )
    return minimum(sides[0], _WIDEST_WINDOW), minimum(sides[-1], _WIDEST_WINDOW)


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    if not (
        query.ndim == key.ndim >= 3
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2]
        and not query.shape[-2] % key.shape[-2]
    ):
        raise ShapeError(
            f"attention cannot combine query {type_of(query)}, key {type_of(key)} "
            f"and value {type_of(value)}",
            "Each is [..., length, heads, width], and the key's heads must divide the query's.",
        )
