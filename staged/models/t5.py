"""The encoder of FLAN-T5 small. Its residual stream reaches 1e5, beyond float16."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Tensors
from staged.models.layers import token_shape
from staged.precision.scopes import named_scope

_VOCABULARY, _WIDTH, _HIDDEN, _HEADS, _HEAD_WIDTH, _LAYERS = 32128, 512, 1024, 6, 64, 8
_BUCKETS, _FARTHEST, _END_OF_SEQUENCE = 32, 128, 1


def _dense(weight: Any, x: Any) -> Any:
    return snp.matmul(x, snp.transpose(weight))


def _buckets(length: int) -> Any:
    """For each pair of positions: near distances have a bucket each, and far ones share."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distance, side, near = np.abs(offsets), _BUCKETS // 2, _BUCKETS // 4
    growth = np.log2(np.maximum(distance, near) / near) / np.log2(_FARTHEST / near)
    far = np.minimum(near + (growth * (side - near)).astype(int), side - 1)
    return ((offsets > 0) * side + np.where(distance < near, distance, far)).astype(np.int32)


def apply(params: Any, input_ids: Any, attention_mask: Any) -> Any:
    """The last hidden state [N, T, 512], for ids and a mask of 1s and 0s, both [N, T]."""
    shape = token_shape(input_ids, attention_mask)
    x = snp.take(params["words"], input_ids, 0)
    bias = snp.take(snp.transpose(params["distances"]), _buckets(shape[1]), 1)
    mask = snp.not_equal(attention_mask, 0)[:, None, None, :]
    for number, layer in enumerate(params["layers"]):
        with named_scope(f"layer{number}/attention"):
            y = nn.rms_norm(x, layer["attention_norm"])
            q, k, v = (_dense(layer[n], y).reshape(*shape, _HEADS, _HEAD_WIDTH) for n in "qkv")
            y = nn.dot_product_attention(q, k, v, bias, mask, scale=1.0)
            x = _dense(layer["o"], y.reshape(*shape, _HEADS * _HEAD_WIDTH)) + x
        with named_scope(f"layer{number}/mlp"):
            y = nn.rms_norm(x, layer["norm"])
            y = nn.gelu(_dense(layer["gate"], y)) * _dense(layer["up"], y)
            x = _dense(layer["down"], y) + x
    return nn.rms_norm(x, params["norm"])


def example_inputs() -> tuple[Any, ...]:
    ids = np.random.default_rng(0).integers(3, 32000, (1, 128), np.int32)
    ids[:, -1] = _END_OF_SEQUENCE
    return ids, np.ones_like(ids)


def read_params(tensor: Tensors) -> dict[str, Any]:
    inner = _HEADS * _HEAD_WIDTH

    def layer(at: str) -> dict[str, Any]:
        attention, mlp = f"{at}.0.SelfAttention", f"{at}.1.DenseReluDense"
        return {
            "attention_norm": tensor(f"{at}.0.layer_norm.weight", (_WIDTH,)),
            **{name: tensor(f"{attention}.{name}.weight", (inner, _WIDTH)) for name in "qkv"},
            "o": tensor(f"{attention}.o.weight", (_WIDTH, inner)),
            "norm": tensor(f"{at}.1.layer_norm.weight", (_WIDTH,)),
            "gate": tensor(f"{mlp}.wi_0.weight", (_HIDDEN, _WIDTH)),
            "up": tensor(f"{mlp}.wi_1.weight", (_HIDDEN, _WIDTH)),
            "down": tensor(f"{mlp}.wo.weight", (_WIDTH, _HIDDEN)),
        }

    distances = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return {
        "words": tensor("shared.weight", (_VOCABULARY, _WIDTH)),
        "distances": tensor(distances, (_BUCKETS, _HEADS)),
        "layers": [layer(f"encoder.block.{number}.layer") for number in range(_LAYERS)],
        "norm": tensor("encoder.final_layer_norm.weight", (_WIDTH,)),
    }
