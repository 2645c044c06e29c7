"""ONNX Runtime's attention and rotary embedding. Heads are [batch, length, heads, width]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staged.numpy as snp
from staged import nn
from staged.errors import UnsupportedError
from staged.frontend import Array, maximum, same
from staged.onnx._ops.quantization import float_matmul
from staged.onnx._ops.shapes import split_into
from staged.onnx._table import choice, one, op, optional, static


def _heads(x: Array, count: int) -> Array:
    return snp.reshape(x, (*x.shape[:2], count, x.shape[2] // count))


def _merged(x: Array) -> Array:
    return snp.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def _turned(x: Array) -> Array:
    """To a cache's layout, which has the heads before the length, or from it."""
    return snp.swapaxes(x, 1, 2)


def _refuse(**inputs: Any) -> None:
    if given := [name for name, value in inputs.items() if value is not None]:
        raise UnsupportedError(f"attention with {given[0]} is not supported")


def _rotated(x: Array, angles: Sequence[Array], interleaved: int) -> Array:
    """`angles` are cosines and sines, as [batch, length, pairs]. A head may have more."""
    half, (cos, sin) = angles[0].shape[-1], (its[:, :, None] for its in angles)
    pairs = snp.reshape(
        x[..., : 2 * half], (*x.shape[:3], *((half, 2) if interleaved else (2, half)))
    )
    a, b = snp.unstack(pairs, axis=(axis := -1 if interleaved else -2))
    turned = snp.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return snp.concatenate([snp.reshape(turned, (*x.shape[:3], 2 * half)), x[..., 2 * half :]], -1)


@op("com.microsoft.RotaryEmbedding", widens=True)
def _rotary_embedding(
    x: Array, positions: Array, cos: Array, sin: Array, *, interleaved: int = 0,
    is_packed_batching: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:  # fmt: skip
    choice("scale", scale, {1.0: None})
    half = rotary_embedding_dim // 2 or cos.shape[1]
    heads = _turned(x) if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * half))
    if positions.ndim < 2:
        positions = snp.reshape(positions, (1, 1)) + snp.arange(heads.shape[1])
    angles = [snp.take(table[:, :half], positions, 0) for table in (cos, sin)]
    found = _rotated(heads, angles, interleaved)
    return _turned(found) if x.ndim == 4 else _merged(found)


def _is_seen(mask: Array, batch: int, rows: int, keys: int) -> Array:
    """Any form of mask, as booleans that broadcast to [batch, 1, rows, keys]."""
    if mask.ndim == 4:
        return mask[:, :, keys - rows : keys, :keys] > 0
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    places, ends = snp.arange(keys), mask[:batch, None, None, None]
    if same(mask.size, 2 * batch):
        return (places >= mask[batch:, None, None, None]) & (places < ends)
    return places < ends


