"""Random ops. Each gets a `key` of its own."""

from __future__ import annotations

import functools
from typing import Any

import staged.numpy as snp
from staged import random
from staged.frontend import Array
from staged.onnx._graph import dtype_of
from staged.onnx._table import op
from staged.transforms.batching import vmap


def _drawn_in(dtype: Any) -> Any:
    return snp.result_type(dtype, snp.float32)


@op("RandomNormal")
def _normal(
    *, shape: Any, dtype: int | Any = 1, mean: float = 0.0, scale: float = 1.0, key: Array
) -> Array:
    wanted = dtype_of(dtype) if isinstance(dtype, int) else dtype
    return snp.astype(random.normal(key, shape, _drawn_in(wanted)) * scale + mean, wanted)


@op("RandomUniform")
def _uniform(
    *, shape: Any, dtype: int | Any = 1, low: float = 0.0, high: float = 1.0, key: Array
) -> Array:
    wanted = dtype_of(dtype) if isinstance(dtype, int) else dtype
    return random.uniform(key, shape, wanted, low, high)


@op("RandomNormalLike", unread=[0], passes_to=_normal)
def _normal_like(x: Array, *, key: Array, **options: Any) -> Array:
    return _normal(shape=x.shape, key=key, **{"dtype": x.dtype, **options})


@op("RandomUniformLike", unread=[0], passes_to=_uniform)
def _uniform_like(x: Array, *, key: Array, **options: Any) -> Array:
    return _uniform(shape=x.shape, key=key, **{"dtype": x.dtype, **options})


@op("Bernoulli")
def _bernoulli(chances: Array, *, dtype: int = 0, key: Array) -> Array:
    hits = random.bernoulli(key, snp.astype(chances, _drawn_in(chances.dtype)))
    return snp.astype(hits, dtype_of(dtype) if dtype else chances.dtype)


@op("Multinomial", widens=True)
def _multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, key: Array) -> Array:
    totals = snp.cumsum(snp.exp(logits - snp.max(logits, -1, keepdims=True)), -1)
    draws = random.uniform(key, (logits.shape[0], sample_size), logits.dtype) * totals[:, -1:]
    found = vmap(functools.partial(snp.searchsorted, side="right"))(totals, draws)
    return snp.astype(snp.minimum(found, logits.shape[1] - 1), dtype_of(dtype))
