"""BERT encoders, of which MiniLM is a small one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Tensors
from staged.models.layers import read_pair, token_shape
from staged.precision.scopes import named_scope

_VOCABULARY, _POSITIONS, _HEADS = 30522, 512, 12


def _dense(layer: Any, x: Any) -> Any:
    return snp.matmul(x, snp.transpose(layer["weight"])) + layer["bias"]


def _norm(layer: Any, x: Any) -> Any:
    return nn.layer_norm(x, layer["weight"], layer["bias"], epsilon=1e-12)


@dataclass(frozen=True)
class Bert:
    layers: int
    width: int

    def apply(self, params: Any, input_ids: Any, attention_mask: Any) -> Any:
        """The last hidden state [N, T, width], for ids and a mask of 1s and 0s, both [N, T]."""
        shape = token_shape(input_ids, attention_mask, _POSITIONS)
        x = snp.take(params["words"], input_ids, 0) + params["segments"][0]
        x = _norm(params["norm"], x + params["positions"][: shape[1]])
        mask = snp.not_equal(attention_mask, 0)[:, None, None, :]
        split = (*shape, _HEADS, self.width // _HEADS)
        for number, layer in enumerate(params["layers"]):
            with named_scope(f"layer{number}/attention"):
                q, k, v = (_dense(layer[n], x).reshape(split) for n in ("query", "key", "value"))
                attended = nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape)
                x = _norm(layer["attended_norm"], _dense(layer["attended"], attended) + x)
            with named_scope(f"layer{number}/mlp"):
                hidden = nn.gelu(_dense(layer["up"], x), approximate=False)
                x = _norm(layer["norm"], _dense(layer["down"], hidden) + x)
        return x

    def example_inputs(self) -> tuple[Any, ...]:
        ids = np.random.default_rng(0).integers(1000, _VOCABULARY, (1, 128), np.int32)
        return ids, np.ones_like(ids)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        width, pair = self.width, functools.partial(read_pair, tensor)

        def layer(at: str) -> dict[str, Any]:
            return {
                **{
                    n: pair(f"{at}.attention.self.{n}", width, width)
                    for n in ("query", "key", "value")
                },
                "attended": pair(f"{at}.attention.output.dense", width, width),
                "attended_norm": pair(f"{at}.attention.output.LayerNorm", width),
                "up": pair(f"{at}.intermediate.dense", 4 * width, width),
                "down": pair(f"{at}.output.dense", width, 4 * width),
                "norm": pair(f"{at}.output.LayerNorm", width),
            }

        return {
            "words": tensor("embeddings.word_embeddings.weight", (_VOCABULARY, width)),
            "positions": tensor("embeddings.position_embeddings.weight", (_POSITIONS, width)),
            "segments": tensor("embeddings.token_type_embeddings.weight", (2, width)),
            "norm": pair("embeddings.LayerNorm", width),
            "layers": [layer(f"encoder.layer.{number}") for number in range(self.layers)],
        }
