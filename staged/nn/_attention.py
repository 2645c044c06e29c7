"""Scaled dot-product attention."""

from __future__ import annotations

import staged.numpy as snp
from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.tracing import Array, bind, type_of
from staged.nn._activations import softmax
from staged.numpy._promotion import promote
from staged.ops.calls import composite
from staged.ops.contractions import dot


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
) -> Array:
    """Attention with JAX's layout.

    query: [..., T, heads, width]. key and value: [..., S, heads or a divisor of it, width].
    `bias` is added to the scores, and `mask` is True where a position takes part. Both broadcast
    to [..., heads, T, S]. `scale` defaults to `1 / sqrt(width)`.
    """
    query, key, value = promote(query, key, value, to_float=True)
    _check_shapes(query, key, value)
    sharing = query.shape[-2] // key.shape[-2]
    query = snp.swapaxes(query, -2, -3)
    key, value = (snp.swapaxes(snp.repeat(x, sharing, -2), -2, -3) for x in (key, value))

    # The scores stay in the accumulator's dtype: they overflow float16 long before the result.
    scores = bind(dot, query, snp.swapaxes(key, -1, -2), batch=query.ndim - 2)
    scores = snp.multiply(scores, max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = snp.add(scores, snp.astype(bias, scores.dtype))
    if mask is not None and (mask := snp.asarray(mask)).dtype != dtypes.BOOL:
        raise DTypeError(f"the mask is {type_of(mask)}", "Pass booleans, such as mask != 0.")
    if is_causal:
        earlier = snp.tril(snp.ones(scores.shape[-2:], dtypes.BOOL))
        mask = earlier if mask is None else snp.logical_and(mask, earlier)
    if mask is not None:
        # Finite, so that a row with nothing to attend to gives an average and not NaN.
        scores = snp.where(mask, scores, -1e38)
    weights = snp.astype(softmax(scores), value.dtype)
    return snp.swapaxes(snp.matmul(weights, value), -2, -3)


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
