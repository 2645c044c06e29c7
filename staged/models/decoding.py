"""One step of a language model on a cache of keys and values, as an ordinary function."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.language import Decoder

_HALF = np.finfo(np.float16)


def empty_cache(network: Decoder, capacity: int, dtype: Any) -> list[Any]:
    """For each layer, its keys and its values as [2, heads, capacity, width]."""
    layers, heads, width = network.cache_shape
    return [np.broadcast_to(np.zeros((), dtype), (2, heads, capacity, width))] * layers


def advance(network: Decoder, params: Any, cache: list[Any], ids: Any, start: Any) -> Any:
    """Reads the tokens `ids`, which follow the first `start` in the cache.

    Returns the next token's logits, whether the cache's dtype had the range, and the new cache.
    """
    cache, positions = list(cache), start + snp.arange(ids.shape[0])
    distances = positions[:, None] - snp.arange(cache[0].shape[2])
    misfits = snp.zeros((2, ids.shape[0]), bool)

    def attend(number: int, q: Any, k: Any, v: Any, scale: float | None = None) -> Any:
        nonlocal misfits
        new = snp.concatenate([k, v])
        if cache[number].dtype == np.float16:  # The guard leaves our own conversions to us.
            peaks = snp.max(abs(new), (2, 3))
            misfits |= (peaks > _HALF.max) | ((peaks > 0) & (peaks < _HALF.smallest_normal))
        cache[number] = snp.dynamic_update_slice_in_dim(cache[number], new.swapaxes(1, 2), start, 2)
        keys, values = snp.split(cache[number].swapaxes(1, 2), 2)
        window = network.window(number)
        mask = (distances >= 0) & (distances < window) if window else distances >= 0
        used = start + ids.shape[0]
        return nn.dot_product_attention(
            q, keys, values, mask=mask, scale=scale, key_value_seq_lengths=used
        )

    hidden = network.hidden(params, ids[None], positions, attend)
    logits = network.logits(params, hidden[0, -1])
    # An offset changes no probability, but would count in the first call's check.
    return logits - snp.max(logits), ~misfits.any(), cache