def _attend(
    query: Array, new: tuple[Array, Array], past: tuple[Array, Array] | None, mask: Array,
    bias: Array, *, mask_filter_value: float = -10000.0, scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The result, and all the keys and values as caches."""
    key, value = map(_turned, new)
    if past is not None:
        key, value = (snp.concatenate(pair, 2) for pair in zip(past, (key, value), strict=True))
    (batch, rows), keys = query.shape[:2], key.shape[2]
    if mask is not None:
        hidden = snp.where(
            _is_seen(mask, batch, rows, keys), 0, snp.asarray(mask_filter_value, query.dtype)
        )
        bias = hidden if bias is None else hidden + bias
    earlier = 0 if past is None else past[0].shape[2]
    causal = snp.arange(keys) <= snp.arange(rows)[:, None] + earlier if unidirectional else None
    found = nn.dot_product_attention(
        query, _turned(key), _turned(value), bias, causal, scale=scale or None
    )
    return _merged(found), key, value


def _self_attention(
    projected: Array, mask: Array, past: Array, bias: Array, *, num_heads: int,
    qkv_hidden_sizes: Any = None, do_rotary: int = 0, past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0, mask_filter_value: float = -10000.0, scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:  # fmt: skip
    _refuse(
        do_rotary=do_rotary or None, past_present_share_buffer=past_present_share_buffer or None
    )
    parts = split_into(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3, 2)
    query, key, value = (_heads(part, num_heads) for part in parts)
    found, key, value = _attend(
        query, (key, value), None if past is None else (past[0], past[1]), mask, bias,
        mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip
    return found, *([snp.stack([key, value])] if key.shape[3] == value.shape[3] else [])


@op("com.microsoft.Attention", multiplies=True, passes_to=_self_attention)
def _attention(*inputs: Array, **options: Any) -> tuple[Array, ...]:
    x, weights, shift, mask, past, bias = optional(inputs, 6)
    projected = snp.matmul(x, weights)
    projected = projected if shift is None else projected + shift
    return _self_attention(projected, mask, past, bias, **options)


@op("com.microsoft.QAttention", passes_to=_self_attention)
def _quantised_attention(*inputs: Array, **options: Any) -> tuple[Array, ...]:
    x, weights, shift, x_scale, scale, mask, x_zero, zero, past = optional(inputs, 9)
    projected = float_matmul(x, weights, x_scale, scale, x_zero, zero) + shift
    found = _self_attention(projected, mask, past, None, **options)
    return tuple(snp.astype(its, shift.dtype) for its in found)


@op("com.microsoft.MultiHeadAttention", multiplies=True, passes_to=_attend)
def _multi_head_attention(*inputs: Array, num_heads: int, **options: Any) -> tuple[Array, ...]:
    query, key, value, shift, mask, bias, *past, length, beams = optional(inputs, 10)
    _refuse(past_sequence_length=length, cache_indirection=beams)
    is_cached = key is not None and key.ndim == 4  # Then it has its shift already.
    if key is None:
        query, key, value = snp.unstack(query, axis=3)
    elif key.ndim == 5:
        query, (key, value) = _heads(query, num_heads), snp.unstack(key, axis=3)
    else:
        query = _heads(query, num_heads)
        key, value = (_turned(x) if is_cached else _heads(x, num_heads) for x in (key, value))
    if shift is not None:
        sizes = [num_heads * x.shape[3] for x in (query, key, value)]
        shifts = [snp.reshape(its, (num_heads, -1)) for its in split_into(shift, sizes, 0)]
        query = query + shifts[0]
        key, value = (key, value) if is_cached else (key + shifts[1], value + shifts[2])
    earlier = None if past[0] is None else (past[0], past[1])
    return _attend(query, (key, value), earlier, mask, bias, **options)


def _appended(cache: Array, new: Array, starts: Array, capacity: int) -> Array:
    """A cache of `capacity` rows: its own before each sequence's start, and then the `new`."""
    batch, rows, heads, width = new.shape
    old = snp.zeros((batch, heads, 0, width), new.dtype) if cache is None else cache
    old = snp.pad(old, ((0, 0), (0, 0), (0, capacity - old.shape[2]), (0, 0)))
    offsets = (snp.arange(capacity) - starts)[:, None, :, None]
    fresh = snp.take_along_axis(_turned(new), snp.clip(offsets, 0, rows - 1), 2)
    return snp.where(offsets < 0, old, snp.where(offsets < rows, fresh, 0))


@op("com.microsoft.GroupQueryAttention", static=[6], unread=[6], multiplies=True)
def _group_query_attention(
    *inputs: Array, num_heads: int, kv_num_heads: int, causal: int = 1, do_rotary: int = 0,
    local_window_size: int = -1, qk_norm_epsilon: float = 1e-6, qk_output: int = 0,
    rotary_interleaved: int = 0, scale: float = 0.0, smooth_softmax: int = -1, softcap: float = 0.0,
    k_quant_type: str = "NONE", v_quant_type: str = "NONE", sliding_window_cache: int = 0,
) -> tuple[Array, ...]:  # fmt: skip
    given = optional(inputs, 17)
    query, key, value, past_key, past_value, lasts, total, cos, sin, positions, bias, sinks = given[
        :12
    ]
    _refuse(k_scale=given[12], v_scale=given[13], query_seqlens=given[16])
    _refuse(qk_output=qk_output or None, sliding_window_cache=sliding_window_cache or None)
    if key is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split_into(_heads(query, sum(counts)), counts, 2)
    else:
        query, key, value = map(_heads, (query, key, value), (num_heads, *[kv_num_heads] * 2))
    if given[14] is not None:
        query = nn.rms_norm(query, given[14], epsilon=qk_norm_epsilon)
        key = nn.rms_norm(key, given[15], epsilon=qk_norm_epsilon)
    # A prompt may be padded at its end, and is then shorter than its rows.
    rows, ends = query.shape[1], snp.reshape(lasts, (-1, 1)) + 1
    places = (starts := snp.maximum(ends - rows, 0)) + snp.arange(rows)
    if do_rotary:
        angles = [snp.take(x, places if positions is None else positions, 0) for x in (cos, sin)]
        query, key = (_rotated(x, angles, rotary_interleaved) for x in (query, key))
    used = one(static(total, reads_arguments=False))
    capacity = maximum(used, 0 if past_key is None else past_key.shape[2])
    caches = [_appended(*pair, starts, capacity) for pair in ((past_key, key), (past_value, value))]
    gaps = places[:, None, :, None] - snp.arange(used)
    is_seen = gaps >= 0 if causal else snp.arange(used) < ends[:, None, None]
    is_seen = is_seen & (gaps < local_window_size) if local_window_size > 0 else is_seen
    key, value = (_turned(cache[:, :, :used]) for cache in caches)
    scale = scale or query.shape[3] ** -0.5
    if sinks is None and smooth_softmax <= 0 and not softcap:
        found = nn.dot_product_attention(query, key, value, bias, is_seen, scale=scale)
        return _merged(found), *caches
    key, value = (snp.repeat(x, num_heads // kv_num_heads, 2) for x in (key, value))
    scores = snp.einsum("bthw,bshw->bhts", query, key) * scale
    scores = snp.tanh(scores / softcap) * softcap if softcap else scores
    scores = snp.where(is_seen, scores if bias is None else scores + bias, -snp.inf)
    total = nn.logsumexp(scores, -1, keepdims=True)
    if sinks is not None or smooth_softmax > 0:  # One more score, which has no value.
        total = snp.logaddexp(total, 0 if sinks is None else sinks[:, None, None])
    return _merged(snp.einsum("bhts,bshw->bthw", snp.exp(scores - total), value)), *caches
